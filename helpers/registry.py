"""What lives where. Nothing that these tables name is imported until it is asked for.

They are the only way from the core and its services to a study. A new study adds its rows here.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import abc, import_module, machinery, util
from types import ModuleType
from typing import Any

PUBLIC = {  # the names of `helpers` itself
    "Format": "inputs.formats",
    "Problem": "tasks.problems",
    "channels": "studies.programs.channels",
    "decompile": "studies.programs.decompiler",
    "explore": "explorer.widget",
    "find_circuit": "studies.circuits.finder",
    "fit": "running.fit",
    "handbuilt": "studies.handbuilt.variants",
    "load": "interop.loading",
    "lookahead": "studies.depth.lookahead",
    "patch": "analysis.patching",
    "patch_heads": "analysis.patching",
    "sample": "tasks.sampling",
    "train": "running.train",
    "training_batch": "running.fit",
}
PUBLIC_MODULES = {  # the path that the docs give, and the module that it names
    "analysis.chain_circuits": "studies.circuits.chain_circuits",
    "analysis.circuits": "studies.circuits.finder",
    "drawing.picture": "explorer.picture",
    "drawing.views": "explorer.views",
    "interventions": "analysis.interventions",
    "models.handbuilt": "studies.handbuilt.variants",
    "pairs": "analysis.pairs",
    "patching": "analysis.patching",
    "tasks.prosqa": "studies.language.prosqa",
    "tasks.tables": "inputs.tables",
}
TASKS = {  # each module has the `Task` of that name, in capitals
    "trees": "tasks.catalogue",
    "scc": "tasks.catalogue",
    "graphs": "studies.search.task",
    "language": "studies.language.task",
}
FAMILIES = {  # likewise, each has the `Family`
    **dict.fromkeys(("uniform", "deep", "twin", "chains", "scc"), "tasks.families"),
    "dag": "studies.depth.graphs",
    "maze": "studies.depth.two_way",
}
RECIPES = {  # by task; each has `recipe_for`
    "trees": "training.presets",
    "scc": "training.presets",
    "graphs": "studies.search.recipe",
    "language": "studies.language.recipe",
}
KINDS = {  # by the key that a checkpoint's config has; each has `check` and `load`
    "search": "studies.search.planner",
    "looped": "studies.looped.planner",
    "lora": "studies.language.loading",
}
PRETRAINED = {"language": "studies.language.loading"}  # by task; each has `load_pretrained`
MEMBERS = {  # those that only some planners have, and where to get such a planner
    **dict.fromkeys(
        ("ask", "ask_all", "worded"),
        "a language model. Use `helpers.load('language')`, or give this one a graph with `solve`",
    ),
    **dict.fromkeys(
        ("loops", "resized", "trace"),
        "a model with a looped block. Use `helpers.load('graphs')`",
    ),
}
EXPLORER = dict.fromkeys(  # the functions by which it learns what tokens know
    ("found", "is_found", "program_lines", "state_names", "usual_nouns", "variables"),
    "studies.programs.knowledge",
)
SWEEP_MEASURES = {"reach": "studies.depth.lookahead"}  # columns, by the function that gives each


def find(table: dict[str, str], key: str, name: str | None = None) -> Any:
    """The thing called `name`, or else `key`, in the module that a table lists for `key`."""
    return getattr(import_module(f"helpers.{table[key]}"), name or key)


class OnDemand(Mapping[str, Any]):
    """A table's things by their names, which are in capitals in their modules."""

    def __init__(self, table: dict[str, str]) -> None:
        self.table, self.found = table, dict[str, Any]()

    def __getitem__(self, key: str) -> Any:
        if key not in self.found:
            self.found[key] = find(self.table, key, key.upper())
        return self.found[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.table)

    def __len__(self) -> int:
        return len(self.table)


def submodules(package: str) -> Callable[[str], ModuleType]:
    """A package's `__getattr__`, by which `helpers.analysis.pairs` needs no import of its own."""

    def submodule(name: str) -> ModuleType:
        if name.startswith("_") or not util.find_spec(f"{package}.{name}"):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return import_module(f"{package}.{name}")

    return submodule


class PublicModules(abc.MetaPathFinder, abc.Loader):
    """Lets an `import` statement take the paths in `PUBLIC_MODULES`."""

    def find_spec(self, name: str, *_: object, **__: object) -> machinery.ModuleSpec | None:
        package, _dot, path = name.partition(".")
        is_ours = package == "helpers" and path in PUBLIC_MODULES
        return machinery.ModuleSpec(name, self) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        home = PUBLIC_MODULES[module.__name__.removeprefix("helpers.")]
        sys.modules[module.__name__] = import_module(f"helpers.{home}")
