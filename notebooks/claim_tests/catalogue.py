"""The paper's claims, and the figure on which each rests."""

from helpers.models.planner import Planner
from helpers.stats import estimate
from helpers.tasks.problems import Problem

from .among_edges import C6A, C6B, C7A, C7B, C11
from .last_layers import C9A, C9B
from .patching_maps import C4, C8A, C8B
from .samples import MOST
from .search import C1, C2, C3, C10
from .stopping import C5A, C5B
from .verdicts import Check

CLAIMS = [C1, C2, C3, C4, C5A, C5B, C6A, C6B, C7A, C7B, C8A, C8B, C9A, C9B, C10, C11]
BY_FIGURE = {
    2: [C4],
    3: [C1, C2, C3, C5A, C5B, C6A, C6B, C7A, C7B, C9A],
    4: [C8A, C8B, C9B],
    5: [C10, C11],
}


def finds_paths(planner: Planner, n: int) -> list[Check]:
    """Figure 1 only shows the graphs. What goes with it is that a model learns to solve each."""
    problems = planner.sample(planner.task.main_family, min(n, MOST))
    right = list(map(Problem.is_shortest, problems, planner.solve(problems)))
    return [Check("whole paths right", estimate(right), 0.95)]
