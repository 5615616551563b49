"""A shortest-path problem, built from a networkx graph or read from a typed prompt."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import networkx as nx

Node = Any  # any hashable label
Edge = tuple[Node, Node]
Path = list[Node]

# Far beyond any model this code can train; it lets a huge input be refused without reading it.
MAX_NODES, MAX_EDGES = 255, 1000
LARGER = "Use a smaller graph, or train a larger model with the `nodes` and `edges` parameters."


def children_of(edges: Iterable[Edge]) -> dict[Node, list[Node]]:
    children: dict[Node, list[Node]] = {}
    for source, target in edges:
        children.setdefault(source, []).append(target)
        children.setdefault(target, [])
    return children


def parents_of(edges: Iterable[Edge]) -> dict[Node, list[Node]]:
    return children_of((target, source) for source, target in edges)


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
    """Get from `start` to `goal` in `graph`: a networkx DiGraph, or edges in prompt order."""

    edges: tuple[Edge, ...]
    start: Node
    goal: Node

    def __init__(self, graph: nx.DiGraph | Iterable[Edge], start: Node, goal: Node) -> None:
        vars(self).update(edges=_read_edges(graph), start=start, goal=goal)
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


def _read_edges(graph: nx.DiGraph | Iterable[Edge]) -> tuple[Edge, ...]:
    if isinstance(graph, nx.Graph):
        if not graph.is_directed():
            raise ValueError(
                "The graph is undirected. Build a networkx.DiGraph, with `graph.to_directed()` "
                "for both directions or `networkx.bfs_tree(graph, start)` for a tree."
            )
        for a, b, weight in islice(graph.edges(data="weight", default=1), MAX_EDGES):
            if weight != 1:
                raise ValueError(
                    f"The graph is weighted ({a!r}>{b!r} has weight {weight!r}) and the models "
                    "count edges. Drop the weights with `networkx.DiGraph(list(graph.edges()))`."
                )
        graph = graph.edges()
    try:
        edges = tuple((a, b) for a, b in islice(graph, MAX_EDGES + 1))
        distinct = set(edges)
    except (TypeError, ValueError):
        raise ValueError(
            "The graph must be a networkx.DiGraph or a list of unweighted (source, target) pairs."
        ) from None
    if not edges:
        raise ValueError("The graph has no edges. Add at least one.")
    if len(edges) > MAX_EDGES:
        raise too_large("The graph")
    for index, (a, b) in enumerate(edges):
        if a == b or (len(distinct) < len(edges) and (a, b) in edges[:index]):
            fault = "is a self-loop, a cycle of one node" if a == b else "is listed twice"
            raise ValueError(f"Edge {index + 1}, {a!r}>{b!r}, {fault}. Remove it.")
    return edges


def too_large(what: str) -> ValueError:
    return ValueError(
        f"{what} has too many nodes or edges: the shipped models' limit is 16 nodes, with 15 "
        f"edges for trees and 24 otherwise. {LARGER}"
    )


_ARROW = r"\s*(?:[-=\u2013\u2014]{0,2}>|[→⟶➔➜➝⇒])\s*"
_NUMBER = r"([0-9]{1,9})"
_EDGE = re.compile(rf"{_NUMBER}{_ARROW}{_NUMBER}(?![0-9])")
_GAP = re.compile(r"[\s,;\ufeff\u200b]*")
_QUERY = re.compile(rf"\|\s*{_NUMBER}\s*:\s*{_NUMBER}(?:{_ARROW}{_NUMBER})*")


def parse(text: str) -> Problem:
    """Read `edges|goal:start` as people type it. A solved path after the start is ignored."""
    if len(text) > 100 * MAX_EDGES:
        raise too_large("The prompt")

    def skip(index: int) -> int:
        return gap.end() if (gap := _GAP.match(text, index)) else index

    def malformed(expected: str) -> ValueError:
        found = repr(text[at : at + 12]) if at < len(text) else "the end of the prompt"
        line, column = text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)
        return ValueError(
            f"Malformed prompt at line {line}, character {column}: expected {expected}, found "
            f"{found}. Write edges, then |goal:start, with numbered nodes, as in '0>3,3>5|5:0'."
        )

    edges, at = [], skip(0)
    while edge := _EDGE.match(text, at):
        edges.append((int(edge[1]), int(edge[2])))
        at = skip(edge.end())
    if not (query := _QUERY.match(text, at)):
        raise malformed("an edge or '|goal:start'" if edges else "an edge (there are no edges)")
    if (at := skip(query.end())) < len(text):
        raise malformed("nothing after the start and its path")
    return Problem(edges, start=int(query[2]), goal=int(query[1]))
