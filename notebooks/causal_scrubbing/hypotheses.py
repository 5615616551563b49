"""Hypotheses: for each layer, the nodes on which its attention output at the fork depends."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import NamedTuple

from helpers.models.planner import Planner
from helpers.tasks.problems import Node, Problem


class Clause(NamedTuple):
    """What a hypothesis says of one layer: the nodes that a donor must keep, in their places.

    To keep the fork's children in their places is to keep the answer. With `either_way`, the goal
    lies under the other child in half of the donors.
    """

    kept: Callable[[Problem], Collection[Node]]
    either_way: bool = False


Hypothesis = Sequence[Clause]  # a clause for each layer
NOTHING = Clause(lambda problem: [])
RIGHT_CHILD = Clause(lambda problem: [problem.path[1]])
ANSWER = Clause(lambda problem: problem.path[:2])  # the start and the right child


@cache  # equal clauses share their donors
def ancestors(*steps: int) -> Clause:
    """Keep the nodes so many steps back from the goal, as far as the path goes. The goal is 0.

    >>> ancestors(0, 2, 5).kept(Problem([(7, 8), (8, 9)], start=7, goal=9))
    [9, 7]
    """
    return Clause(lambda problem: [problem.path[-1 - k] for k in steps if k < len(problem.path)])


def true_hypothesis(planner: Planner) -> list[Clause]:
    """Of a hand-built model: each layer keeps only what it writes, which at the fork is one node.

    >>> true_hypothesis(helpers.load("handbuilt"))[2:] == [
    ...     ancestors(2), ancestors(3), NOTHING, RIGHT_CHILD
    ... ]
    True
    """
    if "design" not in planner.info:
        raise ValueError('Only a hand-built model has a known design. Load "handbuilt".')
    design = planner.info["design"]
    searching = [design["copy"], *design["back"]]
    clauses = {layer: ancestors(k) for k, layer in enumerate(searching)}
    if design["colon"]:  # the colon hands over all that it has found at once
        clauses[design["pick"] - 1] = ancestors(*range(len(searching)))
    clauses[design["pick"]] = RIGHT_CHILD
    return [clauses.get(layer, NOTHING) for layer in range(planner.config.layers)]
