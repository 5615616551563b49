"""Problems, the families that they are drawn from, and the tasks that models learn."""

from helpers.registry import submodules

__getattr__ = submodules(__name__)
