"""A graph is read as the graph that was meant, or refused."""

import io
from random import Random

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import helpers
from helpers.tasks.prompts import parse


@pytest.mark.parametrize(
    "typed",
    [
        "0>3,3>5,0>2|5:0",
        " 0 > 3 , 3 > 5 , 0 > 2 | 5 : 0 ",
        "0->3; 3->5; 0->2; | 5:0",
        "\ufeff0 → 3\r\n3 → 5\r\n0 → 2\r\n|5:0\r\n",
        "0>3,3>5,0>2,|5:0>3>5,",
    ],
)
def test_prompts_as_people_type_them(trees, typed):
    assert trees.solve([typed]) == [[0, 3, 5]]


@pytest.mark.parametrize("names", ["abcde", [(0, 1), 2.5, "x", -1, frozenset()], range(20, 25)])
def test_answers_come_in_the_graphs_own_labels(trees, names):
    a, b, c, d, e = names
    graph = nx.DiGraph([(a, b), (a, c), (c, d), (b, e)])
    left, right = helpers.Problem(graph, a, d), helpers.Problem(graph, a, e)
    assert trees.solve([left, right]) == [[a, c, d], [a, b, e]]
    assert helpers.patch(trees, left, right).labels[-3:] == [f"{d} / {e}", ":", str(a)]


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: "0>3,3>x|5:0", "line 1, character 5"),
        (lambda: "0>3\n3>5", "line 2.*end of the prompt"),
        (lambda: "0>3>5|5:0", "character 4"),
        (lambda: "|5:0", "no edges"),
        (lambda: "0>3,3>16|16:0", "Edge 2.*16.*`nodes`"),
        (lambda: "0>3|5:0", "goal 5 is an unknown node"),
        (lambda: "0>3|0:3", "unreachable"),
        (lambda: "0>3,0>3|3:0", "twice"),
        (lambda: "0>1,1>2,2>0|2:0", "cycle"),
        (lambda: "0>1,2>3,3>2|1:0", "cycle"),
        (lambda: "0>1,0>2,1>2|2:0", "several parents"),
        (lambda: "0>1," * 10**6, "too many"),
        (lambda: nx.DiGraph([(0, 1)]), "helpers.Problem"),
        (lambda: helpers.Problem(nx.DiGraph(), 0, 1), "no edges"),
        (lambda: helpers.Problem(nx.path_graph(3), 0, 2), "undirected"),
        (lambda: helpers.Problem(nx.cycle_graph(5).edges, 1, 4), "undirected"),
        (lambda: helpers.Problem(nx.DiGraph([(0, 1, {"weight": 2})]), 0, 1), "weighted"),
        (lambda: helpers.Problem(nx.path_graph(17, nx.DiGraph), 0, 2), "limit is 16.*`nodes`"),
        (lambda: helpers.Problem(((i, i + 1) for i in range(10**12)), 0, 2), "16.*`nodes`"),
    ],
)
def test_bad_problems_are_refused_by_name(trees, make, message):
    with pytest.raises(ValueError, match=message):
        trees.solve([make()])


@pytest.mark.parametrize("seed", range(5))
def test_a_prompt_survives_printing_retyping_and_parsing(seed):
    rng = Random(seed)
    for family in ("uniform", "deep", "scc", "dag"):
        for problem in helpers.sample(family, 10, seed=seed, nodes=rng.randint(2, 60)):
            assert parse(str(problem)) == problem
            arrow, gap = (
                rng.choice([">", "->", " → ", " => "]),
                rng.choice([",", "; ", "\r\n", " "]),
            )
            assert parse(str(problem).replace(",", gap).replace(">", arrow)) == problem


def table(text, **options):
    rows = pd.read_csv(io.StringIO(f"from,to\n{text}"), **options)
    return list(rows.itertuples(index=False))


@pytest.mark.parametrize(
    "options", [{}, {"dtype": str, "keep_default_na": False}, {"dtype": "string"}]
)
def test_an_empty_cell_is_no_node(options):
    with pytest.raises(ValueError, match="Edge 1.*missing label"):
        helpers.Problem(table("a,\n,d\na,b\nb,c\nc,d", **options), "a", "d")


@pytest.mark.parametrize("label", [None, np.float32("nan"), pd.NaT, " "])
def test_other_missing_labels_are_refused(label):
    with pytest.raises(ValueError, match="missing label"):
        helpers.Problem([("a", label), (label, "d")], "a", "d")


def test_a_space_after_a_comma_does_not_split_a_node():
    with pytest.raises(ValueError, match="differ only in spaces"):
        helpers.Problem(table("a, b\nb,d\na,c\nc,e\ne,d"), "a", "d")


@pytest.mark.parametrize(
    "graph", [["ab", "bc"], [{"a", "b"}], pd.DataFrame({"ab": [1], "bc": [2]})]
)
def test_what_only_unpacks_like_edges_is_refused(graph):
    with pytest.raises(ValueError, match="pairs"):
        helpers.Problem(graph, "a", "b")


@pytest.mark.parametrize(
    "key, default, weighted", [("weight", 5, True), ("Weight", 5, True), ("weight", 1, False)]
)
def test_a_default_weight_is_a_weight(key, default, weighted):
    graph = nx.DiGraph([("a", "b", {key: 1}), ("b", "c")], edge_default={key: default})
    graph = nx.parse_graphml("".join(nx.generate_graphml(graph)))
    if weighted:
        with pytest.raises(ValueError, match="weighted"):
            helpers.Problem(graph, "a", "c")
    else:
        assert helpers.Problem(graph, "a", "c").path == ["a", "b", "c"]
