"""Tokens, the transformer, the planner that users hold, and its files."""
