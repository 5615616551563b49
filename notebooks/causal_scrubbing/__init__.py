"""Causal scrubbing (Chan et al. 2022) of a tree's first step. scrubbing.ipynb explains it."""
