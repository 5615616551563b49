"""The task `graphs`: shortest paths in graphs of any kind."""

import math

from helpers.models.planner import Planner
from helpers.tasks.catalogue import TREES, Task, no_fault
from helpers.tasks.evaluation_sets import Sets
from helpers.tasks.problems import Problem


def _papers_size(planner: Planner, n: int) -> Sets:
    if planner.config.nodes >= 16 and planner.config.edges >= 24:
        for family in ("uniform", "deep", "twin", "scc"):
            yield f"{family}, 16 nodes", "shuffled", planner.sample(family, n, nodes=16)


def _trivial(planner: Planner, n: int) -> Sets:
    graphs = planner.sample(planner.task.main_family, n)
    yield "start is goal", "shuffled", [Problem(p.edges, p.goal, p.goal) for p in graphs]
    pairs = [planner.sample(family, math.ceil(n / 2), nodes=2) for family in ("dag", "scc")]
    yield "two nodes", "shuffled", pairs[0] + pairs[1]


GRAPHS = Task(
    "graphs",
    families=("dag", *TREES.families, "scc"),
    main_family="dag",
    fault=no_fault,
    nodes=41,
    edges=56,
    heads=4,
    extra_sets=(_papers_size, _trivial),
)
