"""Measurements and interventions. They return labelled data, and never draw."""

from helpers.registry import submodules

__getattr__ = submodules(__name__)
