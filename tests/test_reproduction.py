"""`figures` and `reproduce`, on stub notebooks."""

import signal
import tempfile

import nbformat
import pytest
from stubs import Checkout, all_end, command, finish, hanging_kernel

from helpers import files
from helpers.running import notebooks, reproduction

FIGURES = """\
# %% tags=["figures"]
with (out / "events").open("a") as events:
    print("figure", trees, file=events)

# %% tags=["report"]
with (out / "events").open("a") as events:
    print("rest", trees, file=events)
"""
CLAIMS = """\
# %% tags=["report"]
(out / "claims.json").write_text("{0}")
print("claims of run {0}")
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    made = Checkout(tmp_path, monkeypatch)
    made.notebook("patching", FIGURES, ["trees"])
    made.notebook("claims", CLAIMS.format(1))
    monkeypatch.setattr(reproduction, "IN_TURN", ("patching", "claims"))
    yield made
    made.close()


def test_figures_runs_only_the_tagged_cells_in_an_awkward_place(checkout, monkeypatch):
    long = checkout.root / ("t" * 90)  # too long to hold a socket
    long.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    monkeypatch.setenv("TMPDIR", str(long))
    monkeypatch.setenv("HOME", str(checkout.root / "home"))
    assert command("figures", "--out", "~/my {figures}") == 0
    out = checkout.root / "home" / "my {figures}"
    assert (out / "events").read_text() == "figure None\n"
    assert not list(out.glob("*.ipynb")) and not (checkout.root / "~").exists()


def test_notebooks_that_share_a_kernel_share_no_variables(checkout):
    cells = "# %%\nprint(os.getpid(), 'left' in globals(), len(In))\nleft = 1"
    for name in ("claims", "circuits"):
        checkout.notebook(name, cells)
    notebooks.execute_all({"claims": {}, "circuits": {}}, checkout.root, workers=1)
    first, second = (nbformat.read(f"{name}.ipynb", 4).cells[-1] for name in ("claims", "circuits"))
    assert first.outputs == second.outputs and "False" in first.outputs[0].text
    assert first.execution_count == second.execution_count


def test_a_used_folder_never_looks_whole_until_it_is(checkout):
    out = checkout.root / "results"
    reproduction.reproduce(out, "smoke")
    trained = out / "checkpoints" / "trees-smoke.safetensors"
    assert (out / "events").read_text().splitlines() == [f"figure {trained}", f"rest {trained}"]
    with pytest.raises(ValueError, match="report on models that you trained"):
        reproduction.figures(out)

    checkout.notebook("claims", CLAIMS.format(2) + "raise KeyError('oh')")
    with pytest.raises(notebooks.NotebookError, match="claims.ipynb failed in cell"):
        reproduction.reproduce(out)
    assert (out / "claims.json").read_text() == "2" and not (out / "paper.html").exists()
    assert (out / "UNFINISHED.txt").exists() and not list(out.glob("*.html"))
    assert (out / "last-whole-run" / "claims.json").read_text() == "1"
    assert "claims of run 1" in (out / "last-whole-run" / "paper.html").read_text()

    checkout.notebook("claims", CLAIMS.format(3))
    reproduction.reproduce(out)
    assert "claims of run 3" in (out / "paper.html").read_text()
    for leftover in ("UNFINISHED.txt", "last-whole-run", "claims.failed.ipynb"):
        assert not (out / leftover).exists()


@pytest.mark.parametrize("victim", ["command", "kernel"])
def test_a_busy_folder_is_refused_and_a_kill_leaves_no_writer(checkout, victim):
    out = checkout.root / "results"
    checkout.notebook("patching", '# %% tags=["figures"]\nhang()')
    process = checkout.start("reproduce")
    kernel = hanging_kernel(process, out)
    for other in (reproduction.reproduce, reproduction.figures):
        with pytest.raises(ValueError, match="Another run is writing"):
            other(out)
    family = process.children(recursive=True)
    (process if victim == "command" else kernel).send_signal(signal.SIGKILL)
    assert kernel in family and all_end(family)
    done = finish(process)
    assert victim == "command" or "error: patching.ipynb lost its kernel" in done.stderr
    with files.alone_in(out):
        assert (out / "UNFINISHED.txt").exists()
