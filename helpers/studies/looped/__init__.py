"""The looped model: one block, run many times, that treats every node's label alike."""
