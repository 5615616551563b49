"""Models whose weights are written by hand, on which a test's right answer is known."""
