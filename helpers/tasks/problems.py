"""A shortest-path problem, and the checks that a user's graph is the one that they meant."""

import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from numbers import Real
from typing import Any

import networkx as nx
from networkx.classes.reportviews import EdgeDataView, EdgeView, MultiEdgeDataView, MultiEdgeView

Node = Any  # any hashable label
Edge = tuple[Node, Node]
Path = list[Node]
Shape = tuple[list[Edge], Node, Node]  # edges, start and goal: a problem, before any check

# The most that any model takes; a huge input is refused without being read.
MAX_NODES, MAX_EDGES = 256, 1200
LARGER = "Use a smaller graph, or train a larger model with the `nodes` and `edges` parameters."
UNDIRECTED = EdgeView, EdgeDataView, MultiEdgeView, MultiEdgeDataView  # such a graph's `edges`
WEIGHTS = ("weight", "weights", "cost", "length", "distance")  # the names that a weight goes by


def children_of(edges: Iterable[Edge]) -> dict[Node, list[Node]]:
    children: dict[Node, list[Node]] = {}
    for source, target in edges:
        if source in children:
            children[source].append(target)
        else:
            children[source] = [target]
        if target not in children:
            children[target] = []
    return children


def parents_of(edges: Iterable[Edge]) -> dict[Node, list[Node]]:
    return children_of([(target, source) for source, target in edges])


def distances(neighbours: dict[Node, list[Node]], origin: Node) -> dict[Node, int]:
    """Breadth-first search. networkx does the same, too slowly for the training loop."""
    distance, queue = {origin: 0}, [origin]
    for node in queue:
        for other in neighbours[node]:
            if other not in distance:
                distance[other] = distance[node] + 1
                queue.append(other)
    return distance


@dataclass(frozen=True, init=False)
class Problem:
    """Get from `start` to `goal` in `graph`: a networkx graph, or edges in prompt order.

    An undirected graph is two-way: each of its edges is listed in both directions.

    >>> Problem([("home", "park"), ("park", "lake")], start="home", goal="lake").path
    ['home', 'park', 'lake']
    """

    edges: tuple[Edge, ...]
    start: Node
    goal: Node

    def __init__(self, graph: nx.Graph | Iterable[Edge], start: Node, goal: Node) -> None:
        vars(self).update(edges=_read_edges(graph, start), start=start, goal=goal)
        _check_labels([*self.children, start, goal])
        for role, node in (("start", start), ("goal", goal)):
            if not isinstance(node, Hashable) or node not in self.children:
                known = ", ".join(map(repr, islice(self.children, 20)))
                raise ValueError(
                    f"The {role} {node!r} is an unknown node: no edge touches it. "
                    f"Choose one of {known}."
                )
        if start not in self.distance:
            raise ValueError(
                f"The goal {goal!r} is unreachable from the start {start!r}. "
                "Edges are directed: choose another start or goal, or add an edge."
            )

    @classmethod
    def unchecked(cls, edges: Iterable[Edge], start: Node, goal: Node) -> "Problem":
        """For problems that are sound by construction, since the checks take time."""
        problem = object.__new__(cls)
        vars(problem).update(edges=tuple(edges), start=start, goal=goal)
        return problem

    @cached_property
    def graph(self) -> nx.DiGraph:
        return nx.freeze(nx.DiGraph(self.edges))

    @cached_property
    def children(self) -> dict[Node, list[Node]]:
        return children_of(self.edges)

    @cached_property
    def distance(self) -> dict[Node, int]:
        """Edges to the goal, from every node that can reach it."""
        return distances(parents_of(self.edges), self.goal)

    def right_steps(self, node: Node) -> list[Node]:
        """The children of `node` that lie on a shortest path to the goal."""
        closer = self.distance[node] - 1
        return [child for child in self.children[node] if self.distance.get(child) == closer]

    def possible_steps(self, node: Node) -> list[Node]:
        """The children of `node` that lie on any path to the goal."""
        return [child for child in self.children[node] if child in self.distance]

    @cached_property
    def path(self) -> Path:
        """A shortest path; where there are ties, the edge listed first wins."""
        path = [self.start]
        while path[-1] != self.goal:
            path.append(self.right_steps(path[-1])[0])
        return path

    def is_shortest(self, path: Path) -> bool:
        return (
            len(path) == len(self.path)
            and path[0] == self.start
            and all(after in self.right_steps(node) for node, after in pairwise(path))
        )

    def __str__(self) -> str:
        return ",".join(f"{a}>{b}" for a, b in self.edges) + f"|{self.goal}:{self.start}"


class Answer(list[Node]):
    """A model's path. It is a list, which prints as wrong unless it is a shortest path.

    >>> problem = Problem([(0, 1), (0, 2)], start=0, goal=2)
    >>> [Answer([0, 2], problem), Answer([0, 1], problem)]
    [[0, 2], [0, 1] (wrong: 0>1 is on no shortest path)]
    """

    # `dataclasses.asdict` and its like rebuild a list from its items alone.
    def __init__(self, path: Iterable[Node] = (), problem: Problem | None = None) -> None:
        super().__init__(path)
        self.problem = problem

    @property
    def fault(self) -> str | None:
        """The first bad step, in words. `None` if the path is right."""
        if (problem := self.problem) is None or problem.is_shortest(self):
            return None
        if self[:1] != [problem.start]:
            return f"it does not begin at the start, {problem.start!r}"
        invented = [(a, b) for a, b in pairwise(self) if (a, b) not in problem.edges]
        for a, b in pairwise(self):
            if a == problem.goal:
                return f"{a!r}>{b!r} goes on past the goal"
            if (a, b) in invented:
                return f"{a!r}>{b!r} is no edge"
            if b not in problem.right_steps(a):
                later = ", and later {!r}>{!r} is no edge".format(*invented[0]) if invented else ""
                return f"{a!r}>{b!r} is on no shortest path{later}"
        return f"it stops at {self[-1]!r}, short of the goal"

    def __repr__(self) -> str:
        return super().__repr__() + (f" (wrong: {fault})" if (fault := self.fault) else "")


def _read_edges(graph: nx.Graph | Iterable[Edge], start: Node) -> tuple[Edge, ...]:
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


def _check_labels(nodes: Iterable[Node]) -> None:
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
