"""Quicker ways to the numbers that the core computes plainly. Each is tested against the core."""
