"""Reading how far each node is from the goal in the query's channels, and changing that."""

from collections.abc import Sequence

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from helpers.stats import Estimate, estimate
from helpers.studies.looped import knowledge
from helpers.studies.looped.planner import LoopedPlanner
from helpers.tasks.problems import Node, Problem, distances
from program_tests.swaps import rewriting, takes

WEAKENED = 0.7  # what is left of a node's numbers
Ruler = Float[Tensor, " channel_and_1"]


def children(problem: Problem) -> tuple[Node, Node]:
    """The start's two children, the right one first."""
    (other,) = set(problem.children[problem.start]) - {problem.path[1]}
    return problem.path[1], other


def _nodes(
    planner: LoopedPlanner, problems: Sequence[Problem], loop: int
) -> tuple[pd.DataFrame, Float[Tensor, "row channel_and_1"]]:
    """A row for each node but the start and the goal, which have codes of their own."""
    planner = planner.resized(loop, None, None)
    found = knowledge.channels(planner, planner.encode_prompts(problems))[:, loop, -1]
    rows = [
        (graph, place, node, problem.distance[node])
        for graph, problem in enumerate(problems)
        for place, node in enumerate(problem.children)
        if node not in (problem.start, problem.goal)
    ]
    table = pd.DataFrame(rows, columns=["graph", "place", "node", "distance"])
    numbers = found[table["graph"].tolist(), table.pop("place").tolist()]
    return table, F.pad(numbers, (0, 1), value=1)


def fit_distance(planner: LoopedPlanner, problems: Sequence[Problem], loop: int) -> Ruler:
    table, numbers = _nodes(planner, problems, loop)
    wanted = torch.tensor(table["distance"].tolist())
    return (numbers.double().pinverse() @ wanted.double()).float()


def read_distance(
    planner: LoopedPlanner, problems: Sequence[Problem], loop: int, ruler: Ruler
) -> pd.DataFrame:
    """Each node's true `distance`, and what is `read`."""
    table, numbers = _nodes(planner, problems, loop)
    return table.assign(read=(numbers @ ruler).numpy())


def by_distance(table: pd.DataFrame) -> dict[int, Estimate]:
    means = table.groupby(["distance", "graph"])["read"].mean()
    return {k: estimate(means[k]) for k in table["distance"].drop_duplicates().sort_values()}


def nearest_is_right(problems: Sequence[Problem], table: pd.DataFrame) -> Estimate:
    """Among the starts that are forks, those whose nearest child, as read, is a right step."""
    read = table.set_index(["graph", "node"])["read"]
    right = [
        min((read[graph, child], child) for child in choices)[1] in p.right_steps(p.start)
        for graph, p in enumerate(problems)
        if len(choices := p.children[p.start]) > 1 and p.goal not in choices
    ]
    return estimate(torch.tensor(right, dtype=torch.bool))


def right_when_weakened(
    planner: LoopedPlanner, problems: Sequence[Problem], loop: int, own: bool
) -> Estimate:
    """The first steps that are right, after the path's `own` branch is weakened, or the other."""
    batch, scales = (
        planner.encode_prompts(problems),
        torch.ones(len(problems), planner.config.nodes),
    )
    for row, (p, labels) in enumerate(zip(problems, knowledge.label_ids(batch), strict=True)):
        branch = distances(p.children, children(p)[not own]).keys() - {p.goal}
        scales[row, labels[[node in branch for node in p.children]]] = WEAKENED
    edit = rewriting(planner, batch, loop, lambda old, rows: old * scales[rows, None, :, None])
    return estimate(takes(planner, batch, batch, edit))
