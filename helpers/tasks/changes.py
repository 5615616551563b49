"""Changing one thing in a problem, to make the other half of a pair."""

from collections.abc import Iterable, Iterator, Mapping
from random import Random

from helpers.tasks.problems import Node, Path, Problem, distances
from helpers.tasks.sampling import NoSuchProblem


class Unusable(NoSuchProblem):
    """A pair that cannot be patched: refused on its own, and counted in a population."""

    def __init__(self, reason: str, advice: str) -> None:
        super().__init__(f"Cannot compare the two problems: {reason}. {advice}")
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


def flips(clean: Problem, corrupted: Problem) -> bool:
    """Whether each problem has one right step at the fork, which is a wrong step in the other."""
    try:
        path, *steps = fork(clean, corrupted)
    except Unusable:
        return False
    node, both = path[-1], (clean, corrupted)
    return all(len(p.right_steps(node)) == 1 and {*steps} <= {*p.children[node]} for p in both)


def with_labels(problem: Problem, label: Mapping[Node, Node]) -> Problem:
    edges = [(label[source], label[target]) for source, target in problem.edges]
    return Problem(edges, label[problem.start], label[problem.goal])


def with_goal(problem: Problem, goal: Node) -> Problem:
    return Problem.unchecked(problem.edges, problem.start, goal)


def other_goals(problem: Problem, among: Iterable[Node] | None = None) -> Iterator[Node]:
    """The goals that flip the answer: of those in `among`, or of all that the start can reach."""
    goals = distances(problem.children, problem.start) if among is None else among
    return (goal for goal in goals if flips(problem, with_goal(problem, goal)))


def change_goal(clean: Problem, rng: Random) -> Problem:
    """Another goal down another branch: a leaf, if the graph has any.

    >>> str(change_goal(Problem([(0, 1), (0, 2)], start=0, goal=1), Random(0)))
    '0>1,0>2|2:0'
    """
    reachable = list(distances(clean.children, clean.start))
    goals = [node for node in reachable if not clean.children[node]] or reachable
    rng.shuffle(goals)
    for goal in other_goals(clean, goals):
        return with_goal(clean, goal)
    if all(len(clean.children[node]) == 1 for node in clean.path[:-1]):
        raise Unusable("it has no fork", "Give a problem with a choice on its path.")
    raise Unusable("no other goal flips the answer", "Try another problem.")


def change_edge(clean: Problem, rng: Random, hops: int | None = None) -> Problem:
    """Give one edge of the path a new source, so that the answer flips: one token changes.

    `hops` picks the edge, counting back from the goal. Every node stays as reachable as it was.

    >>> str(change_edge(Problem([(0, 1), (0, 2), (1, 3)], start=0, goal=3), Random(0)))
    '0>1,0>2,2>3|3:0'
    """
    path, nodes = clean.path, list(clean.children)
    moves = [(k, node) for k in range(1, len(path) - 1) for node in nodes if hops in (None, k)]
    if not moves:
        which = "after the first" if hops is None else f"{hops} back, after the first"
        raise Unusable(f"its path has no edge {which}", "Give a longer path.")
    reach = len(distances(clean.children, clean.start))
    cyclic = clean.start in distances(clean.children, clean.goal)

    for k, source in rng.sample(moves, len(moves)):
        old, new = (path[-k - 1], path[-k]), (source, path[-k])
        if source not in path and new not in clean.edges:
            edges = [new if edge == old else edge for edge in clean.edges]
            corrupted = Problem.unchecked(edges, clean.start, clean.goal)
            origins = (clean.start, old[0]) if cyclic else (clean.start,)
            whole = all(len(distances(corrupted.children, node)) == reach for node in origins)
            if whole and flips(clean, corrupted):
                return corrupted
    raise Unusable("no new source for that edge flips the answer", "Try another edge or problem.")


def swap_edges(clean: Problem, rng: Random) -> Problem:
    """The same problem with two edges exchanged in the list.

    >>> str(swap_edges(Problem([(0, 1), (0, 2)], start=0, goal=1), Random(0)))
    '0>2,0>1|1:0'
    """
    edges = list(clean.edges)
    i, j = rng.sample(range(len(edges)), 2)
    edges[i], edges[j] = edges[j], edges[i]
    return Problem(edges, clean.start, clean.goal)
