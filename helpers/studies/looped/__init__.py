"""An earlier looped design. Its files open and run, and `load("pruned")` is one."""
