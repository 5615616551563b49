"""What every token knows, read by renaming; and the program that a model runs on it."""
