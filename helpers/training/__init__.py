"""Recipes, packed batches and the training loop."""

from helpers.old_names import from_training as __getattr__  # noqa: F401
