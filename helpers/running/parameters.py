"""Notebook parameters: read as they were meant, and checked before any work."""

import os
from collections.abc import Mapping
from symtable import symtable
from typing import Annotated, Any

from pydantic import Field

from helpers import files
from helpers.inputs.arguments import Number, Size, Text, Whole, misspelt
from helpers.inputs.recipes import make_recipe
from helpers.inputs.settings import Declared, MaybeText, Options, Settings
from helpers.storage import checkpoints
from helpers.tasks.catalogue import find_task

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
    min_gap: Number = 0.5
    evaluation_size: Size = 10_000
    sample_size: Size = 300
    out: Text = "results"


SETTINGS = tuple(Settings.model_fields)
DECLARED_IN = {name: kind for kind in (Settings, Options, Study) for name in kind.model_fields}
PATHS = ("out", "table", "no_growth", "checkpoint", *files.SHIPPED, "second", "prosqa")
FROM_PAPERMILL = ("PAPERMILL_INPUT_PATH", "PAPERMILL_OUTPUT_PATH")  # added by --inject-paths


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


def _injected(namespace: dict[str, Any]) -> list[str]:
    """papermill only warns of an unknown name, and tells the kernel nothing but its own cell."""
    own, injected, _ = ["", "", "", *namespace.get("In", [])][-3:]
    if not injected.startswith("# Parameters\n"):
        return []
    known, given = _assigned(own), _assigned(injected)
    for name in given:
        if name not in (*known, *FROM_PAPERMILL):
            raise ValueError(misspelt(name, known))
    return given


def _assigned(cell: str) -> list[str]:
    symbols = symtable(cell, "cell", "exec").get_symbols()
    return [symbol.get_name() for symbol in symbols if symbol.is_assigned()]


def check(namespace: dict[str, Any], task: str | None = None) -> None:
    """Call with `globals()` in the cell after the parameters. It corrects them in place.

    Text becomes the declared type, and `~` in a path becomes the home folder. With a `task`, the
    training settings are checked too.

    >>> check({"preset": "smoke", "heads": 3}, "trees")
    Traceback (most recent call last):
    ValueError: width is 128. Choose an even multiple of heads, which is 3.
    """
    injected, offered = _injected(namespace), DECLARED_IN if task else Study.model_fields
    for name in sorted(DECLARED_IN.keys() & namespace.keys()):
        # If this cell is run again, a later one may have reused a name, as for a `table`.
        typed = name in offered and isinstance(namespace[name], str | int | float | None)
        if typed or name in injected:
            namespace[name] = read(name, namespace[name])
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
    elif task and namespace.get("checkpoint"):
        _check_task(namespace["checkpoint"], task)


def _check_task(checkpoint: str, task: str) -> None:
    path = files.checkpoint_path(checkpoint)
    info = checkpoints.read_stored(path, foreign=True).info if path.is_file() else {}
    held = find_task(info["config"]["task"] if info else task)
    if not {*find_task(task).families} <= {*held.families}:
        raise ValueError(
            f"{checkpoint} holds a model for the task {held.name!r}, and this notebook is for "
            f"{task!r}. Name another checkpoint, or use train-{held.name}."
        )
