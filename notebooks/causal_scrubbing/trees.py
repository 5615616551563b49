"""The trees that scrubbing runs: donors, and the same tree with another goal."""

from collections.abc import Collection, Sequence
from itertools import islice, pairwise
from random import Random

from causal_scrubbing.hypotheses import Clause
from helpers.models.planner import Planner
from helpers.tasks.changes import other_goals, with_goal
from helpers.tasks.problems import Node, Problem, Shape, distances
from helpers.tasks.sampling import is_held_out


def lookalike(problem: Problem, kept: Collection[Node], rng: Random) -> Shape:
    """A random tree with a path of the same length, in which the kept nodes have the same places.

    Edges between kept nodes stay, in the same relative order. All else is drawn afresh: the other
    labels, the shape off the path, and the order of the list. Kept nodes off the path need kept
    parents.
    """
    free = [node for node in problem.children if node not in kept]
    rng.shuffle(free)
    path = [node if node in kept else free.pop() for node in problem.path]
    fixed = [(a, b) for a, b in problem.edges if a in kept and b in kept]
    edges = list(dict.fromkeys([*fixed, *pairwise(path)]))
    start, goal = path[0], path[-1]

    room = dict.fromkeys([start, *(target for _, target in edges)], 2) | {goal: 0}  # for children
    for source, _ in edges:
        room[source] -= 1
    decoy = rng.randint(1, len(free)) if free else 0
    for index, node in enumerate(free):  # as in `deep`: a decoy chain, and then the rest
        if 0 < index < decoy:
            parent = free[index - 1]
        elif index == 0 and room[start] > 0:
            parent = start
        else:
            parent = rng.choice([other for other, places in room.items() if places > 0])
        edges.append((parent, node))
        room[parent] -= 1
        room[node] = 2

    rng.shuffle(edges)
    in_order = iter(fixed)
    return [next(in_order) if edge in fixed else edge for edge in edges], start, goal


def other_way(problem: Problem) -> Problem:
    """The fork's two edges as they were, and all that hangs from its children exchanged."""
    one, other = problem.children[problem.start]
    swap = {one: other, other: one}
    edges = [(swap.get(source, source), target) for source, target in problem.edges]
    return Problem(edges, problem.start, swap.get(problem.goal, problem.goal))


def draw_donors(problems: Sequence[Problem], clause: Clause, *, seed: int) -> list[Problem]:
    """For each tree, a held-out lookalike: the tree itself, if the clause allows no other."""
    rng, coin, donors = Random(seed), Random(f"either way {seed}"), []
    for problem in problems:
        if clause.either_way and coin.random() < 0.5:
            problem = other_way(problem)
        kept = set(clause.kept(problem))
        draws = (lookalike(problem, kept, rng) for _ in range(200))
        held_out = (Problem.unchecked(*tree) for tree in draws if is_held_out(tree[0]))
        donors.append(next(held_out, problem))
    return donors


def other_goal(problem: Problem) -> Problem:
    """The same tree and start, with the leaf of the other branch that is most nearly as deep.

    >>> str(other_goal(Problem([(0, 1), (0, 2), (2, 3)], start=0, goal=1)))
    '0>1,0>2,2>3|3:0'
    """
    children, depth = problem.children, distances(problem.children, problem.start)
    is_tree = len(depth) == len(children) == len(problem.edges) + 1
    if not is_tree or len(children[problem.start]) != 2 or problem.goal == problem.start:
        raise ValueError(
            f"Cannot scrub {problem}: it needs a tree that starts at its root, with two children "
            "there and the goal under one. Sample `deep` trees with `lengths=range(2, 14)`."
        )
    own_branch = distances(children, problem.path[1])
    leaves = [node for node in depth if not children[node] and node not in own_branch]
    leaves.sort(key=lambda leaf: abs(depth[leaf] - depth[problem.goal]))
    return with_goal(problem, next(other_goals(problem, leaves)))


def at_full_reach(planner: Planner, n: int) -> list[Problem]:
    """`deep` trees that need every step of a hand-built model, and whose other goal it can find."""
    trees = planner.stream("deep", lengths=[len(planner.info["design"]["back"]) + 1])
    return list(islice((p for p in trees if len(other_goal(p).path) <= len(p.path)), n))
