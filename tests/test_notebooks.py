"""The real notebooks: stored in step with their scripts, and run on the smallest models."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jupytext
import nbformat
import pandas as pd
import papermill
import pytest
from stubs import command

from helpers import files
from helpers.running import grids, notebooks, reproduction

IN_REPORT = (*reproduction.IN_TURN, *reproduction.STORED)


def cells(path):
    return [
        (c.cell_type, c.source, c.metadata.get("tags") or []) for c in jupytext.read(path).cells
    ]


@pytest.mark.parametrize("name", notebooks.EVERY)
def test_pairs_are_in_sync_and_executed(name):
    path = files.ROOT / "notebooks" / f"{name}.ipynb"
    assert cells(path) == cells(path.with_suffix(".py")), "run `make notebooks`"
    if name != "from-scratch":  # which installs nothing of ours
        assert cells(path)[0] == cells(path.with_name("claims.py"))[0]  # one set-up cell
    notebook = nbformat.read(path, 4)
    assert all(c.execution_count for c in notebook.cells if c.cell_type == "code")
    assert all(o.get("name") != "stderr" for c in notebook.cells for o in c.get("outputs", ()))
    assert "image/png" in path.read_text(encoding="utf-8")
    assert path.stat().st_size < 1e6 and "widgets" not in notebook.metadata


@pytest.mark.parametrize("name", notebooks.EVERY)
def test_papermill_sees_every_parameter(name):
    """It passes over a line with a second `=`, and that parameter would never be set."""
    notebook = notebooks.read(name)
    (source,) = (c.source for c in notebook.cells if "parameters" in c.metadata.get("tags", ()))
    declared = {}
    exec(source, {}, declared)
    assert papermill.inspect_notebook(notebook).keys() == declared.keys()


def test_the_cells_tagged_figures_save_the_five_and_need_no_others():
    code = ""
    for name in reproduction.WITH_FIGURES:
        kept = notebooks.read(name, "figures").cells
        assert any("figures" in cell.metadata.tags for cell in kept), f"{name} has no such cells"
        own = "\n".join(cell.source for cell in kept if cell.cell_type == "code")
        lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", "-"]
        assert subprocess.run(lint, input=own, text=True).returncode == 0, name
        code += own
    assert all(f'"figure-{number}"' in code for number in range(1, 6))


def test_every_notebook_is_listed():
    assert {path.stem for path in files.ROOT.glob("notebooks/*.py")} == set(notebooks.EVERY)


def test_every_notebook_runs_on_smoke(tmp_path, one_kernel):
    assert command("reproduce", "--preset", "smoke", "--out", str(tmp_path / "out")) == 0
    figures = {path.name for path in (tmp_path / "out" / "figures").iterdir()}
    assert figures >= {f"figure-{n}.{kind}" for n in range(1, 6) for kind in ("png", "pdf")}
    page = (tmp_path / "out" / "paper.html").read_text(encoding="utf-8")
    assert all(f"Figure {n}." in page for n in range(1, 6))
    assert "<script src" not in page and 'src="http' not in page and len(page) < 8e6
    assert page.count("<b>Stored results.</b>") == 1 and "<code>make language</code>" in page
    claims = (tmp_path / "out" / "claims.html").read_text(encoding="utf-8")
    assert files.sha256(tmp_path / "out" / "checkpoints" / "trees-smoke.safetensors") in claims
    sections = re.findall(r'<section id="([^"]*)"', page)
    assert sections[2:-1] == [name for name in notebooks.EVERY if name in IN_REPORT]
    assert page.count('<div class="answer">') == len(IN_REPORT)
    assert "does not confirm the paper" in page and "Figure 1: We disagree" in page


def test_an_untrained_model_fails_the_central_claims(tmp_path, trees, scc, kernel):
    for planner in (trees, scc):
        planner.untrained(1).save(tmp_path / planner.config.task)
    models = {task: str(tmp_path / task) for task in notebooks.PAPERS_TASKS}
    notebooks.execute("claims", tmp_path, models | {"n": 24}, kernel=kernel)
    verdicts = {c["id"]: c["verdict"] for c in json.loads((tmp_path / "claims.json").read_text())}
    assert [verdicts[id] for id in ("C1", "C2", "C4", "C10")] == ["refuted"] * 4


def test_a_sweep_runs_the_real_notebooks_and_circuits_reads_its_table(tmp_path, capsys, one_kernel):
    (tmp_path / "g.yaml").write_text(
        "- {preset: smoke, layers: 2, width: 16, nodes: 8, seed: [0, 1]}\n"
        "- {preset: smoke, layers: 2, nodes: 8, evaluation_size: 1, notebook: train-graphs}"
    )
    out = tmp_path / "out"
    good, bad, _ = (out / name for name in grids.read(tmp_path / "g.yaml"))
    files.write(bad / "model.safetensors", "not a checkpoint")

    assert command("sweep", str(tmp_path / "g.yaml"), "--out", str(out)) == 1
    assert "train-trees.ipynb failed in cell" in capsys.readouterr().err
    table = pd.read_csv(out / "results.csv")
    assert list(table["status"]) == ["done", "failed", "done"] and (out / "summary.png").exists()
    assert table["C1"][0] == "refuted" and table["C2"][0] == table["C10"][0] == "not applicable"

    given = {"table": str(out / "results.csv"), "trees": str(good / "model.safetensors"), "n": 8}
    notebooks.execute("circuits", tmp_path, given, kernel=one_kernel)
    assert list(files.read_record(tmp_path / "sweep-circuits.json")["runs"]) == [good.name]


def test_help_does_not_import_torch():
    script = Path(sys.executable).with_name("planning-circuits")
    arguments = [sys.executable, "-X", "importtime", script, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "reproduce" in done.stdout and "argparse" in done.stderr and "torch" not in done.stderr
