"""Sweep grids: a YAML file, expanded into runs and checked before any of them starts."""

from itertools import product
from pathlib import Path
from typing import Any

import yaml

from helpers.arguments import choose
from helpers.running import parameters
from helpers.training.recipes import make_recipe

Run = dict[str, Any]
DEFAULTS: Run = {"notebook": "train-trees", "preset": "quick", "seed": 0}
KEYS = ("notebook", "preset", *sorted(set(parameters.SETTINGS) - {"init"}), "n", "evaluation_size")
MAX_RUNS = 10_000


class _Loader(yaml.BaseLoader):
    """Keeps values as text for `parameters.read`, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for key, _ in node.value:
            if keys.count(key.value) > 1:
                raise ValueError(f"{key.value!r} is given twice. List its values once: [a, b].")
        return super().construct_mapping(node, deep)


def task(run: Run) -> str:
    return str(run["notebook"]).removeprefix("train-")


def folder_name(run: Run) -> str:
    """From the run's own parameters, so that a grid can grow without orphaning finished runs."""
    rest = [f"{key}={run[key]}" for key in KEYS[2:] if key in run]
    return "_".join([task(run), run["preset"], *rest])


def _expand(grid: Any) -> list[Run]:
    if not isinstance(grid, dict) or not grid:
        raise ValueError("A grid maps parameters to values or lists, as in `seed: [0, 1, 2]`.")
    axes, size = {}, 1
    for key, values in grid.items():
        parameters.check_name(key, KEYS)
        values = values if isinstance(values, list) else [values]
        if values in ([], [""]):
            raise ValueError(f"{key} has no values. Give at least one, or remove it.")
        axes[key] = [v if key == "notebook" else parameters.read(key, v) for v in values]
        if (size := size * len(values)) > MAX_RUNS:
            raise ValueError(f"The grid has over {MAX_RUNS} runs. Split it.")
    runs = []
    for values in product(*axes.values()):
        run = DEFAULTS | {k: v for k, v in zip(axes, values, strict=True) if v is not None}
        choose("notebook", run["notebook"], ("train-trees", "train-scc"))
        make_recipe(task(run), run["preset"], **parameters.settings(run))
        runs.append(run)
    return runs


def read(path: Path) -> dict[str, Run]:
    """Runs by folder name. The file holds one grid, or a list of grids."""
    try:
        with path.open("rb") as file:
            content = yaml.load(file, _Loader)
        grids = content if isinstance(content, list) and content else [content]
        return {folder_name(run): run for grid in grids for run in _expand(grid)}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot use the grid {path}, so no run was started. {error}") from None
