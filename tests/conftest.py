import gc
from contextlib import nullcontext

import pytest

import helpers
from helpers.running import kernels

gc.set_threshold(20_000)  # imports, figures and TransformerLens make objects by the million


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


@pytest.fixture(scope="session")
def kernel():
    """Each new kernel spends seconds on imports."""
    with kernels.started() as started:
        yield started


@pytest.fixture
def one_kernel(kernel, monkeypatch):
    """For a sweep with one worker, whose runs then take turns on that kernel."""
    monkeypatch.setattr(kernels, "started", lambda threads=1: nullcontext(kernel))
    return kernel


@pytest.fixture
def own():
    """A tree model that the test may change."""
    return helpers.load("trees")
