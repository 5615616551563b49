"""Training, in the order to read it: `recipes`, `batches`, `packing`, `learners` and `loop`."""

from helpers.lazy import submodules

__getattr__ = submodules(__name__)
