"""Two notebooks on inputs that a reproduction does not give them."""

import jupytext
import pandas as pd
import pytest

from helpers import files
from helpers.running import findings
from helpers.studies.circuits import chain_circuits

SWEEP = files.ROOT / "data" / "recurrence.csv"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a notebook in this process, and gives its variables. Figures are not rendered."""
    monkeypatch.setattr(findings, "described", lambda figure, caption, headline=False: caption)
    monkeypatch.setattr(findings.Figure, "save", lambda figure, folder, name: figure)

    def run(name, **parameters):
        variables = {}
        for cell in jupytext.read(files.ROOT / "notebooks" / f"{name}.py").cells:
            if cell.cell_type == "code":
                exec(cell.source, variables)
            if "parameters" in cell.metadata.get("tags", ()):
                variables.update(parameters, n=8, out=str(tmp_path))
        return variables

    return run


def test_depth_runs_on_an_edited_checkpoint_and_claims_nothing_stored_for_it(run, trees, tmp_path):
    path = str(tmp_path / "edited.safetensors")
    trees.untrained().save(path)
    text = run("depth", trees=path, scc=path, graphs=path)["text"]
    assert "**0 edges**" in text and "stored" not in text and "tied" not in text


@pytest.mark.parametrize("versions", [[], [2, 3]])
def test_recurrence_counts_only_the_verdicts_of_todays_tests(run, versions, tmp_path, monkeypatch):
    judged = len(versions)
    monkeypatch.setattr(chain_circuits, "measure", lambda planner, n: {"length": 0, "messages": []})
    table = pd.read_csv(SWEEP).filter(regex="^(?!causal|claims_version)")  # as version 1 stored it
    claims = list(table.filter(regex=r"^C\d"))
    table[claims] = "refuted"
    if judged:
        today = [*claims, *(f"causal {claim}" for claim in claims)]
        table = table.reindex(columns=[*table, "claims_version", *today[len(claims) :]])
        table = table.astype(dict.fromkeys(today, object))
        table.loc[: judged - 1, today] = "supported"
        table.loc[: judged - 1, "claims_version"] = versions
    table.to_csv(tmp_path / "results.csv", index=False)

    seen = run("recurrence", table=str(tmp_path / "results.csv"), trees="handbuilt")
    assert len(seen["runs"]) == len(table) and "**5 of 5**" in seen["text"]
    shown = seen["verdicts_by_recipe"](seen["judged"])
    assert set(shown.to_numpy().flat) == ({"1 supported", "2 supported"} if judged else set())
    if judged:  # version 3 changed three verdicts
        assert (shown.to_numpy() == "1 supported").sum() == 3
        assert list(shown.loc["C5b"]) == ["1 supported", "1 supported"]
        assert list(shown.loc["C6b"]) == ["2 supported", "1 supported"]
    assert ("Of the 2 that were patched, 2 " in seen["text"]) == bool(judged)
