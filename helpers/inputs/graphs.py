"""Reading a user's graph, with the checks that it is the one that they meant."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Set
from itertools import chain, islice
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import networkx as nx
from networkx.classes.reportviews import (
    EdgeDataView,
    EdgeView,
    MultiEdgeDataView,
    MultiEdgeView,
    OutEdgeView,
)

if TYPE_CHECKING:
    from helpers.tasks.problems import Problem

Node = Any  # any hashable label
Edge = tuple[Node, Node]

MAX_NODES, MAX_EDGES = 20_000, 200_000  # of any problem; a huge one is refused without being read
MODEL_NODES, MODEL_EDGES = 256, 1200  # of one that is written out as tokens
LARGER = (
    f"Use a smaller graph, or `helpers.load('graphs')`, which solves up to {MAX_NODES:,} nodes. "
    "Or train a larger model, with the `nodes` and `edges` parameters."
)
UNDIRECTED = EdgeView, EdgeDataView, MultiEdgeView, MultiEdgeDataView  # such a graph's `edges`

SPREADSHEET_ERROR = re.compile(r"#(N/A|N/D|NV|DIV/0!|[A-Z]+[!?])")
# Word processors and phones swap these in as one types.
PLAIN_MARKS = str.maketrans("‘’ʼ´′“”‐‑‒–—−", "'" * 5 + '"' * 2 + "-" * 6)

WEIGHTS = ("weight", "weights", "cost", "length", "distance")  # a cost, whatever its values
IDS = ("", "#", "no", "nr", "row", "index", "key", "networkx_key", "unnamed: 0")
ID_WORD = re.compile(r"(edge|link|node|row|object|osm|[fgu]|[gu]u)?ids?")
# As in 5 km, $3, 0:15 or about 9.
QUANTITY = re.compile(r"(?i)(usd|eur|gbp|chf|about|approx\.?|ca\.?)?[-+~<>$€£¥₹\s]*\.?\d")
DATE_OR_ORDINAL = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d|\d+(st|nd|rd|th)\b")


class Limit(NamedTuple):
    """The largest graph that a model takes."""

    nodes: int
    edges: int
    remedy: str

    def check(self, problem: "Problem") -> None:
        for name, count in (("nodes", len(problem.children)), ("edges", len(problem.edges))):
            if count > (limit := getattr(self, name)):
                raise ValueError(
                    f"Too many {name}: the graph has {count} and this model's limit is {limit}, "
                    f"passed at {name[:-1]} {limit + 1} of the list. {self.remedy}"
                )


def read_edges(graph: nx.Graph | Iterable[Edge], start: Node) -> tuple[Edge, ...]:
    listed: Iterable[Edge] = graph.edges() if isinstance(graph, nx.Graph) else graph
    try:
        if isinstance(listed, UNDIRECTED):
            listed = (edge for a, b in listed for edge in ((a, b), (b, a)))
        edges = tuple(map(_read_edge, islice(listed, MAX_EDGES + 1)))
        first_listed = dict(zip(edges[::-1], range(len(edges))[::-1], strict=True))
    except (TypeError, ValueError):
        raise ValueError(
            "The graph must be a networkx graph or a list of unweighted (source, target) pairs. "
            "For a table, use `networkx.from_pandas_edgelist(..., create_using=networkx.DiGraph)`, "
            "or for its file `helpers.tasks.tables.read_csv`."
        ) from None
    if not edges:
        raise ValueError("The graph has no edges. Add at least one.")
    if len(edges) > MAX_EDGES:
        raise ValueError(
            f"The graph has too many edges: no model takes over {MAX_EDGES:,}, with a two-way edge "
            "counting as two. Give a part of it, as in `networkx.ego_graph(graph, start, radius)`."
        )
    _check_unweighted(graph, edges, start)
    missing = set(filter(_is_missing, set(chain.from_iterable(edges))))
    for index, (a, b) in enumerate(edges):
        if a in missing or b in missing:
            raise ValueError(
                f"Edge {index + 1}, {a!r}>{b!r}, has a missing label: None, NaN, #N/A and blank "
                "text cannot name a node. Give the node a name, or remove the edge."
            )
        if a == b or first_listed[a, b] < index:
            fault = "is a self-loop, a cycle of one node" if a == b else "is listed twice"
            raise ValueError(f"Edge {index + 1}, {a!r}>{b!r}, {fault}. Remove it.")
    return edges


def _read_edge(edge: Iterable[Node]) -> Edge:
    # These would unpack too: "to", a table's heading, into the edge t>o, and a set either way.
    if type(edge) is not tuple and isinstance(edge, str | bytes | Set | Mapping):
        raise TypeError
    source, target = edge
    return source, target


def _is_missing(label: Node) -> bool:
    if isinstance(label, str):
        return not appearance(label) or bool(SPREADSHEET_ERROR.fullmatch(label))
    # NaN is unequal to itself, and pandas's NA is neither equal nor unequal.
    return type(label) is not int and (label is None or repr(label) == "<NA>" or label != label)


def appearance(label: str) -> str:
    """What a reader sees of a label, whatever its spaces, unseen characters and Unicode form."""
    if label.isascii() and label.isprintable():  # as most are, and the loop below is slow
        return " ".join(label.split())
    text = ""
    for c in label.translate(PLAIN_MARKS):
        if unicodedata.decomposition(c).startswith(("<super>", "<sub>", "<circle>", "<font>")):
            text += c  # x² is not x2
        elif unicodedata.category(c) != "Cf" and c not in "\0\ufe0e\ufe0f":
            text += unicodedata.normalize("NFKD", c)
    return " ".join(unicodedata.normalize("NFC", text).split())


def without_point(label: str) -> str:
    """The whole number 2, which pandas writes as 2.0 in a column that once had a gap."""
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", label)


def check_labels(nodes: Iterable[Node]) -> None:
    """A stray space, or a second way to spell an accent, would split one node into two."""
    seen: dict[str, str] = {}
    for label in nodes:
        if not isinstance(label, str):
            continue
        twin = seen.setdefault(without_point(appearance(label)), label)
        if twin == label:
            continue
        if twin.split() == label.split():
            difference = "spaces"
        elif appearance(twin) == appearance(label):
            difference = "their Unicode form or unseen characters"
        else:
            difference = "a decimal point"
        raise ValueError(
            f"The labels {twin!a} and {label!a} differ only in {difference}, and would "
            "be two nodes. Spell them alike: `label.strip()` drops the spaces at both ends, "
            "and `helpers.tasks.tables.read_csv` tidies a file's labels."
        )


def unreachable(edges: Iterable[Edge], start: Node, goal: Node) -> ValueError:
    if nx.has_path(nx.Graph(list(edges)), start, goal):
        cause = "Edges are directed, and every route goes against one"
    else:
        cause = "They lie in separate parts of the graph, which no edge joins"
    return ValueError(
        f"The goal {goal!r} is unreachable from the start {start!r}. {cause}: "
        "choose another start or goal, or add an edge."
    )


# The models count edges, so a graph with costs would get a path that only looks right.


def _check_unweighted(graph: object, edges: tuple[Edge, ...], start: Node) -> None:
    """A cost can go by any name, so all unequal numbers are refused, bar ids."""
    attributes = _attributes(graph, edges, start)
    for name in dict.fromkeys(name for _, data in attributes for name in data):
        # A list holds the values of an edge that was given several times.
        values = [(edge, value) for edge, data in attributes for value in _each(data.get(name))]
        unequal = len({_amount(value) for _, value in values}) > 1
        if unequal and not _is_id(str(name)):
            costs = [(edge, value) for edge, value in values if _amount(value) != 1]
        elif str(name).lower() in WEIGHTS:
            costs = [(edge, value) for edge, value in values if not _is_one(value)]
        else:
            costs = []
        if costs:
            (a, b), value = costs[0]
            raise ValueError(
                f"The graph looks weighted ({a!r}>{b!r} has {name!r} of {value!r}), and the models "
                f"count edges. To ignore {name!r}, give the edges alone: `{_edges_alone(graph)}`."
            )


def _attributes(graph: object, edges: tuple[Edge, ...], start: Node) -> list[tuple[Edge, Mapping]]:
    """Each edge's data, however it came: in a graph, in a mapping, or in a mapping's items."""
    items: Iterable[tuple[Edge, object]] = ()
    if isinstance(graph, nx.Graph):
        defaults = graph.graph.get("edge_default", {})  # where networkx leaves GraphML's defaults
        if defaults or any(data for _, _, data in graph.edges(data=True)):
            items = (((a, b), defaults | data) for a, b, data in graph.edges(data=True))
    elif isinstance(graph, Mapping):
        items = graph.items()
    elif all(type(a) is tuple and len(a) == 2 and isinstance(b, Real) for a, b in edges):
        items = edges if all(a != start for a, _ in edges) else ()
    return [(edge, data if isinstance(data, Mapping) else {"weight": data}) for edge, data in items]


def _each(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _is_id(name: str) -> bool:
    """As are `Id`, `edge_id` and `EdgeID`, but not `paid`."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    return name.lower().rstrip(".") in IDS or any(ID_WORD.fullmatch(w.lower()) for w in words)


def _amount(value: Any) -> float | str:
    """A value as a cost, to compare with others. What is no number costs 1, as a bare edge does."""
    text = appearance(str(value))
    if text in ("True", "False") or DATE_OR_ORDINAL.match(text):
        return 1
    if isinstance(value, str) and re.fullmatch(r"\d+[.,]000", text):
        return text  # one, or a thousand: it equals only its like
    try:
        number = float(text.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        return text if QUANTITY.match(text) else 1
    return 1 if math.isnan(number) else number


def _is_one(value: object) -> bool:
    return bool(re.fullmatch(r"None|True|1([.,]0*)?([eE][-+]?0+)?", appearance(str(value))))


def _edges_alone(graph: object) -> str:
    """The code that drops a graph's weights. A multigraph's `edges` need the call."""
    if isinstance(graph, UNDIRECTED) or (isinstance(graph, nx.Graph) and not graph.is_directed()):
        return "networkx.Graph(graph.edges())"
    if isinstance(graph, nx.Graph | OutEdgeView):
        return "networkx.DiGraph(graph.edges())"
    return "list(dict(graph))"
