"""Modules that are imported when they are first named, since torch takes seconds."""

from collections.abc import Callable
from importlib import import_module, util
from types import ModuleType


def submodules(package: str) -> Callable[[str], ModuleType]:
    """A package's `__getattr__`, by which `helpers.analysis.pairs` needs no import of its own."""

    def find(name: str) -> ModuleType:
        if name.startswith("_") or not util.find_spec(f"{package}.{name}"):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return import_module(f"{package}.{name}")

    return find
