"""The changes to a problem that the explorer can offer for a comparison."""

from collections.abc import Iterator
from itertools import pairwise

from helpers.analysis.pairs import unscored
from helpers.drawing.labels import node_names
from helpers.models.planner import Planner
from helpers.tasks.changes import fork
from helpers.tasks.problems import Edge, Node, Problem, distances


def with_goal(problem: Problem, goal: Node) -> Problem:
    return Problem.unchecked(problem.edges, problem.start, goal)


def with_source(problem: Problem, edge: Edge, source: Node) -> Problem:
    """The problem in which `edge` leaves `source`, and keeps its target and its place."""
    edges = [(source, edge[1]) if listed == edge else listed for listed in problem.edges]
    return Problem.unchecked(edges, problem.start, problem.goal)


def other_goals(planner: Planner, problem: Problem) -> list[Node]:
    """The goals whose path parts from this problem's."""
    nodes = node_names(problem.children)
    return [node for node in nodes if _can_patch(planner, problem, with_goal(problem, node))]


def other_sources(planner: Planner, problem: Problem, edge: Edge) -> Iterator[Node]:
    """The nodes that `edge` could leave instead, so that the two paths part."""
    target, length = edge[1], len(problem.path) - 1
    if target not in problem.distance:
        return
    on_path = edge in pairwise(problem.path)
    from_start = distances(problem.children, problem.start)
    for source in node_names(problem.children):
        is_new = source != target and target not in problem.children[source]
        # Moving an edge that the path does not use matters only if it makes a shortcut.
        is_shortcut = from_start.get(source, length) + 1 + problem.distance[target] < length
        if not (is_new and (on_path or is_shortcut)):
            continue
        if _can_patch(planner, problem, with_source(problem, edge, source)):
            yield source


def movable_edges(planner: Planner, problem: Problem) -> list[Edge]:
    """The edges that have another source."""
    sources = {edge: other_sources(planner, problem, edge) for edge in problem.edges}
    return [edge for edge in problem.edges if next(sources[edge], None) is not None]


def _can_patch(planner: Planner, clean: Problem, corrupted: Problem) -> bool:
    if corrupted.children.keys() != clean.children.keys() or clean.start not in corrupted.distance:
        return False
    try:
        fork(clean, corrupted)  # first, since it is quick and rules most out
        unscored(planner, [(clean, corrupted)])
    except ValueError:
        return False
    return True
