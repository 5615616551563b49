"""Notebook parameters: read as they were meant, and checked before any work."""

import ast
import os
from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import Field

from helpers import files
from helpers.arguments import Size, Text, Whole, misspelt
from helpers.training.recipes import make_recipe
from helpers.training.settings import Declared, MaybeText, Options, Settings

Population = Annotated[Whole, Field(ge=8, description="a whole number, 8 or more")]


class Study(Declared):
    """The parameters that notebooks take beyond `train`'s settings and options.

    A name added here would take over any parameter of that name in a user's copy of a notebook.
    """

    preset: Text = "shipped"
    trees: MaybeText = "trees"
    scc: MaybeText = "scc"
    table: Text = "shipped"
    no_growth: Text = "shipped"
    n: Population = 1000
    evaluation_size: Size = 10_000
    sample_size: Size = 300
    out: Text = "results"


SETTINGS = tuple(Settings.model_fields)
DECLARED_IN = {name: kind for kind in (Settings, Options, Study) for name in kind.model_fields}
PATHS = ("out", "table", "no_growth", "checkpoint", *files.SHIPPED, "second", "prosqa")
FROM_PAPERMILL = ("PAPERMILL_INPUT_PATH", "PAPERMILL_OUTPUT_PATH")  # added by --inject-paths


def check_name(name: object, known: Collection[str]) -> None:
    if name not in known:
        raise ValueError(misspelt(name, known))


def read(name: str, value: object) -> object:
    """`papermill -p` and YAML leave `false` or `1e-3` as text. This gives them their type.

    >>> read("grow", "false"), read("learning_rate", "1e-3"), read("layers", "None")
    (False, 0.001, None)
    """
    return DECLARED_IN[name].read_one(name, value)


def settings(values: Mapping[str, object]) -> dict[str, Any]:
    """The training settings that are set, as keywords for `helpers.train`.

    >>> settings({"layers": 2, "heads": None, "out": "results"})
    {'layers': 2}
    """
    return {name: values[name] for name in SETTINGS if values.get(name) is not None}


def _assigned(source: str) -> list[str]:
    lines = [line for line in source.splitlines() if not line.startswith(("%", "!"))]
    names = (node for node in ast.walk(ast.parse("\n".join(lines))) if isinstance(node, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def _read_injected(namespace: dict[str, Any]) -> None:
    """papermill only warns of a misspelt name, so its cell is compared with the notebook's own."""
    declared, injected, _ = ["", "", "", *namespace.get("In", [])][-3:]  # the kernel's history
    if not injected.startswith("# Parameters\n"):
        return
    for name in _assigned(injected):
        if name not in FROM_PAPERMILL:
            check_name(name, _assigned(declared))
        if name in DECLARED_IN:  # a user's copy of a notebook may declare more
            namespace[name] = read(name, namespace[name])


def check(namespace: dict[str, Any], task: str | None = None) -> None:
    """Call with `globals()` in the cell after the parameters. It corrects them in place.

    Text becomes the declared type, and `~` in a path becomes the home folder. With a `task`, the
    training settings are checked too.

    >>> check({"preset": "smoke", "heads": 3}, "trees")
    Traceback (most recent call last):
    ValueError: width is 128. Choose an even multiple of heads, which is 3.
    """
    _read_injected(namespace)
    for name in PATHS:
        if isinstance(namespace.get(name), str | os.PathLike):
            path = namespace[name]
            namespace[name] = type(path)(os.path.expanduser(path))
    if task and namespace["preset"] != "shipped":
        make_recipe(task, namespace["preset"], **settings(namespace))
    elif task and (changed := sorted(settings(namespace).keys() - {"seed"})):
        raise ValueError(
            f"{', '.join(changed)} can only apply to a new model, but preset is 'shipped'. "
            "Set preset to 'smoke', 'quick', 'full' or 'original' to train one."
        )
