"""Graphs with one deciding fork, at the start, whose shape tells nothing about the way to go."""

from collections.abc import Iterable
from itertools import pairwise
from random import Random
from statistics import fmean

from helpers.tasks.problems import Edge, Problem, Shape


def star(rng: Random, arms: int, length: int, extras: int = 0) -> Shape:
    """Equal arms from the start, with the goal at the end of one.

    Each extra node is hung on as a sink (a new child) or as a source (a new parent). The goal is
    picked afterwards, so the extras cannot give it away.
    """
    edges: list[Edge] = []
    for arm in range(arms):
        edges += pairwise([0, *range(1 + arm * length, 1 + (arm + 1) * length)])
    for extra in range(1 + arms * length, 1 + arms * length + extras):
        other = rng.randrange(1, extra)
        edges.append((other, extra) if rng.random() < 0.5 else (extra, other))
    return edges, 0, length * rng.randint(1, arms)


def rivals(rng: Random, length: int, longer_by: int = 1, closed: bool = False) -> Shape:
    """Two routes from the start to the goal, which share no other node.

    Left open, the shorter route is also the smaller branch. `closed` adds an edge from the goal
    back to the start, after which both branches reach every node, and are equally deep.
    """
    shorter = range(length + 1)
    longer = [0, *range(length + 1, 2 * length + longer_by), length]
    return [*pairwise(shorter), *pairwise(longer), *[(length, 0)] * closed], 0, length


def can_go_wrong(problem: Problem) -> bool:
    """Whether some child of the start is a wrong first step."""
    return len(problem.right_steps(problem.start)) < len(problem.children[problem.start])


def chance(problems: Iterable[Problem]) -> float:
    """That a first step to any child is right."""
    return fmean(len(p.right_steps(p.start)) / len(p.children[p.start]) for p in problems)
