"""A shortest-path problem, and a model's answer to one."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise

import networkx as nx

from helpers.inputs.graphs import Edge, Node, check_labels, read_edges, unreachable

Path = list[Node]
Shape = tuple[list[Edge], Node, Node]  # edges, start and goal: a problem, before any check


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
        vars(self).update(edges=read_edges(graph, start), start=start, goal=goal)
        check_labels([*self.children, start, goal])
        for role, node in (("start", start), ("goal", goal)):
            if not isinstance(node, Hashable) or node not in self.children:
                known = ", ".join(map(repr, islice(self.children, 20)))
                raise ValueError(
                    f"The {role} {node!r} is an unknown node: no edge touches it. "
                    f"Choose one of {known}."
                )
        if start not in self.distance:
            raise unreachable(self.edges, start, goal)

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
        named = [node for node in self if node is not None]  # `None` stands for a missing ending
        invented = [(a, b) for a, b in pairwise(named) if b not in problem.children.get(a, ())]
        endless = self[-1] is None and len(named) > len(problem.children)
        ending = ", and it never stops" if endless else ""
        for a, b in pairwise(named):
            if a == problem.goal:
                return f"{a!r}>{b!r} goes on past the goal{ending}"
            if (a, b) in invented:
                return f"{a!r}>{b!r} is no edge{ending}"
            if b not in problem.right_steps(a):
                later = ", and later {!r}>{!r} is no edge".format(*invented[0]) if invented else ""
                return f"{a!r}>{b!r} is on no shortest path{later}{ending}"
        if len(named) < len(self):
            return f"after {named[-1]!r}, it neither stops nor steps to a node"
        return f"it stops at {self[-1]!r}, short of the goal"

    def __repr__(self) -> str:
        return super().__repr__() + (f" (wrong: {fault})" if (fault := self.fault) else "")
