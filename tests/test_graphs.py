import hashlib
from collections import Counter
from itertools import combinations
from random import Random

import networkx as nx
import pytest
from scipy.stats import chisquare

import helpers
from helpers.analysis import evaluation
from helpers.tasks import families, forks, sampling


@pytest.mark.parametrize("family", ["uniform", "deep", "twin"])
@pytest.mark.parametrize("nodes", [4, 5, 9, 16, 20])
def test_trees_run_from_the_root_to_a_leaf(family, nodes):
    for p in helpers.sample(family, 60, nodes=nodes):
        assert nx.is_arborescence(p.graph) and len(p.graph) == nodes
        assert p.graph.in_degree(p.start) == p.graph.out_degree(p.goal) == 0
        assert p.path == nx.shortest_path(p.graph, p.start, p.goal)
        assert family == "uniform" or max(degree for _, degree in p.graph.out_degree) <= 2


def test_uniform_trees_are_uniform():
    rng = Random(0)
    shapes = (families.uniform(rng, 4, 3)[0] for _ in range(6400))
    named = Counter(
        frozenset((name[a], name[b]) for a, b in shape)
        for shape in shapes
        for name in [rng.sample(range(4), 4)]
    )
    assert len(named) == 4**3  # Cayley's count of rooted trees
    assert chisquare(list(named.values())).pvalue > 0.001


def test_twin_has_a_leaf_as_deep_as_the_goal_in_the_other_branch():
    for p in helpers.sample("twin", 100):
        (other,) = set(p.graph[p.start]) - {p.path[1]}
        depths = nx.shortest_path_length(p.graph, other)
        assert 5 <= len(p.path) - 1 <= 7
        assert any(d == len(p.path) - 2 and not p.graph[v] for v, d in depths.items())


@pytest.mark.parametrize("nodes, edges", [(4, 4), (4, 12), (9, 11), (16, 16), (16, 24)])
def test_strongly_connected_graphs(nodes, edges):
    for p in helpers.sample("scc", 60, nodes=nodes, edges=edges):
        assert nx.is_strongly_connected(p.graph)
        assert (len(p.graph), len(p.graph.edges)) == (nodes, edges)
        shortest = list(nx.all_shortest_paths(p.graph, p.start, p.goal))
        for path in nx.all_simple_paths(p.graph, p.start, p.goal):
            assert p.is_shortest(path) == (path in shortest)
        assert not p.is_shortest(p.path[:-1]) and not p.is_shortest([*p.path, None])


@pytest.mark.parametrize("nodes, edges", [(2, 1), (8, 7), (8, 28), (16, 24), (41, 56)])
def test_graphs_without_cycles(nodes, edges):
    for p in helpers.sample("dag", 40, nodes=nodes, edges=edges):
        assert nx.is_directed_acyclic_graph(p.graph) and p.graph.in_degree(p.start) == 0
        assert (len(p.graph), len(p.graph.edges)) == (nodes, edges)
        assert len(p.path) - 1 == nx.shortest_path_length(p.graph, p.start, p.goal) > 0


@pytest.mark.parametrize("arms, length, extras", [(2, 20, 0), (5, 3, 0), (3, 6, 20)])
def test_a_star_has_one_route_and_arms_that_are_as_long(arms, length, extras):
    for seed in range(20):
        edges, start, goal = forks.star(Random(seed), arms, length, extras)
        graph = nx.DiGraph(edges)
        assert [len(path) - 1 for path in nx.all_simple_paths(graph, start, goal)] == [length]
        assert len(graph) == 1 + arms * length + extras and len(graph[start]) == arms
        assert all(
            max(nx.shortest_path_length(graph, c).values()) >= length - 1 for c in graph[start]
        )


def test_rival_routes_differ_by_an_edge_and_share_only_their_ends():
    edges, start, goal = forks.rivals(Random(0), 7)
    one, other = sorted(nx.all_simple_paths(nx.DiGraph(edges), start, goal), key=len)
    assert (len(one), len(other), {*one} & {*other}) == (8, 9, {start, goal})


def test_orders_list_the_same_trees_topologically():
    lists = [helpers.sample("deep", 50, order=order) for order in sampling.ORDERS]
    for shuffled, backward, forward in zip(*lists, strict=True):
        assert {*shuffled.edges} == {*backward.edges} == {*forward.edges}
        assert all(a[0] != b[1] for a, b in combinations(forward.edges, 2))
        assert all(a[1] != b[0] for a, b in combinations(backward.edges, 2))


def test_the_evaluation_sets_do_not_drift():
    released = "uniform", "deep", "twin", "scc"
    text = "".join(str(p) for family in released for p in helpers.sample(family, 50))
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "73d6f249a629228d"


def test_a_model_is_given_any_family_that_it_takes(trees):
    for planner in (trees, helpers.load("graphs")):
        assert [len(p.path) - 1 for p in planner.sample("chains", 5, lengths=[4])] == [4] * 5
    with pytest.raises(ValueError, match="Choose from uniform, deep, twin, chains"):
        trees.sample("scc", 1)


def test_impossible_requests_are_refused():
    with pytest.raises(ValueError, match="Unknown family"):
        helpers.sample("bushy", 1)
    with pytest.raises(ValueError, match="16 to 240"):
        helpers.sample("scc", 1, edges=15)
    with pytest.raises(ValueError, match="no paths of length"):
        helpers.sample("deep", 1, nodes=4, lengths=[9])


def test_rules_score_what_networkx_says():
    measures = {
        "random walk": lambda graph, node: 0,
        "deeper branch": lambda graph, node: max(nx.shortest_path_length(graph, node).values()),
        "larger subtree": lambda graph, node: len(nx.descendants(graph, node)),
    }
    for p in helpers.sample("uniform", 50):
        for rule, measure in measures.items():
            chance = 1
            for node, step in nx.utils.pairwise(p.path):
                scores = {child: measure(p.graph, child) for child in p.graph[node]}
                best = [child for child in scores if scores[child] == max(scores.values())]
                chance *= (step in best) / len(best)
            assert evaluation.rule_score(p, rule) == pytest.approx(chance)


@pytest.mark.parametrize(("nodes", "edges"), [(2, None), (17, None), (16, 36), (128, None)])
def test_a_maze_is_a_two_way_tree_with_any_gaps(nodes, edges):
    for problem in helpers.sample("maze", 5, nodes=nodes, edges=edges):
        passages = nx.Graph(problem.edges)
        assert len(problem.edges) == 2 * len(passages.edges) == (edges or 2 * (nodes - 1))
        assert len(passages) == nodes and nx.is_connected(passages) and nx.is_bipartite(passages)
        assert max(degree for _, degree in passages.degree) <= 4
