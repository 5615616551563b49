"""The real notebooks: stored in step with their scripts, and run on the smallest models."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jupytext
import nbformat
import pandas as pd
import papermill
import pytest
from packaging.requirements import Requirement

from helpers import files
from helpers.running import grids, reproduction, runner, upkeep

COMMAND = Path(sys.executable).with_name("planning-circuits")


def command(*args, cwd):
    return subprocess.run([COMMAND, *args], cwd=cwd, capture_output=True, text=True)


def cells(path):
    return [
        (c.cell_type, c.source, c.metadata.get("tags") or []) for c in jupytext.read(path).cells
    ]


@pytest.mark.parametrize("name", runner.EVERY)
def test_pairs_are_in_sync_and_executed(name):
    path = files.ROOT / "notebooks" / f"{name}.ipynb"
    assert cells(path) == cells(path.with_suffix(".py")), "run `make notebooks`"
    assert cells(path)[0] == cells(path.with_name("claims.py"))[0]  # one set-up cell
    notebook = nbformat.read(path, 4)
    assert all(c.execution_count for c in notebook.cells if c.cell_type == "code")
    assert all(o.get("name") != "stderr" for c in notebook.cells for o in c.get("outputs", ()))
    assert path.stat().st_size < 1e6 and "widgets" not in notebook.metadata


@pytest.mark.parametrize("name", runner.EVERY)
def test_papermill_sees_every_parameter(name):
    """It passes over a line with a second `=`, and that parameter would never be set."""
    path = files.ROOT / "notebooks" / f"{name}.ipynb"
    (source,) = (source for _, source, tags in cells(path) if "parameters" in tags)
    declared = {}
    exec(source, {}, declared)
    assert papermill.inspect_notebook(path).keys() == declared.keys()


def test_the_cells_tagged_figures_save_the_five_and_need_no_others():
    code = ""
    for name in reproduction.WITH_FIGURES:
        kept = runner._read(name, "figures").cells
        assert all(cell.metadata.get("tags") for cell in kept), f"{name} has no such cells"
        own = "\n".join(cell.source for cell in kept if cell.cell_type == "code")
        lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", "-"]
        assert subprocess.run(lint, input=own, text=True).returncode == 0, name
        code += own
    assert all(f'"figure-{number}"' in code for number in range(1, 6))


def test_an_edit_to_an_ipynb_is_kept_and_reaches_its_script(tmp_path):
    folder = shutil.copytree(files.ROOT / "notebooks", tmp_path / "notebooks")
    path = folder / f"{runner.NOTEBOOKS[0]}.ipynb"
    before = cells(path)
    notebook = nbformat.read(path, 4)
    notebook.cells.append(nbformat.v4.new_code_cell("mine = 1"))
    nbformat.write(notebook, path)
    with pytest.raises(ValueError, match="jupytext --sync"):
        upkeep.notebooks(tmp_path)
    subprocess.run([sys.executable, "-m", "jupytext", "--sync", path], check=True)
    assert cells(path.with_suffix(".py")) == [*before, ("code", "mine = 1", [])]


def test_every_notebook_runs_on_smoke(tmp_path):
    done = command("reproduce", "--preset", "smoke", "--out", "out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    figures = {path.name for path in (tmp_path / "out" / "figures").iterdir()}
    assert figures >= {f"figure-{n}.{kind}" for n in range(1, 6) for kind in ("png", "pdf")}
    page = (tmp_path / "out" / "paper.html").read_text(encoding="utf-8")
    assert all(f"Figure {n}." in page for n in range(1, 6))
    assert "<script src" not in page and 'src="http' not in page and len(page) < 8e6
    assert page.count("<b>Stored results.</b>") == 1 and "<code>make language</code>" in page
    assert files.sha256(tmp_path / "out" / "checkpoints" / "trees-smoke.safetensors") in page


def test_an_untrained_model_fails_the_central_claims(tmp_path, trees, scc):
    for planner in (trees, scc):
        planner.untrained(1).save(tmp_path / planner.config.task)
    runner.execute(
        "claims", tmp_path, {task: str(tmp_path / task) for task in runner.PAPERS_TASKS} | {"n": 24}
    )
    verdicts = {c["id"]: c["verdict"] for c in json.loads((tmp_path / "claims.json").read_text())}
    assert [verdicts[id] for id in ("C1", "C2", "C4", "C10")] == ["refuted"] * 4


def test_a_sweep_runs_the_real_notebooks_and_recurrence_reads_its_table(tmp_path):
    (tmp_path / "g.yaml").write_text("preset: smoke\nlayers: 2\nwidth: 16\nnodes: 8\nseed: [0, 1]")
    out = tmp_path / "out"
    good, bad = (out / name for name in grids.read(tmp_path / "g.yaml"))
    files.write(bad / "model.safetensors", "not a checkpoint")

    done = command("sweep", "g.yaml", "--out", "out", cwd=tmp_path)
    assert done.returncode == 1 and "train-trees.ipynb failed in cell" in done.stderr
    table = pd.read_csv(out / "results.csv")
    assert list(table["status"]) == ["done", "failed"] and (out / "summary.png").exists()
    assert table["C1"][0] == "refuted" and table["C2"][0] == table["C10"][0] == "not applicable"

    given = {"table": str(out / "results.csv"), "trees": str(good / "model.safetensors"), "n": 8}
    runner.execute("recurrence", tmp_path, given)
    assert list(files.read_record(tmp_path / "sweep-circuits.json")["runs"]) == [good.name]


def test_help_does_not_import_torch():
    code = "import atexit, sys, helpers.cli; atexit.register(lambda: print('torch' in sys.modules))"
    printed = subprocess.check_output(
        [sys.executable, "-c", f"{code}; helpers.cli.main(['--help'])"], text=True
    )
    assert "reproduce" in printed and printed.endswith("False\n")


def test_make_pins_leaves_the_pins_alone_when_they_are_what_is_installed():
    pins = (files.ROOT / "constraints.txt").read_text(encoding="utf-8")
    every = [Requirement(line) for line in pins.splitlines()[1:]]
    here = [pin for pin in every if not pin.marker or pin.marker.evaluate()]
    assert sorted(pin.name for pin in here) == sorted({pin.name for pin in every})
    assert upkeep.repinned(pins, "\n".join(f"{pin.name}{pin.specifier}" for pin in here)) == pins


def test_make_colab_writes_the_url_everywhere(tmp_path):
    shutil.copytree(files.ROOT / "notebooks", tmp_path / "notebooks")
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(files.ROOT / name, tmp_path)
    upkeep.colab(tmp_path, "https://github.com/OWNER/NAME.git")
    assert (
        "/github/OWNER/NAME/blob/main/notebooks/claims.ipynb"
        in (tmp_path / "README.md").read_text()
    )
    for path in (tmp_path / "notebooks").glob("*.ipynb"):
        assert cells(path) == cells(path.with_suffix(".py")) and "OWNER/NAME" in cells(path)[0][1]
        assert "image/png" in path.read_text()
