"""Train small transformers to find shortest paths, and study how they plan.

The names in `__all__` are the stable interface. They load on first use, so that importing the
package, as `planning-circuits --help` does, does not import torch.
"""

import sys
from typing import TYPE_CHECKING

from helpers import registry

if TYPE_CHECKING:
    from helpers.analysis.patching import patch, patch_heads
    from helpers.explorer.widget import explore
    from helpers.inputs.formats import Format
    from helpers.interop.loading import load
    from helpers.running.fit import fit, training_batch
    from helpers.running.train import train
    from helpers.studies.circuits.finder import find_circuit
    from helpers.studies.depth.lookahead import lookahead
    from helpers.studies.handbuilt.variants import handbuilt
    from helpers.studies.programs.channels import channels
    from helpers.studies.programs.decompiler import decompile
    from helpers.tasks.problems import Problem
    from helpers.tasks.sampling import sample

__all__ = [
    "Format",
    "Problem",
    "channels",
    "decompile",
    "explore",
    "find_circuit",
    "fit",
    "handbuilt",
    "load",
    "lookahead",
    "patch",
    "patch_heads",
    "sample",
    "train",
    "training_batch",
]
sys.meta_path.append(registry.PublicModules())


def __getattr__(name: str) -> object:
    if name in registry.PUBLIC:
        return registry.find(registry.PUBLIC, name)
    return registry.submodules(__name__)(name)


def __dir__() -> list[str]:
    return __all__
