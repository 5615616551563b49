"""Tokens, the transformer, the planner that users hold, and its files."""

from helpers.lazy import submodules

__getattr__ = submodules(__name__)
