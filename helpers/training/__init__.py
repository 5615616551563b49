"""Training, in the order to read it: `loop`, `learner`, `recipe`, and the paper's `batches`."""

from helpers.registry import submodules

__getattr__ = submodules(__name__)
