"""What starts work: `train`, the notebooks and their report, and sweeps."""

from helpers.lazy import submodules

__getattr__ = submodules(__name__)
