"""Train small transformers to find shortest paths, and study how they plan.

The names in `__all__` are the stable interface. They load on first use, so that importing the
package, as `planning-circuits --help` does, does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from helpers.lazy import submodules

if TYPE_CHECKING:
    from helpers.analysis.circuits import find_circuit
    from helpers.analysis.lookahead import lookahead
    from helpers.analysis.patching import patch, patch_heads
    from helpers.drawing.explorer import explore
    from helpers.models.formats import Format
    from helpers.models.handbuilt import handbuilt
    from helpers.models.loading import load
    from helpers.running.train import train
    from helpers.tasks.problems import Problem
    from helpers.tasks.sampling import sample

__all__ = [
    "Format",
    "Problem",
    "explore",
    "find_circuit",
    "handbuilt",
    "load",
    "lookahead",
    "patch",
    "patch_heads",
    "sample",
    "train",
]
_HOMES = {
    "Problem": "tasks.problems",
    "sample": "tasks.sampling",
    "Format": "models.formats",
    "load": "models.loading",
    "handbuilt": "models.handbuilt",
    "train": "running.train",
    "lookahead": "analysis.lookahead",
    "patch": "analysis.patching",
    "patch_heads": "analysis.patching",
    "find_circuit": "analysis.circuits",
    "explore": "drawing.explorer",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(import_module(f"helpers.{_HOMES[name]}"), name)
    short = name in ("pairs", "patching", "interventions")  # as in `from helpers import pairs`
    return submodules("helpers.analysis" if short else "helpers")(name)


def __dir__() -> list[str]:
    return __all__
