"""Tables and graphs as people have them: read as they were meant, or refused with a remedy."""

import io
import re
from datetime import timedelta
from decimal import Decimal

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from helpers import Problem
from helpers.inputs.tables import read_csv

TRIANGLE = [("a", "b"), ("b", "c"), ("a", "c")]


def read(text, *columns):
    return read_csv(io.StringIO(text), *columns)


def with_column(heading, cells):
    rows = [f"{a};{b};{cell}" for (a, b), cell in zip(TRIANGLE, cells, strict=True)]
    return read("\n".join([f"from;to;{heading}", *rows]))


def path_by_the_remedy(graph):
    """Run the code that the refusal gives."""
    with pytest.raises(ValueError, match="weighted") as refusal:
        Problem(graph, "a", "c")
    (remedy,) = re.findall("`(.*?)`", str(refusal.value))
    return Problem(eval(remedy, {"networkx": nx, "graph": graph}), "a", "c").path


@pytest.mark.parametrize("heading", ["Distance (km)", "paid", "Länge", "weight", ""])
@pytest.mark.parametrize(
    "cells",
    [
        ("1", "1", "9"),
        ("1,5", "1,5", "9,5"),
        ("1", "1", "1,000"),
        ("1 km", "1 km", "9 km"),
        ("$1", "$1", "$1,200.50"),
        ("0:05", "0:05", "1:30"),
        ("", "", "9"),
        ("free", "free", "9"),
        ("1", "1", "about 9"),
    ],
)
def test_a_column_of_unequal_numbers_is_refused(heading, cells):
    assert path_by_the_remedy(with_column(heading, cells)) == ["a", "c"]


@pytest.mark.parametrize(
    "heading, cells",
    [
        *((name, "789") for name in ("Id", "edge_id", "EdgeID", "osmid", "#", "Unnamed: 0")),
        ("weight", ("1.00", "1,0", "1")),
        ("weight", ("1.000", "1.000", "1.000")),
        ("lanes", ("2", "2.0", "2")),
        ("street", ("5th Avenue", "Route 66", "")),
        ("opened", ("2024-01-02", "3/4/2021", "05.06.2020")),
        ("directed", ("1", "true", "1")),
    ],
)
def test_a_column_that_is_no_cost_is_passed_over(heading, cells):
    assert sorted(Problem(with_column(heading, cells), "a", "c").edges) == sorted(TRIANGLE)


@pytest.mark.parametrize("first, second", ["91", "19", ("9", "")])
@pytest.mark.parametrize("heading", ["weight", "minutes"])
def test_a_repeated_row_hides_no_weight(heading, first, second):
    graph = read(f"from,to,{heading}\na,b,1\nb,c,1\na,c,{first}\na,c,{second}\n")
    assert path_by_the_remedy(graph) == ["a", "c"]


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph, nx.MultiGraph, nx.MultiDiGraph])
@pytest.mark.parametrize("name", ["distance", "travel_time"])
@pytest.mark.parametrize("number", [int, str, np.float32, Decimal, timedelta])
def test_any_attribute_may_be_a_cost_and_the_remedy_works(kind, name, number):
    costs = [(a, b, {name: number(n)}) for (a, b), n in zip(TRIANGLE, (1, 1, 9), strict=True)]
    assert path_by_the_remedy(kind(costs + costs[:1])) == ["a", "c"]


def test_the_remedy_fits_how_the_weights_came():
    costs = dict(zip(TRIANGLE, (1, 1, 9), strict=True))
    for graph in (costs, costs.items(), list(costs.items())):
        assert path_by_the_remedy(graph) == ["a", "c"]


@pytest.mark.parametrize(
    "above, heading, cell",
    [
        ("", "Type", "Undirected"),
        ("", "Type", "Mutual"),
        ("", "Direction", "two-way"),
        ("", "directed", "FALSE"),
        ("", "One way", "0"),
        ("# Undirected graph: square.txt\n", "note", ""),
    ],
)
def test_undirected_rows_are_two_way(above, heading, cell):
    square = nx.cycle_graph("abcd")
    rows = "".join(f"{a},{b},{cell}\n" for a, b in square.edges)
    graph = read(f"{above}Source,Target,{heading}\n{rows}", "source", "target")
    assert sorted(Problem(graph, "d", "a").edges) == sorted(square.to_directed().edges)


@pytest.mark.parametrize(
    "heading, one, two", [("Type", "Directed", "Undirected"), ("oneway", 1, 0)]
)
def test_each_row_has_its_own_direction(heading, one, two):
    graph = read(f"from,to,{heading}\na,b,{one}\nb,c,{two}\n")
    assert Problem(graph, "a", "c").edges == (("a", "b"), ("b", "c"), ("c", "b"))


@pytest.mark.parametrize(
    "text",
    [
        pd.DataFrame({"from": [1, 2], "to": [2.0, 3.0]}).to_csv(),
        "from;to\n1;2,0\n2;3,0\n",
        "from,to\n1,2\n# closed: 1,3\n#\n// 1,3\n2,3\n",
        "# Nodes: 3\n# from\tto\n1\t2\n2\t3\n",
        '\ufeff"from","to"\r\n"1","2"\r\n"2","3"\r\n',
        "from,to\r1,2\r2,3\r",
    ],
)
def test_a_saved_table_gives_the_clean_ones_graph(text, tmp_path):
    path = tmp_path / "edges.csv"
    path.write_bytes(text.encode())
    with path.open(encoding="utf-8") as opened:
        for file in (path, opened, io.BytesIO(text.encode())):
            assert Problem(read_csv(file), "1", "3").edges == (("1", "2"), ("2", "3"))


@pytest.mark.parametrize("source", ["FromNodeId", "# FromNodeId"])
def test_snaps_header_is_read(source):
    text = "# Directed graph: a.txt\n# Nodes: 3 Edges: 2\n# FromNodeId\tToNodeId\n0\t1\n1\t2\n"
    assert list(read(text, source, "ToNodeId").edges) == [("0", "1"), ("1", "2")]


@pytest.mark.parametrize("one, other", [("O'Hare", "O’Hare"), ("A-1", "A–1"), ("2", "2.0")])
def test_one_label_typed_two_ways_is_never_two_nodes(one, other):
    with pytest.raises(ValueError, match="differ only in"):
        Problem([("0", one), (other, "9"), ("0", "9")], "0", "9")
    assert Problem(read(f"from,to\n0,{one}\n{other},9\n"), "0", "9").path == ["0", one, "9"]


@pytest.mark.parametrize(
    "edges",
    [
        [("#a", "#b"), ("#b", "c"), ("c", "#a")],
        [("NA", "SA"), ("SA", "EU")],
        [("1", "01"), ("01", "001")],
        [("1.0", "2.0"), ("1.1", "1.10")],
        [("Gate", "Gate #3")],
    ],
)
def test_labels_that_only_resemble_faults_are_kept(edges):
    assert list(read("from,to\n" + "".join(f"{a},{b}\n" for a, b in edges)).edges) == edges


@pytest.mark.parametrize(
    "text, message",
    [
        ("from,to,To\na,b,c", "heading 'to' twice"),
        ("from,to,weight,weight\na,b,9,1", "heading 'weight' twice"),
        ("from,to\na,b\nto,from\nc,b", "Line 3.*second header"),
        *((f"from,to\na,b\nb,{gap}", "Line 3.*missing label") for gap in ("#N/A", "#REF!", "NA")),
        ("from,to\na,b\n#N/A,c", "Line 3.*missing label"),
        ("from,to\na,b\n#b,c", "Line 3.*a comment"),
        ("from,to\na,b # closed\nb,c", "Line 2.*a comment"),
        ("from,to\na,2.0\n2,c", "Line 3.*'2.0'"),
        ("from,to\na,b.\nb,c", "Line 3.*'b.'"),
        ("from,to\na,07\n7,c", "Line 3.*'07'"),
    ],
)
def test_an_ambiguous_table_is_refused_by_its_line(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_both_remedies_for_a_commented_row_work():
    assert list(read("from,to\na,b\n# b,c").edges) == [("a", "b")]
    assert list(read('from,to\na,b\n"#b",c').edges) == [("a", "b"), ("#b", "c")]
