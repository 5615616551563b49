"""What starts work: `train`, the notebooks and their report, and sweeps."""

from helpers.registry import submodules

__getattr__ = submodules(__name__)
