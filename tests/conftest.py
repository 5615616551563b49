import pytest

import helpers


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
