from random import Random

import pytest

import helpers
from helpers.analysis import lookahead
from helpers.stats import estimate
from helpers.tasks.sampling import is_held_out


def test_every_cell_fits_is_held_out_and_has_its_distance():
    cells = list(lookahead.cells(41, 56))
    assert {cell.graphs for cell in cells} == set(lookahead.KINDS)
    assert max(cell.distance for cell in cells if cell.graphs == "2 arms") == 20
    for cell in cells:
        for problem in lookahead.problems_of(cell, 2, 41):
            assert len(problem.graph) <= 41 and len(problem.edges) <= 56
            assert is_held_out(problem.edges) and len(problem.path) - 1 == cell.distance
            assert cell.chance == 1 / problem.graph.out_degree(problem.start)


@pytest.mark.parametrize("kind", ["2 arms", "4 arms", "3 arms, extras", "rival routes, closed"])
def test_rules_that_do_not_search_stay_at_chance_far_from_the_goal(kind):
    cells = {cell.distance: cell for cell in lookahead.cells(41, 56) if cell.graphs == kind}
    far, near = (lookahead.problems_of(cells[distance], 400, 41) for distance in (8, 2))
    rng = Random(0)
    for rule in lookahead.RULES:
        right = estimate([lookahead.rule_is_right(rule, problem, rng) for problem in far])
        assert right.value == pytest.approx(cells[8].chance, abs=0.08), rule
    for rule in ("two edges ahead", "two edges back"):  # near the goal, they do work
        assert all(lookahead.rule_is_right(rule, problem, rng) for problem in near)


def test_the_benchmark_tells_a_trained_model_from_an_untrained_one(trees):
    result = helpers.lookahead(trees, 20, distances=[2, 7])
    assert set(result.table["graphs"]) == {"2 arms", "3 arms", "4 arms", "5 arms"}  # trees only
    assert result.reach().loc["2 arms"].tolist() == [7, 7, 7]
    assert result._repr_png_().startswith(b"\x89PNG")
    blank = helpers.lookahead(trees.untrained(), 8, graphs="2 arms", distances=2)
    assert blank.reach().loc["2 arms"].tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="takes no such graphs"):
        helpers.lookahead(trees, graphs="rival routes")


@pytest.mark.parametrize(("kind", "distance"), [("2 arms", 20), ("rival routes", 12)])
def test_the_graphs_model_sees_further_than_sixteen_nodes_allow(kind, distance):
    result = helpers.lookahead(helpers.load("graphs"), 30, graphs=kind, distances=distance)
    assert result.table["accuracy"].min() >= 0.9


@pytest.mark.parametrize(("nodes", "edges"), [(16, 24), (37, 55), (38, 56), (41, 56)])
def test_a_sample_has_the_papers_density_as_far_as_the_model_takes_it(nodes, edges):
    (problem,) = helpers.load("graphs").sample("scc", 1, nodes=nodes)
    assert len(problem.edges) == edges
