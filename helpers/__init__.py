"""Train small transformers to find shortest paths, and study how they plan.

The names in `__all__` are the stable interface. They load on first use, so that importing the
package, as `planning-circuits --help` does, does not import torch.
"""

from importlib import import_module
from typing import Any

_MODULES = {
    "Problem": "problems",
    "sample": "graphs",
    "train": "training",
    "load": "planner",
    "patch": "patching",
    "explore": "explorer",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'helpers' has no attribute {name!r}")
    return getattr(import_module(f"helpers.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
