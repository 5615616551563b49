"""`figures`, `reproduce` and `make notebooks`, on stub notebooks."""

import os
import signal
import tempfile

import nbformat
import pytest
from stubs import Checkout, all_end, finish, hanging_kernel

from helpers.running import reproduction, runner, upkeep

FIGURES = """\
# %% tags=["figures"]
with (out / "events").open("a") as events:
    print("figure", trees, file=events)

# %% tags=["report-1"]
with (out / "events").open("a") as events:
    print("rest", trees, file=events)
"""
CLAIMS = """\
# %% tags=["report-2"]
(out / "claims.json").write_text("{0}")
print("claims of run {0}")
"""
UPKEEP = ("-m", "helpers.running.upkeep")


@pytest.fixture
def checkout(tmp_path):
    made = Checkout(tmp_path)
    made.notebook("patching", FIGURES, ["trees"])
    made.notebook("claims", CLAIMS.format(1))
    yield made
    made.close()


def test_figures_runs_only_the_tagged_cells_in_an_awkward_place(checkout):
    long = checkout.root / ("t" * 90)
    long.mkdir()
    checkout.environment["TMPDIR"] = str(long)
    done = checkout.run("figures", "--out", "~/my {figures}")
    assert done.returncode == 0, done.stderr
    out = checkout.root / "home" / "my {figures}"
    assert (out / "events").read_text() == "figure None\n"
    assert not list(out.glob("*.ipynb")) and not (checkout.root / "~").exists()


@pytest.mark.parametrize("length", [69, 70, 71, 90])
def test_a_socket_fits_whatever_the_length_of_tmpdir(length, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        monkeypatch.setattr(tempfile, "tempdir", f"{short}/".ljust(length, "t"))
        os.mkdir(tempfile.tempdir)
        with runner._kernel_connection() as connection:
            assert len(f"{connection.KernelManager.ip}-5") < 104  # the limit of macOS


def test_a_used_folder_never_looks_whole_until_it_is(checkout, monkeypatch):
    monkeypatch.syspath_prepend(checkout.root)  # workers inherit it, and so find the stubs
    monkeypatch.setattr(reproduction, "WITH_FIGURES", ("patching",))
    for name in ("ANALYSIS", "NOTEBOOKS"):
        monkeypatch.setattr(runner, name, ("claims", "patching"))
    out = checkout.root / "results"
    reproduction.reproduce(out, "smoke")
    trained = out / "checkpoints" / "trees-smoke.safetensors"
    events = [f"{event} {trained}" for event in ("figure", "figure", "rest")]
    assert (out / "events").read_text().splitlines() == events
    with pytest.raises(ValueError, match="report on models that you trained"):
        reproduction.figures(out)

    checkout.notebook("claims", CLAIMS.format(2) + "raise KeyError('oh')")
    with pytest.raises(runner.NotebookError, match="claims.ipynb failed in cell"):
        reproduction.reproduce(out)
    assert (out / "claims.json").read_text() == "2" and not (out / "paper.html").exists()
    assert (out / "UNFINISHED.txt").exists()
    assert (out / "last-whole-run" / "claims.json").read_text() == "1"
    assert "claims of run 1" in (out / "last-whole-run" / "paper.html").read_text()

    checkout.notebook("claims", CLAIMS.format(3))
    reproduction.reproduce(out)
    assert "claims of run 3" in (out / "paper.html").read_text()
    for leftover in ("UNFINISHED.txt", "last-whole-run", "claims.failed.ipynb"):
        assert not (out / leftover).exists()


@pytest.mark.parametrize("victim", ["command", "worker"])
def test_a_busy_folder_is_refused_and_a_kill_leaves_no_writer(checkout, victim):
    out = checkout.root / "results"
    checkout.notebook("patching", '# %% tags=["figures"]\nhang()')
    process = checkout.start("reproduce")
    kernel = hanging_kernel(process, out)
    for command in (reproduction.reproduce, reproduction.figures):
        with pytest.raises(ValueError, match="Another run is writing"):
            command(out)
    worker = kernel.parent()
    (process if victim == "command" else worker).send_signal(signal.SIGKILL)
    assert all_end([worker, kernel])
    done = finish(process)
    assert victim == "command" or "error: A worker process was killed" in done.stderr
    with runner.alone_in(out):
        assert (out / "UNFINISHED.txt").exists()


def test_make_notebooks_rebuilds_only_those_named_and_keeps_an_edit_made_meanwhile(checkout):
    folder = checkout.root / "notebooks"
    checkout.notebook("mechanism", "# %%\nprint(6 * 7)")
    edit = "pathlib.Path('notebooks/recurrence.py').open('a').write('# a new thought')"
    checkout.notebook("recurrence", f"# %%\n{edit}\n")
    untouched = (folder / "claims.ipynb").read_bytes()
    done = checkout.run("notebooks", "mechanism", "recurrence", program=UPKEEP)
    assert done.returncode == 1 and 'make notebooks NAMES="recurrence"' in done.stderr
    assert nbformat.read(folder / "mechanism.ipynb", 4).cells[-1].outputs[0].text == "42\n"
    assert not nbformat.read(folder / "recurrence.ipynb", 4).cells[-1].outputs
    assert (folder / "recurrence.py").read_text().endswith("# a new thought")
    assert (folder / "claims.ipynb").read_bytes() == untouched


def test_make_colab_does_not_put_old_outputs_under_new_cells(checkout):
    project = checkout.root / "pyproject.toml"
    project.write_text('repository = ""')
    with (checkout.root / "notebooks" / "claims.py").open("a") as script:
        script.write("\n# %%\nnew = 1")
    with pytest.raises(ValueError, match='make notebooks NAMES="claims"'):
        upkeep.colab(checkout.root, "https://example.org/name")
    assert project.read_text() == 'repository = ""'
