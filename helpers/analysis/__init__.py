"""Measurements and interventions. They return labelled data, and never draw."""
