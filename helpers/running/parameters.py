"""Notebook parameters: read as they were meant, and checked before any work."""

import ast
import math
import os
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from helpers.training.recipes import make_recipe

# The settings of a training run, with their types. `None` keeps the preset's own value.
SETTINGS: dict[str, type] = {
    **dict.fromkeys(("seed", "layers", "heads", "width", "nodes", "edges", "steps"), int),
    **dict.fromkeys(("family", "order", "init"), str),
    **dict.fromkeys(("grow", "sinusoids"), bool),
    "learning_rate": float,
}
MINIMUM = {"n": 8, "sample_size": 1, "evaluation_size": 1, "snapshot_every": 0, "seed": 0}
TYPES: dict[str, type] = {
    **SETTINGS,
    **dict.fromkeys(MINIMUM, int),
    **dict.fromkeys(("preset", "checkpoint", "device", "out", "trees", "scc", "table"), str),
    "overwrite": bool,
}
OPTIONAL = {*SETTINGS, "checkpoint", "trees", "scc"}
TRUTH = {"true": True, "yes": True, "on": True, "1": True}
TRUTH |= {"false": False, "no": False, "off": False, "0": False}


def check_name(name: object, known: Collection[str]) -> None:
    if name not in known:
        close = get_close_matches(str(name).lower(), known, n=1)
        hint = f"Did you mean {close[0]!r}? " if close else ""
        raise ValueError(f"Unknown parameter {name!r}. {hint}Choose from {', '.join(known)}.")


def read(name: str, value: Any) -> Any:
    """`papermill -p` and YAML leave `false` or `1e-3` as text; this gives them their type."""
    kind, text = TYPES[name], str(value).strip()
    if name in OPTIONAL and text.lower() in ("none", "null", ""):
        return None
    try:
        if kind is bool:
            return TRUTH[text.lower()]
        if kind is str and text and type(value) in (str, int) or isinstance(value, os.PathLike):
            return text
        number = float(text)
        if kind is float and math.isfinite(number):
            return number
        if kind is int and number.is_integer() and number >= MINIMUM.get(name, -math.inf):
            return int(number)
    except (KeyError, ValueError):
        pass
    whole = f"a whole number of at least {MINIMUM.get(name, 1)}"
    wanted = {bool: "true or false", int: whole, float: "a number", str: "a name or a path"}[kind]
    raise ValueError(f"{name} is {value!r}. Give {wanted}.")


def settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """The training settings that are set."""
    return {name: values[name] for name in SETTINGS if values.get(name) is not None}


def _assigned(source: str) -> list[str]:
    lines = [line for line in source.splitlines() if not line.startswith(("%", "!"))]
    names = (node for node in ast.walk(ast.parse("\n".join(lines))) if isinstance(node, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def check(namespace: dict[str, Any], task: str | None = None) -> None:
    """Call with `globals()` in the cell after the parameters; it corrects their types in place.

    papermill only warns of a misspelt name, so the cell that it injected is compared with the
    notebook's own, both taken from the kernel's history.
    """
    declared, injected, _ = ["", "", "", *namespace.get("In", [])][-3:]
    if injected.startswith("# Parameters\n"):
        for name in _assigned(injected):
            check_name(name, _assigned(declared))
            if name in TYPES:  # a user's copy of a notebook may declare more
                namespace[name] = read(name, namespace[name])
    if task and namespace["preset"] != "shipped":
        make_recipe(task, namespace["preset"], **settings(namespace))
    elif task and (changed := sorted(settings(namespace).keys() - {"seed"})):
        raise ValueError(
            f"{', '.join(changed)} can only apply to a new model, but preset is 'shipped'. "
            "Set preset to 'smoke', 'quick', 'full' or 'original' to train one."
        )
