"""The tests of a program against a looped model. program.ipynb explains them."""
