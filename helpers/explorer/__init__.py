"""The explorer: a widget that runs a model on one problem, and shows what it did."""
