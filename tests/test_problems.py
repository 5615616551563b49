"""A graph is read as the graph that was meant, or refused."""

import copy
import dataclasses
import io
import json
import pickle
from collections import Counter
from random import Random

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from IPython.lib.pretty import pretty

import helpers
from helpers.analysis import pairs
from helpers.inputs.prompts import parse, write
from helpers.inputs.tables import read_csv
from helpers.tasks.problems import Answer

TOWN = [("home", "park"), ("home", "the shop"), ("park", "lake")]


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


@pytest.mark.parametrize(
    "typed",
    [
        "home>park,home>the shop,park>lake|lake:home",
        "\ufeffhome > park\r\nhome - > the shop\r\npark --> lake\r\n| lake : home\r\n",
        "home → park; the shop <- home;\tpark ⇒ lake; |lake:home>park>lake,",
        'home\u200e=>\u00a0park，"home"—>“the shop”，park＞lake｜lake：home',
    ],
)
def test_words_are_read_as_numbers_are(trees, typed):
    assert parse(typed) == helpers.Problem(TOWN, "home", "lake")
    assert trees.solve(typed) == [["home", "park", "lake"]]


@pytest.mark.parametrize("arrow", ["<->", " <=> ", "<>", " ↔ ", " < - > "])
def test_a_two_way_arrow_is_two_edges(arrow):
    assert parse(f"home{arrow}shop|shop:home").edges == (("home", "shop"), ("shop", "home"))


@pytest.mark.parametrize(
    "text, message",
    [
        ("home>park,park>lake", "the goal and the start are missing"),
        ("0>1,1>2,", "the goal and the start are missing"),
        ("a>b|b", "character 4.*goal:start"),
        ("a>b,b>>c|c:a", "character 5, 'b>>c"),
        ("a>b,b>=c,a>c|c:a", "character 5"),
        ("a>b,b↦c,a>c|c:a", "character 5"),
        ("a>b b>c|c:a", "character 6"),
        ("a>b", "Malformed prompt"),
        ('a>"b|b:a', "Close its quotes"),
        ("a>b|c:a", "unknown node"),
        ("0>1,1|1:0", "line 1, character 5"),
        ("0>1,1>2o,0>3,3>4,4>2|2:0", "character 5.*'2o' is no number"),
        ("a>é,e\u0301>b|b:a", "Unicode form"),
    ],
)
def test_a_faulty_prompt_is_explained(text, message):
    with pytest.raises(ValueError, match=message):
        parse(text)


@pytest.mark.parametrize(
    "label",
    ["a>b", "a<", "x, y", 'say "hi"', "“a”", "a-", "- a", "-", " padded", "a\nb", "\\", "12", "007"]
    + ["1 2", "שלום", "\ufeffa", -1, 2.5, (1,)],
)
def test_a_written_prompt_gives_back_its_problem(label):
    problem = helpers.Problem([(0, label), (label, "end")], start=0, goal=label)
    assert parse(write(problem), known=problem.children) == problem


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
        (lambda: helpers.Problem(nx.karate_club_graph(), 0, 2), "weighted"),
        (lambda: helpers.Problem(nx.complete_graph(449), 0, 2), "counting as two"),
        (lambda: helpers.Problem(nx.DiGraph([(0, 1, {"weight": 2})]), 0, 1), "weighted"),
        (lambda: helpers.Problem(nx.path_graph(17, nx.DiGraph), 0, 2), "limit is 16.*`nodes`"),
        (lambda: helpers.Problem(((i, i + 1) for i in range(10**12)), 0, 2), "no model takes"),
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


COSTS = {(0, 1): 1, (1, 2): 1, (0, 2): 9}


def with_attribute(name):
    return nx.DiGraph([(a, b, {name: cost}) for (a, b), cost in COSTS.items()])


@pytest.mark.parametrize(
    "graph",
    [
        COSTS,
        Counter(COSTS),
        COSTS.items(),
        list(COSTS.items()),
        [(a, b, cost) for (a, b), cost in COSTS.items()],
        {edge: {"weight": cost} for edge, cost in COSTS.items()},
        with_attribute("weight").edges,
        with_attribute("weight").edges(data="weight"),
        with_attribute("cost"),
        nx.MultiDiGraph(with_attribute("length")),
    ],
)
def test_weights_are_refused_however_they_come(graph):
    with pytest.raises(ValueError, match="weighted"):
        helpers.Problem(graph, 0, 2)


@pytest.mark.parametrize(
    "graph", [dict.fromkeys(COSTS), dict.fromkeys(COSTS, 1.0), with_attribute("edge_id").edges]
)
def test_what_is_no_weight_is_passed_over(graph):
    assert helpers.Problem(graph, 0, 2).path == [0, 2]


@pytest.mark.parametrize(
    "one, other",
    [
        ("é", "e\u0301"),
        ("한", "\u1112\u1161\u11ab"),
        ("\u212b", "Å"),
        ("New York", "New\u00a0York"),
        ("New York", "New  York"),
        ("b", "\ufeffb"),
        ("b", "b\u200b"),
        ("fish", "ﬁsh"),
        ("B", "Ｂ"),
    ],
)
def test_two_spellings_of_one_label_are_not_two_nodes(one, other):
    with pytest.raises(ValueError, match="differ only in"):
        helpers.Problem([(0, one), (other, 9), (0, 1), (1, 2), (2, 9)], 0, 9)
    with pytest.raises(ValueError, match="differ only in"):
        helpers.Problem([(0, one)], 0, other)


def test_labels_that_look_different_are_different():
    assert len(helpers.Problem([("x2", "x²"), ("x²", "X2"), ("e", "é")], "e", "é").children) == 5


@pytest.mark.parametrize(
    "text",
    [
        "from,to\nhome,park\nhome,the shop\npark,lake\n",
        "My town, 2024\n\nfrom,to\nhome,park\nhome,the shop\n,\npark,lake",
        "\ufeffFrom;To\r\nhome;park\r\nhome;the shop\r\npark;lake\r\n",
        'from , to \nhome ,park \n home, "the shop"\npark\u00a0,lake ,\n',
        "note\tto\tfrom\tweight\na,b\tpark\thome\t1\n\tthe shop\thome\t\n\tlake\tpark\t1.0\n",
    ],
)
def test_a_table_as_people_save_it(text, tmp_path):
    (tmp_path / "town.csv").write_bytes(text.encode())
    for file in (tmp_path / "town.csv", io.StringIO(text)):
        assert list(helpers.Problem(read_csv(file), "home", "lake").edges) == TOWN


@pytest.mark.parametrize(
    "content, message",
    [
        (b"home,park\npark,lake\n", "No row names the columns 'from' and 'to'"),
        (b"from,to\nhome,park\npark,\n", "Line 3.*missing label"),
        (b"from,to\nhome,Paris, Texas\n", "Line 2.*more cells"),
        (b"from,to,Weight\nhome,lake,9\n", "weighted"),
        (b"from,to\nhome,park\nPark,lake\n", "Line 3.*same capitals"),
        (b"from,to\n", "no edges"),
        ("from,to\nhome,café\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_faulty_table_is_explained(content, message, tmp_path):
    (tmp_path / "town.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        helpers.Problem(read_csv(tmp_path / "town.csv"), "home", "lake")


@pytest.mark.parametrize(
    "path, fault",
    [
        ([0, 3, 0, 1, 2], "0>3 is on no shortest path"),
        ([0, 3, 2], "0>3 is on no shortest path, and later 3>2 is no edge"),
        ([0, 2], "0>2 is no edge"),
        ([0, 1, None], "after 1, it neither stops nor steps to a node"),
        ([0, 1, 2, None], "after 2, it neither stops nor steps to a node"),
        ([0, 3, None], "0>3 is on no shortest path"),
        ([0, 3, 0, 3, 0, 3, None], "0>3 is on no shortest path, and it never stops"),
        ([0, 1, 2, 0, 1, 2, None], "2>0 goes on past the goal, and it never stops"),
        ([0, 1], "it stops at 1, short of the goal"),
        ([0, 1, 2, 0], "2>0 goes on past the goal"),
    ],
)
def test_a_wrong_answer_is_a_list_that_prints_as_wrong(path, fault):
    answer = Answer(path, parse("0>1,1>2,2>0,0>3,3>0|2:0"))
    assert answer == path and json.loads(json.dumps(answer)) == path
    assert dataclasses.astuple(dataclasses.make_dataclass("Run", ["path"])(answer)) == (path,)
    for same in (
        answer,
        copy.copy(answer),
        copy.deepcopy(answer),
        pickle.loads(pickle.dumps(answer)),
    ):
        assert (
            same == path
            and str([same]) == pretty([same], max_width=99) == f"[{path} (wrong: {fault})]"
        )


def test_an_answer_prints_as_wrong_exactly_when_networkx_finds_it_so():
    rng = Random(0)
    for problem in helpers.sample("scc", 20, nodes=5, edges=9):
        right = list(nx.all_shortest_paths(problem.graph, problem.start, problem.goal))
        guesses = [[problem.start, *rng.choices(range(5), k=rng.randint(0, 3))] for _ in range(20)]
        for path in right + guesses:
            assert (repr(Answer(path, problem)) == repr(path)) == (path in right)


@pytest.mark.parametrize(
    "rows",
    ['c,"d\nd,e\n', 'c,"d\nd,e\ne,"f"\n', 'c,d,"note\nd,e', 'c,"d\n' + "d,e\n" * 40_000],
    ids=["to the end", "to another quote", "in a note", "in a long file"],
)
def test_an_unclosed_quote_is_refused_by_its_line(rows):
    with pytest.raises(ValueError, match="Line 3 opens a quote"):
        read_csv(io.StringIO(f"from,to,note\na,c\n{rows}"))


def test_a_quoted_note_may_span_lines():
    text = 'from;to;note\n"a" ;b;"one,\n""two"""\nb;c;\n'
    assert list(read_csv(io.StringIO(text)).edges) == [("a", "b"), ("b", "c")]


@pytest.mark.parametrize("kind", [nx.Graph, nx.MultiGraph])
def test_an_undirected_graph_is_two_way(kind):
    graph = nx.cycle_graph(5, create_using=kind)
    for given in (graph, graph.edges(), graph.edges(list(graph))):
        problem = helpers.Problem(given, 1, 4)
        assert sorted(problem.edges) == sorted(graph.to_directed().edges())
        assert problem.path == [1, 0, 4]


def test_an_unreachable_goal_is_blamed_on_direction_only_if_that_is_the_cause():
    for apart in (nx.Graph([(0, 1), (2, 3)]), [(0, 1), (2, 3)]):
        with pytest.raises(ValueError, match="unreachable.*separate parts"):
            helpers.Problem(apart, 0, 3)
    with pytest.raises(ValueError, match="unreachable.*Edges are directed"):
        helpers.Problem([(0, 1), (3, 1)], 0, 3)


def test_a_graph_past_every_models_limit_is_not_told_to_train_one():
    graph = nx.path_graph(100_002)
    with pytest.raises(ValueError, match="no model takes over 200,000.*ego_graph") as refusal:
        helpers.Problem(graph, 0, 2)
    assert "train" not in str(refusal.value)
    assert helpers.Problem(nx.ego_graph(graph, 0, 5), 0, 2).path == [0, 1, 2]


class Avoiding(helpers.Problem):
    @property
    def path(self):
        return nx.shortest_path(nx.restricted_view(self.graph, [1], []), self.start, self.goal)


class Fussy(helpers.Problem):
    def right_steps(self, node):
        return super().right_steps(node)[-1:]


class Given(helpers.Problem):
    def __init__(self, *problem):
        super().__init__(*problem)
        self.path = [0, 2, 4, 3]


DETOUR = [(0, 1), (1, 3), (0, 2), (2, 4), (4, 3)], 0, 3


@pytest.mark.parametrize("kind", [Avoiding, Fussy, Given])
def test_a_family_with_its_own_right_paths_is_refused(kind, tmp_path):
    problem = kind(*DETOUR)
    for family in ([problem], lambda rng: problem):
        with pytest.raises(ValueError, match=f"{kind.__name__} has its own.*helpers.fit"):
            helpers.sample(family, 1)
        with pytest.raises(ValueError, match="helpers.fit"):
            helpers.train("scc", "smoke", family=family, checkpoint=tmp_path / "m")


def test_a_subclass_that_only_adds_is_a_problem_like_any_other():
    class Named(helpers.Problem):
        name = "detour"

    named = Named(*DETOUR)
    assert named.path == [0, 1, 3]
    assert helpers.sample([named], 3) == helpers.sample([helpers.Problem(*DETOUR)], 3)


@pytest.mark.parametrize("kind", [Avoiding, Fussy, Given])
def test_a_planner_refuses_a_problem_with_its_own_right_paths(kind, scc):
    for call in (scc.solve, scc.encode, lambda ps: pairs.population(scc, pairs.change_goal, ps)):
        with pytest.raises(ValueError, match="has its own.*helpers.fit"):
            call([kind(*DETOUR)])
