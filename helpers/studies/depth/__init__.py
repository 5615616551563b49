"""Deep search: measuring how far ahead a model plans, and a curriculum that teaches it to."""
