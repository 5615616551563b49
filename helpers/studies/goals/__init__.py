"""Small models that may have learnt the wrong goal."""
