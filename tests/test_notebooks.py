import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jupytext
import nbformat
import pandas as pd
import psutil
import pytest

from helpers import files
from helpers.models import checkpoints
from helpers.running import grids, runner, upkeep
from helpers.training.recipes import make_recipe

COMMAND = Path(sys.executable).with_name("planning-circuits")


def command(*args, cwd):
    return subprocess.run([COMMAND, *args], cwd=cwd, capture_output=True, text=True)


def cells(path):
    return [
        (c.cell_type, c.source, c.metadata.get("tags") or []) for c in jupytext.read(path).cells
    ]


@pytest.mark.parametrize("name", runner.NOTEBOOKS)
def test_pairs_are_in_sync_and_executed(name):
    path = files.ROOT / "notebooks" / f"{name}.ipynb"
    assert cells(path) == cells(path.with_suffix(".py")), "run `make notebooks`"
    assert cells(path)[0] == cells(path.with_name("claims.py"))[0]  # one set-up cell
    notebook = nbformat.read(path, 4)
    assert all(c.execution_count for c in notebook.cells if c.cell_type == "code")
    assert all(o.get("name") != "stderr" for c in notebook.cells for o in c.get("outputs", ()))
    assert path.stat().st_size < 1e6 and "widgets" not in notebook.metadata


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
    assert "<script" not in page and 'src="http' not in page
    assert files.sha256(tmp_path / "out" / "checkpoints" / "trees-smoke.safetensors") in page


def test_an_untrained_model_fails_the_central_claims(tmp_path, trees, scc):
    for planner in (trees, scc):
        task, notes = planner.config.task, {"step": 0, "log": [], "machine": ""}
        checkpoints.save(tmp_path / task, planner.untrained(1).net, make_recipe(task), notes)
    runner.execute(
        "claims", tmp_path, {task: str(tmp_path / task) for task in files.SHIPPED} | {"n": 24}
    )
    verdicts = {c["id"]: c["verdict"] for c in json.loads((tmp_path / "claims.json").read_text())}
    assert [verdicts[id] for id in ("C1", "C2", "C4", "C10")] == ["refuted"] * 4


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "maps parameters"),
        ("layer: [3]", "Did you mean 'layers'"),
        ("seed: []", "no values"),
        ("seed: 1\nseed: 2", "twice"),
        ("seed: [1", "flow sequence"),
        ("heads: [1, 3]", "multiple of heads"),
        ("notebook: claims", "Unknown notebook"),
        ("family: scc", "Unknown family"),
    ],
)
def test_a_faulty_grid_is_refused(tmp_path, text, message):
    (tmp_path / "grid.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        grids.read(tmp_path / "grid.yaml")


def test_the_shipped_grids_are_sound_and_the_stored_sweep_follows_its_grid():
    read = {path.stem: grids.read(path) for path in (files.ROOT / "data" / "sweeps").iterdir()}
    stored = pd.read_csv(files.ROOT / "data" / "recurrence.csv").query("status == 'done'")
    assert list(stored["run"]) == list(read["recurrence"])
    searched = files.read_record(files.ROOT / "data" / "search.json")["runs"]
    assert list(searched) == list(stored.query("notebook == 'train-trees'")["run"])


def test_a_sweep_survives_ctrl_c_and_a_failure(tmp_path):
    (tmp_path / "g.yaml").write_text("preset: smoke\nlayers: 2\nwidth: 16\nnodes: 8\nseed: [0, 1]")
    args, out = ("sweep", "g.yaml", "--out", "out"), tmp_path / "out"
    good, bad = (out / name for name in grids.read(tmp_path / "g.yaml"))
    bad.mkdir(parents=True)
    (bad / "model.safetensors").write_text("not a checkpoint")

    process = psutil.Popen([COMMAND, *args], cwd=tmp_path, start_new_session=True)
    while not list(good.glob("model*.safetensors")):
        assert process.poll() is None
        time.sleep(0.2)
    family = process.children(recursive=True)
    assert len(family) > len(process.children())  # the workers have kernels
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 130
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(family, 3)[1])

    done = command(*args, cwd=tmp_path)
    assert done.returncode == 1 and "train-trees.ipynb failed in cell" in done.stderr
    table = pd.read_csv(out / "results.csv")
    assert list(table["status"]) == ["done", "failed"] and (out / "summary.png").exists()
    assert table["C1"][0] == "refuted" and table["C2"][0] == table["C10"][0] == "not applicable"

    given = {"table": str(out / "results.csv"), "trees": str(good / "model.safetensors"), "n": 8}
    runner.execute("recurrence", tmp_path, given)
    assert list(files.read_record(tmp_path / "search.json")["runs"]) == [good.name]

    (tmp_path / "g.yaml").write_text("preset: smoke\nlayers: 2\nwidth: 16\nnodes: 8\nseed: 0")
    finished = (good / "result.json").stat().st_mtime_ns
    assert command(*args, cwd=tmp_path).returncode == 0
    assert (good / "result.json").stat().st_mtime_ns == finished


def test_help_does_not_import_torch():
    code = "import atexit, sys, helpers.cli; atexit.register(lambda: print('torch' in sys.modules))"
    printed = subprocess.check_output(
        [sys.executable, "-c", f"{code}; helpers.cli.main(['--help'])"], text=True
    )
    assert "reproduce" in printed and printed.endswith("False\n")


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
