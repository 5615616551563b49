"""Reading a user's graph, with the checks that it is the one that they meant."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import islice
from numbers import Real
from typing import Any

import networkx as nx
from networkx.classes.reportviews import EdgeDataView, EdgeView, MultiEdgeDataView, MultiEdgeView

Node = Any  # any hashable label
Edge = tuple[Node, Node]

# The most that any model takes; a huge input is refused without being read.
MAX_NODES, MAX_EDGES = 256, 1200
LARGER = "Use a smaller graph, or train a larger model with the `nodes` and `edges` parameters."
UNDIRECTED = EdgeView, EdgeDataView, MultiEdgeView, MultiEdgeDataView  # such a graph's `edges`
WEIGHTS = ("weight", "weights", "cost", "length", "distance")  # the names that a weight goes by


def read_edges(graph: nx.Graph | Iterable[Edge], start: Node) -> tuple[Edge, ...]:
    listed: Iterable[Edge] = graph.edges() if isinstance(graph, nx.Graph) else graph
    try:
        if isinstance(listed, UNDIRECTED):
            listed = (edge for a, b in listed for edge in ((a, b), (b, a)))
        edges = tuple(map(_read_edge, islice(listed, MAX_EDGES + 1)))
        distinct = set(edges)
    except (TypeError, ValueError):
        raise ValueError(
            "The graph must be a networkx graph or a list of unweighted (source, target) pairs. "
            "For a table, use `networkx.from_pandas_edgelist(..., create_using=networkx.DiGraph)`, "
            "or for its file `helpers.tasks.tables.read_csv`."
        ) from None
    if not edges:
        raise ValueError("The graph has no edges. Add at least one.")
    if len(edges) > MAX_EDGES:
        raise too_large("The graph")
    for (a, b), weight in _weights(graph, edges, start):
        if str(weight) not in ("1", "1.0", "True", "None"):
            raise ValueError(
                f"The graph is weighted ({a!r}>{b!r} has weight {weight!r}) and the models count "
                "edges. Give the edges alone, as in `networkx.DiGraph(graph.edges)`, or for a "
                "two-way graph `networkx.Graph(graph.edges)`."
            )
    for index, (a, b) in enumerate(edges):
        if _is_missing(a) or _is_missing(b):
            raise ValueError(
                f"Edge {index + 1}, {a!r}>{b!r}, has a missing label: None, NaN and blank text "
                "cannot name a node. Give the node a name, or remove the edge."
            )
        if a == b or (len(distinct) < len(edges) and (a, b) in edges[:index]):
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
        return not appearance(label)
    # NaN is unequal to itself, and pandas's NA is neither equal nor unequal.
    return type(label) is not int and (label is None or repr(label) == "<NA>" or label != label)


def appearance(label: str) -> str:
    """What a reader sees of a label, whatever its spaces, unseen characters and Unicode form."""
    text = ""
    for c in label:
        if unicodedata.decomposition(c).startswith(("<super>", "<sub>", "<circle>", "<font>")):
            text += c  # x² is not x2
        elif unicodedata.category(c) != "Cf" and c not in "\0\ufe0e\ufe0f":
            text += unicodedata.normalize("NFKD", c)
    return " ".join(unicodedata.normalize("NFC", text).split())


def check_labels(nodes: Iterable[Node]) -> None:
    """A stray space, or a second way to spell an accent, would split one node into two."""
    seen: dict[str, str] = {}
    for label in nodes:
        if isinstance(label, str) and (twin := seen.setdefault(appearance(label), label)) != label:
            spaces = twin.split() == label.split()
            raise ValueError(
                f"The labels {twin!a} and {label!a} differ only in "
                f"{'spaces' if spaces else 'their Unicode form or unseen characters'}, and would "
                "be two nodes. Spell them alike: `label.strip()` drops the spaces at both ends, "
                "and `helpers.tasks.tables.read_csv` tidies a file's labels."
            )


def _weights(graph: object, edges: tuple[Edge, ...], start: Node) -> Iterator[tuple[Edge, object]]:
    """Each edge's weight, however it came: in a graph, in a mapping, or in a mapping's items."""
    items: Iterable[tuple[Edge, object]] = ()
    if isinstance(graph, nx.Graph):
        defaults = graph.graph.get("edge_default", {})  # where networkx leaves GraphML's defaults
        items = (((a, b), defaults | data) for a, b, data in graph.edges(data=True))
    elif isinstance(graph, Mapping):
        items = graph.items()
    elif all(type(a) is tuple and len(a) == 2 and isinstance(b, Real) for a, b in edges):
        items = edges if all(a != start for a, _ in edges) else ()
    for edge, data in items:
        named = data if isinstance(data, Mapping) else {"weight": data}
        yield from ((edge, value) for key, value in named.items() if str(key).lower() in WEIGHTS)


def too_large(what: str) -> ValueError:
    return ValueError(
        f"{what} has too many nodes or edges. No problem may have over {MAX_EDGES} edges, with a "
        "two-way edge counting as two, and the limit of the `trees` and `scc` models is 16 nodes. "
        f"{LARGER}"
    )
