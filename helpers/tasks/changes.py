"""Changing one thing in a problem, to make the other half of a pair."""

from collections.abc import Iterable, Iterator
from random import Random

from helpers.tasks.problems import Node, Path, Problem, children_of, distances
from helpers.tasks.sampling import NoSuchProblem


class Unusable(NoSuchProblem):
    """A pair that cannot be patched: refused on its own, and counted in a population."""

    def __init__(self, reason: str, advice: str) -> None:
        super().__init__(f"Cannot use this pair: {reason}. {advice}")
        self.reason = reason


def fork(clean: Problem, corrupted: Problem) -> tuple[Path, Node, Node]:
    """The shared path up to the first fork, and each problem's step from there."""
    if len(clean.edges) != len(corrupted.edges) or clean.start != corrupted.start:
        raise Unusable("the prompts do not line up", "Give both one start and as many edges.")
    path = [clean.start]
    while path[-1] not in (clean.goal, corrupted.goal):
        ours, theirs = clean.right_steps(path[-1]), corrupted.right_steps(path[-1])
        if not (shared := [step for step in ours if step in theirs]):
            return path, ours[0], theirs[0]
        path.append(shared[0])
    raise Unusable("it has no fork", "Change the goal or an edge so that the two paths part.")


def _first_that_flips(clean: Problem, candidates: Iterable[Problem]) -> Problem:
    """The first candidate whose one right step at the fork is the other's wrong step."""
    for corrupted in candidates:
        try:
            path, *steps = fork(clean, corrupted)
        except Unusable:
            continue
        node, both = path[-1], (clean, corrupted)
        if all(len(p.right_steps(node)) == 1 and {*steps} <= {*p.children[node]} for p in both):
            return corrupted
    raise Unusable("it has no fork", "No such change flips the answer: try another problem.")


def change_goal(clean: Problem, rng: Random) -> Problem:
    """Another goal down another branch: a leaf, if the graph has any.

    >>> str(change_goal(Problem([(0, 1), (0, 2)], start=0, goal=1), Random(0)))
    '0>1,0>2|2:0'
    """
    reachable = list(distances(clean.children, clean.start))
    goals = [node for node in reachable if not clean.children[node]] or reachable
    rng.shuffle(goals)
    return _first_that_flips(
        clean, (Problem.unchecked(clean.edges, clean.start, goal) for goal in goals)
    )


def change_edge(clean: Problem, rng: Random, hops: int | None = None) -> Problem:
    """Give one edge of the path a new source, so that the answer flips: one token changes.

    `hops` picks the edge, counting back from the goal. Every node stays as reachable as it was.

    >>> str(change_edge(Problem([(0, 1), (0, 2), (1, 3)], start=0, goal=3), Random(0)))
    '0>1,0>2,2>3|3:0'
    """
    path, nodes = clean.path, list(clean.children)
    moves = [(k, node) for k in range(1, len(path) - 1) for node in nodes if hops in (None, k)]
    reach = len(distances(clean.children, clean.start))
    cyclic = clean.start in distances(clean.children, clean.goal)

    def candidates() -> Iterator[Problem]:
        for k, source in rng.sample(moves, len(moves)):
            old, new = (path[-k - 1], path[-k]), (source, path[-k])
            if source not in path and new not in clean.edges:
                edges = [new if edge == old else edge for edge in clean.edges]
                children = children_of(edges)
                origins = (clean.start, old[0]) if cyclic else (clean.start,)
                if all(len(distances(children, origin)) == reach for origin in origins):
                    yield Problem.unchecked(edges, clean.start, clean.goal)

    return _first_that_flips(clean, candidates())


def swap_edges(clean: Problem, rng: Random) -> Problem:
    """The same problem with two edges exchanged in the list.

    >>> str(swap_edges(Problem([(0, 1), (0, 2)], start=0, goal=1), Random(0)))
    '0>2,0>1|1:0'
    """
    edges = list(clean.edges)
    i, j = rng.sample(range(len(edges)), 2)
    edges[i], edges[j] = edges[j], edges[i]
    return Problem(edges, clean.start, clean.goal)
