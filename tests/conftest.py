import gc
from contextlib import ExitStack, chdir, nullcontext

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
def kernel(tmp_path_factory):
    """Each new kernel spends seconds on imports. It works outside the checkout, as a user's may."""
    with ExitStack() as running:
        with chdir(tmp_path_factory.mktemp("elsewhere")):
            started = running.enter_context(kernels.started())
        yield started


@pytest.fixture
def one_kernel(kernel, monkeypatch):
    """Commands then see one core, and run every notebook on that kernel."""
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    monkeypatch.setattr(kernels, "started", lambda threads=1: nullcontext(kernel))
    return kernel


@pytest.fixture
def own():
    """A tree model that the test may change."""
    return helpers.load("trees")
