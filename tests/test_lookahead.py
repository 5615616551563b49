from random import Random

import networkx as nx
import pandas as pd
import pytest

import helpers
from helpers.stats import estimate
from helpers.studies.depth import lookahead
from helpers.tasks.problems import distances, parents_of
from helpers.tasks.sampling import is_held_out


@pytest.fixture(scope="module")
def graphs():
    return helpers.load("graphs")


def problems_of(cell, n):
    return helpers.sample(cell.draw, n, seed=f"0 {cell.graphs} {cell.distance}", nodes=41)


def two_ahead(problem, child):
    """Takes a child from which the goal is in sight, and avoids a dead end that is."""
    ahead = distances(problem.children, child)
    if ahead.get(problem.goal, 3) <= 2:
        return 3 - ahead[problem.goal]
    return 0 if max(ahead.values()) >= 2 else -1


def two_back(problem, child):
    return -min(3, distances(parents_of(problem.edges), problem.goal).get(child, 3))


# Rules that do not search. Each scores a child of the start, and the best is taken.
RULES = {
    "deeper branch": lambda problem, child: max(distances(problem.children, child).values()),
    "larger branch": lambda problem, child: len(distances(problem.children, child)),
    "first listed": lambda problem, child: -problem.edges.index((problem.start, child)),
    "two edges ahead": two_ahead,
    "two edges back": two_back,
}


def rule_is_right(rule, problem, rng):
    children = problem.children[problem.start]
    best = max(children, key=lambda child: (RULES[rule](problem, child), rng.random()))
    return best in problem.right_steps(problem.start)


def test_every_cell_fits_is_held_out_and_has_its_distance():
    cells = list(lookahead.cells(41, 56))
    assert {cell.graphs for cell in cells} == set(lookahead.KINDS)
    assert max(cell.distance for cell in cells if cell.graphs == "2 arms") == 20
    for cell in cells:
        for problem in problems_of(cell, 2):
            assert len(problem.graph) <= 41 and len(problem.edges) <= 56
            assert is_held_out(problem.edges) and len(problem.path) - 1 == cell.distance
            assert cell.chance == 1 / problem.graph.out_degree(problem.start)


@pytest.mark.parametrize("kind", ["2 arms", "4 arms", "3 arms, extras", "rival routes, closed"])
def test_rules_that_do_not_search_stay_at_chance_far_from_the_goal(kind):
    cells = {cell.distance: cell for cell in lookahead.cells(41, 56) if cell.graphs == kind}
    far, near = (problems_of(cells[distance], 400) for distance in (8, 2))
    rng = Random(0)
    for rule in RULES:
        right = estimate([rule_is_right(rule, problem, rng) for problem in far])
        assert right.value == pytest.approx(cells[8].chance, abs=0.08), rule
    for rule in ("two edges ahead", "two edges back"):  # near the goal, they do work
        assert all(rule_is_right(rule, problem, rng) for problem in near)


def test_the_benchmark_tells_a_trained_model_from_an_untrained_one(trees):
    result = helpers.lookahead(trees, 20, distances=[2, 7])
    assert set(result.table["graphs"]) == {"2 arms", "3 arms", "4 arms", "5 arms"}  # trees only
    assert result.reach().loc["2 arms"].tolist() == [7, 7, 7]
    assert result._repr_png_().startswith(b"\x89PNG")
    blank = helpers.lookahead(trees.untrained(), 8, graphs="2 arms", distances=2)
    assert blank.reach().loc["2 arms"].tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="takes no such graphs"):
        helpers.lookahead(trees, graphs="rival routes")


@pytest.mark.parametrize(
    ("accuracy", "expected"),
    [
        ([1, 1, 1, 1, 1], 5),
        ([1, 1, 0.9, 0.8, 1], 3),
        ([1, 0.8, 1, 1, 1], 1),
        ([0.8, 1, 1, 1, 1], 0),
    ],
)
def test_reach_ends_at_the_first_length_that_fails(accuracy, expected):
    cells = pd.DataFrame({"graphs": "2 arms", "distance": range(1, 6), "accuracy": accuracy})
    other = pd.DataFrame({"graphs": "3 arms", "distance": [2], "accuracy": 0})
    table = pd.concat([other, cells[::-1]]).assign(order="shuffled")
    assert lookahead.Lookahead(table).reach().loc["2 arms", "shuffled"] == expected


def test_a_sweeps_reach_tells_a_trained_model_from_an_untrained_one(trees):
    assert (lookahead.reach(trees, 2), lookahead.reach(trees.untrained(), 2)) == (7, 0)


@pytest.mark.parametrize(("kind", "distance"), [("2 arms", 20), ("rival routes", 12)])
def test_the_graphs_model_sees_further_than_sixteen_nodes_allow(graphs, kind, distance):
    result = helpers.lookahead(graphs, 30, graphs=kind, distances=distance)
    assert result.table["accuracy"].min() >= 0.9


@pytest.mark.parametrize(("name", "length"), [("trees", 7), ("scc", 2), ("graphs", 20)])
def test_any_planner_gives_problems_of_a_chosen_lookahead(request, name, length):
    planner = request.getfixturevalue(name)
    assert len(planner.sample("chains", 5)) == 5
    for problem in planner.sample("chains", 5, lengths=[length]):
        graph = planner.check(problem).graph
        assert nx.is_isomorphic(graph.to_undirected(), nx.path_graph(2 * length + 1))
        assert graph.out_degree(problem.start) == 2
        assert nx.shortest_path_length(graph, problem.start, problem.goal) == length


@pytest.mark.parametrize(("nodes", "edges"), [(16, 24), (37, 55), (38, 56), (41, 56)])
def test_a_sample_has_the_papers_density_as_far_as_the_model_takes_it(graphs, nodes, edges):
    (problem,) = graphs.sample("scc", 1, nodes=nodes)
    assert len(problem.edges) == edges
