"""The flat module names of release 0.1, which programs and copied notebooks still import."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old module, and the modules that now hold its names.
MODULES: dict[str, tuple[str, ...]] = {
    "problems": ("tasks.problems", "tasks.prompts"),
    "graphs": ("tasks.families", "tasks.sampling"),
    "tokens": ("models.batches", "models.encoders"),
    "model": ("models.transformer",),
    "planner": ("models.planner", "models.loading"),
    "checkpoints": ("models.checkpoints",),
    "recipes": ("training.recipes",),
    "packing": ("training.packing",),
    "training": ("running.train",),
    "optimisers": ("training.optimisers",),
    "hardware": ("training.acceleration",),
    "monitor": ("training.monitor", "training.progress"),
    "interventions": ("analysis.interventions", "analysis.sites"),
    "pairs": ("analysis.pairs", "tasks.changes"),
    "patching": ("analysis.patching",),
    "measurements": ("analysis.measurements",),
    "evaluation": ("analysis.evaluation",),
    "scrubbing": ("analysis.scrubbing",),
    "search": ("analysis.search",),
    "plots": (
        "drawing.canvas",
        "drawing.graphs",
        "drawing.charts",
        "drawing.results",
        "drawing.summaries",
    ),
    "views": ("drawing.views",),
    "explorer": ("drawing.explorer",),
    "parameters": ("running.parameters",),
    "runner": ("running.runner", "running.workers", "running.reproduction"),
    "report": ("running.report",),
    "grids": ("running.grids",),
    "sweep": ("running.sweep", "running.runs"),
    "bench": ("running.bench",),
    "upkeep": ("running.upkeep",),
}


def _contents(old: str) -> dict[str, object]:
    contents: dict[str, object] = {}
    for home in reversed(MODULES[old]):
        names = vars(import_module(f"helpers.{home}"))
        contents |= {name: value for name, value in names.items() if not name.startswith("__")}
    return contents


class _Finder(MetaPathFinder, Loader):
    """Makes `helpers.OLD` when it is first imported, so that unused names cost nothing."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package == "helpers" and old in MODULES and old != "training":
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_contents(module.__name__.removeprefix("helpers.")))


def from_training(name: str) -> object:
    """`helpers.training` is a package now, and asks here for the names that the module had."""
    if name != "train":
        raise AttributeError(f"module 'helpers.training' has no attribute {name!r}")
    return _contents("training")[name]


def install() -> None:
    # First, because a wheel has a folder of weights that is also named `checkpoints`.
    sys.meta_path.insert(0, _Finder())
