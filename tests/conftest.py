import gc
import sys

import pytest

import helpers

sys.modules.setdefault("rfc3987_syntax", None)  # as in `helpers.cli`


def pytest_collection_finish():
    gc.freeze()  # or each collection of garbage walks through all of torch and transformers


@pytest.fixture(scope="session")
def trees():
    return helpers.load("trees")


@pytest.fixture(scope="session")
def scc():
    return helpers.load("scc")


@pytest.fixture(params=["trees", "scc"])
def planner(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def family(planner):
    return planner.task.main_family


@pytest.fixture
def own():
    """A tree model that the test may change."""
    return helpers.load("trees")
