"""Tokens, the transformer, the planner that users hold, and its files."""

from helpers.registry import submodules

__getattr__ = submodules(__name__)
