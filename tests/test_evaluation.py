import networkx as nx
import pandas as pd
import pytest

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


def test_a_recheck_does_not_repeat_the_stored_figures_and_the_mistakes_are_real(scc):
    blank = scc.untrained()
    table = evaluation.recheck(blank, evaluation.stored_evaluation(scc, 2), 2)
    assert list(table) == ["model", "low", "high", "n", "stored"]
    assert table["stored"].min() > 99 and table["model"].max() < 50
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
