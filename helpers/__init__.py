"""Train small transformers to find shortest paths, and study how they plan.

The names in `__all__` are the stable interface. They load on first use, so that importing the
package, as `planning-circuits --help` does, does not import torch.
"""

from importlib import import_module
from typing import Any

from helpers import old_names

old_names.install()

_MODULES = {
    "Problem": "tasks.problems",
    "sample": "tasks.families",
    "train": "training.loop",
    "load": "models.planner",
    "patch": "analysis.patching",
    "explore": "drawing.explorer",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'helpers' has no attribute {name!r}")
    return getattr(import_module(f"helpers.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
