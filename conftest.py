"""The examples in docstrings run as tests. They may use `helpers`, and write where they like."""

import pytest

import helpers


def pytest_ignore_collect(collection_path, config):
    """To import a notebook is to run it. Only the modules in folders beside it are collected."""
    return (
        collection_path.parent == config.rootpath / "notebooks" and collection_path.is_file()
    ) or None


@pytest.fixture(autouse=True)
def _docstring_examples(request, doctest_namespace, monkeypatch):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace["helpers"] = helpers
        monkeypatch.chdir(request.getfixturevalue("tmp_path"))


def pytest_collection_modifyitems(items):
    """The slowest go first, so that no core is left waiting for one at the end."""
    slowest = ("test_notebooks.py", "test_sweeps.py", "test_limits.py")
    items.sort(key=lambda item: item.path.name not in slowest)
