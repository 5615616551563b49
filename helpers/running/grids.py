"""Sweep grids: a YAML file, expanded into runs and checked before any of them starts."""

import math
import re
from collections.abc import Hashable
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from helpers import files
from helpers.inputs.arguments import choose, misspelt
from helpers.inputs.recipes import make_recipe
from helpers.running import notebooks, parameters
from helpers.training.recipe import Recipe

Run = dict[str, Any]  # a value for some of the KEYS, of the type that is declared for it
DEFAULTS: Run = {"notebook": "train-trees", "preset": "quick", "seed": 0}
SAMPLE_SIZES = ("n", "evaluation_size")  # they change how a model is tested, and not the model
# Folder names list the keys in this order, so another order would orphan finished runs.
KEYS = ("notebook", "preset", *sorted(set(parameters.SETTINGS) - {"init", "format"}), *SAMPLE_SIZES)
MAX_RUNS = 10_000
# The training notebooks, with their usual `evaluation_size`: larger models are slower to score.
TRAINING = {"train-trees": 10_000, "train-scc": 10_000, "train-graphs": 1000, "train-language": 100}
NULLS = ("~", "null", "Null", "NULL")  # YAML's spellings; each keeps the default


class _Loader(yaml.BaseLoader):
    """Keeps values as text for `parameters.read`, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise ValueError(f"{key!r} is given twice. List its values once: [a, b].")
        return super().construct_mapping(node, deep)


def task(run: Run) -> str:
    return str(run["notebook"]).removeprefix("train-")


def recipe(run: Run) -> Recipe:
    return make_recipe(task(run), run["preset"], **parameters.settings(run))


def with_sample_sizes(run: Run) -> Run:
    usual = {"n": parameters.Study().n, "evaluation_size": TRAINING[run["notebook"]]}
    sizes = notebooks.SMOKE_SIZES if run["preset"] == "smoke" else usual
    return {name: sizes[name] for name in SAMPLE_SIZES} | run


def folder_name(run: Run) -> str:
    """From the run's own parameters, so that a grid can grow without orphaning finished runs.

    >>> folder_name(DEFAULTS | {"n": 250, "layers": 3})
    'trees_quick_layers=3_seed=0_n=250'
    """
    rest = [f"{key}={run[key]}" for key in KEYS[2:] if key in run]
    return "_".join([task(run), run["preset"], *rest])


def model_name(folder: str) -> str:
    """What the names of all runs that train the same model have in common.

    >>> model_name("trees_quick_layers=3_seed=0_n=250")
    'trees_quick_layers=3_seed=0'
    """
    return re.sub(rf"_({'|'.join(SAMPLE_SIZES)})=\d+", "", folder)


def _value(key: str, text: str) -> object:
    if text in NULLS:
        return None
    return text if key == "notebook" else parameters.read(key, text)


def _axis(key: str, given: object) -> list[object]:
    if key not in KEYS:
        raise ValueError(misspelt(key, KEYS))
    values = given if isinstance(given, list) else [given]
    if not values or "" in values:
        raise ValueError(f"{key} has no values, or an empty one. Give some, or remove it.")
    if not all(isinstance(value, str) for value in values):
        raise ValueError(f"{key} is {given!r}. Give one value, or a plain list such as [a, b].")
    return [_value(key, str(text)) for text in values]


def _expand(grid: object) -> list[Run]:
    if not isinstance(grid, dict) or not grid:
        raise ValueError("A grid maps parameters to values or lists, as in `seed: [0, 1, 2]`.")
    axes = {key: _axis(key, given) for key, given in grid.items()}
    if math.prod(len(values) for values in axes.values()) > MAX_RUNS:
        raise ValueError(f"The grid has over {MAX_RUNS} runs. Split it.")
    runs = []
    for values in product(*axes.values()):
        run = DEFAULTS | {k: v for k, v in zip(axes, values, strict=True) if v is not None}
        choose("notebook", run["notebook"], TRAINING)
        recipe(run)  # refuses settings that do not go together
        runs.append(run)
    return runs


def find(name: str) -> Path:
    """A grid's file, from its path or from a shipped grid's bare name. It never guesses.

    >>> find("depth").relative_to(files.ROOT).as_posix()
    'data/sweeps/depth.yaml'
    """
    path = files.expand(name)
    if path.exists() and not path.is_dir():
        return path
    shipped = {grid.stem: grid for grid in sorted((files.ROOT / "data" / "sweeps").glob("*.yaml"))}
    for ending in (".yaml", ".yml"):
        meant = files.expand(name + ending)
        if meant.is_file() and meant.resolve() != shipped.get(name):
            other = f" For the shipped grid, give {shipped[name]}." if name in shipped else ""
            raise ValueError(f"There is no file {name}. Did you mean {name}{ending}?{other}")
    if name not in shipped:
        whole = name if path.suffix else f"{name}.yaml"
        raise ValueError(
            f"There is no file {name}. Write a grid to {whole} and give that path, "
            f"or give the bare name of a shipped grid: {', '.join(shipped)}."
        )
    return shipped[name]


def read(path: files.Location) -> dict[str, Run]:
    """Runs by folder name. The file holds one grid, or a list of grids.

    >>> list(read(find("size")))[:2]
    ['trees_quick_nodes=10_seed=0', 'trees_quick_nodes=12_seed=0']
    """
    try:
        # A grid that was copied from a web page may hold no-break spaces.
        content = yaml.load(files.expand(path).read_bytes().replace(b"\xc2\xa0", b" "), _Loader)
        grids = content if isinstance(content, list) and content else [content]
        return {folder_name(run): run for grid in grids for run in _expand(grid)}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot use the grid {path}, so no run was started. {error}") from None
