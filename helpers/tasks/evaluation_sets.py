"""The problems that the paper's models are scored on, beside each family at full size."""

import math
from collections.abc import Iterator
from contextlib import suppress
from random import Random
from typing import TYPE_CHECKING

from helpers.tasks.families import FAMILIES
from helpers.tasks.problems import Problem
from helpers.tasks.sampling import NoSuchProblem

if TYPE_CHECKING:
    from helpers.models.planner import Planner

Sets = Iterator[tuple[str, str, list[Problem]]]  # each with its name and edge order


def smaller_graphs(planner: "Planner", n: int) -> Sets:
    config, sizes = planner.config, []
    for nodes in range(4, config.nodes + 1):
        fewest, most = FAMILIES[planner.task.main_family].edge_range(nodes)
        for edges in range(fewest, min(config.edges - 1, most) + 1):
            sizes += [(family, nodes, edges) for family in planner.task.families]
    problems = []
    for index, (family, nodes, edges) in enumerate(sizes):
        with suppress(NoSuchProblem):  # a dense graph with few labels may never be held out
            share = math.ceil(n / len(sizes))
            problems += planner.sample(family, share, seed=-index, nodes=nodes, edges=edges)
    yield "smaller graphs", "shuffled", problems


def inner_nodes(planner: "Planner", n: int) -> Sets:
    rng = Random(0)
    for family in ("uniform", "deep"):
        trees = planner.sample(family, n)
        posed = [Problem(tree.edges, tree.start, rng.choice(tree.edges)[1]) for tree in trees]
        yield f"{family}, any goal", "shuffled", posed
    starts = [Problem(p.edges, rng.choice(p.path[:-1]), p.goal) for p in posed]
    yield "deep, any start and goal", "shuffled", starts


def two_bare_chains(planner: "Planner", n: int) -> Sets:
    problems = []
    for k in range(2, (planner.config.nodes + 1) // 2):
        problems += planner.sample("twin", math.ceil(n / 10), nodes=2 * k + 1, lengths=[k])
    yield "two bare chains", "shuffled", problems


def even_lengths(planner: "Planner", n: int) -> Sets:
    if (planner.config.nodes, planner.config.edges) == (16, 24):  # others may have no such paths
        each = [planner.sample("scc", math.ceil(n / 20), seed=k, lengths=[k]) for k in range(1, 11)]
        yield "scc, even lengths", "shuffled", [problem for part in each for problem in part]
