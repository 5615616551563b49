from contextlib import nullcontext

import networkx as nx
import pandas as pd
import pytest
from scipy.stats import fisher_exact

import helpers
from helpers import files
from helpers.analysis import evaluation


@pytest.mark.parametrize("name", ["trees", "scc", "graphs"])
def test_a_shipped_evaluation_is_read_and_not_made_again(name):
    planner = helpers.load(name)
    stored = files.read_record(planner.path.with_suffix(".evaluation.json"))
    assert stored["checkpoint_sha256"] == files.sha256(planner.path)
    counts = evaluation.stored_evaluation(planner, 2)
    assert counts.equals(pd.DataFrame(stored["counts"]))
    assert evaluation.accuracy(counts)["n"].iloc[0] == stored["n"]


def test_a_recheck_passes_true_counts_and_fails_wrong_ones(scc):
    counts = evaluation.stored_evaluation(scc, 2)
    table = evaluation.recheck(scc, counts, 8)
    assert list(table) == ["model", "low", "high", "n", "stored"]
    assert table["stored"].min() > 99 and table.loc[("scc", "shuffled"), "n"] == 8
    with pytest.raises(ValueError, match=r"0 of 8 paths are right .* against 99\d\d of 10000"):
        evaluation.recheck(scc.untrained(), counts, 8)
    counts.loc[counts["order"] == "forward", "right"] = 0
    with pytest.raises(ValueError, match=r"8 of 8 .*forward.* against 0 of 10000"):
        evaluation.recheck(scc, counts, 8)


def one_set(right, n):
    row = {"set": "deep", "order": "shuffled", "length": 3, "n": n, "right": right}
    return pd.DataFrame([row | dict.fromkeys(evaluation.RULES, 0.0)])


@pytest.mark.parametrize(
    "right, n, stored, total, fails",
    [
        (0, 1, 9993, 10000, False),
        (1, 2, 10000, 10000, False),
        (0, 2, 2, 2, False),
        (0, 4, 0, 4, False),
        (297, 300, 9993, 10000, False),
        (5000, 10000, 5100, 10000, False),
        (285, 300, 9993, 10000, True),
        (300, 300, 9000, 10000, True),
    ],
)
def test_a_recheck_fails_only_on_what_chance_cannot_explain(
    right, n, stored, total, fails, monkeypatch
):
    exact = fisher_exact([[right, n - right], [stored, total - stored]])
    assert (exact.pvalue < 1e-6) == fails
    monkeypatch.setattr(evaluation, "evaluate", lambda planner, n, seed: one_set(right, n))
    with pytest.raises(ValueError, match="stored") if fails else nullcontext():
        evaluation.recheck(None, one_set(stored, total), n)


def test_the_mistakes_are_real(scc):
    blank = scc.untrained()
    problems = scc.sample("scc", 3)
    assert len(evaluation.mistakes(blank, problems)) == 3 and not evaluation.mistakes(scc, problems)


def test_the_hardest_problems_are_those_that_were_counted(scc):
    counts = evaluation.evaluate(scc, 4)
    row = counts.index[counts["order"] == "backward"][-1]
    counts.loc[row, "right"] = 0
    worst, problems = evaluation.hardest(scc, counts)
    assert worst.name == row and len(problems) == worst["n"]
    assert set(problems) <= set(scc.sample("scc", 4, order="backward"))
    assert {nx.shortest_path_length(p.graph, p.start, p.goal) for p in problems} == {
        worst["length"]
    }
