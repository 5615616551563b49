"""The questions that training asks about one graph, the most instructive first."""

from collections.abc import Iterator
from random import Random
from typing import NamedTuple

from helpers.tasks.problems import Node, Shape, children_of, distances, parents_of


class Query(NamedTuple):
    start: Node
    goal: Node
    distance: dict[Node, int]  # edges to the goal, from every node that can reach it
    whole: bool = True  # the whole path is asked for, and not only its first step


def leaves_first(rng: Random, shape: Shape) -> Iterator[Query]:
    """For trees: the family's own query, the other leaves, and then the inner nodes."""
    edges, start, goal = shape
    children, parents = children_of(edges), parents_of(edges)
    yield Query(start, goal, distances(parents, goal))
    others = sorted((node for node in children if node != goal), key=lambda _: rng.random())
    for node in sorted(others, key=lambda node: bool(children[node])):
        distance = distances(parents, node)
        from_root = rng.random() < (0.6 if children[node] else 0.9) and start in distance
        yield Query(start if from_root else rng.choice(list(distance)), node, distance)


def farthest_first(rng: Random, shape: Shape) -> Iterator[Query]:
    """The family's own query, then far pairs of nodes: long paths are rare and hold the errors."""
    edges, start, goal = shape
    parents = parents_of(edges)
    yield Query(start, goal, distances(parents, goal))
    others = sorted(
        (node for node in children_of(edges) if node != goal), key=lambda _: rng.random()
    )
    searches = [(node, distances(parents, node)) for node in others[:10]]
    searches.sort(key=lambda search: -max(search[1].values()))
    for index, (node, distance) in enumerate(searches):
        nearest_first = list(distance)
        yield Query(nearest_first[-1] if index < 3 else rng.choice(nearest_first), node, distance)
