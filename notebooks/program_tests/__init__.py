"""The graphs, edits, readings and verdicts of program.ipynb, which explains them."""
