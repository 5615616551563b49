"""The graphs model: one small block, looped until it has finished, that learns to search."""
