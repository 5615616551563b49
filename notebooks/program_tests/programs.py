"""What a program gives, the graphs on which it is tested, and a control."""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import NamedTuple

import numpy as np
import torch

from helpers.studies.looped.knowledge import Sets
from helpers.studies.looped.planner import LoopedPlanner
from helpers.tasks import forks
from helpers.tasks.problems import Node, Problem

FITTING = 16  # graphs on which constants are fitted
KINDS = {"edges": slice(-1), "query": slice(-1, None)}  # of tokens


class Run(NamedTuple):
    """What a program gives for one problem."""

    sets: list[list[set[Node]]]  # after the first block and each loop: each edge's, and the query's
    step: Node | None
    guessed: bool


Program = Callable[[Problem, int], Run]  # it takes a number of loops too


def arms(planner: LoopedPlanner, length: int, n: int, seed: str) -> list[Problem]:
    nodes = max(planner.config.nodes, 2 * length + 1)
    return planner.sample(partial(forks.star, arms=2, length=length), n, seed=seed, nodes=nodes)


def as_tensor(program: Program, problems: Sequence[Problem], loops: int) -> Sets:
    rows = [
        [
            [[node in one for node in p.children] for one in layer]
            for layer in program(p, loops).sets
        ]
        for p in problems
    ]
    return torch.from_numpy(np.array(rows))


def reordered(program: Program) -> Program:
    """A control: the program, run on another order of the same edges."""

    def run(problem: Problem, loops: int) -> Run:
        order = Random(str(problem.edges)).sample(problem.edges, len(problem.edges))
        other = program(Problem.unchecked(order, problem.start, problem.goal), loops)
        places = [*map(order.index, problem.edges), -1]
        return other._replace(sets=[[layer[place] for place in places] for layer in other.sets])

    return run
