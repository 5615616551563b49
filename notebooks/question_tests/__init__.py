"""Scoring and patching on questions in ProsQA's words. language.ipynb explains both."""
