"""Measurements and interventions. They return labelled data, and never draw."""

from helpers.lazy import submodules

__getattr__ = submodules(__name__)
