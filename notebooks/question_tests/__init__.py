"""Patching on questions in ProsQA's words. language.ipynb explains it."""
