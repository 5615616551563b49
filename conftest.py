"""The examples in docstrings run as tests. They may use `helpers`, and write where they like."""

import pytest

import helpers


@pytest.fixture(autouse=True)
def _docstring_examples(request, doctest_namespace, monkeypatch):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace["helpers"] = helpers
        monkeypatch.chdir(request.getfixturevalue("tmp_path"))
