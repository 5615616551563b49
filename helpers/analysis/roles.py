"""The role of each token, such as the goal or the edge two steps back from it.

Roles mean the same in every problem, so an effect can be averaged by role.
"""

import torch

from helpers.interop.reference import picked
from helpers.models.batches import Batch, Mask


def edges_back(depth: int) -> list[str]:
    return [f"edge {k} back" for k in range(1, depth + 1)]


def role_mask(batch: Batch, role: str) -> Mask:
    """The tokens that a role fits, in rows that end at their fork. Roles may overlap."""
    if role == "edges out of fork":
        leaving = torch.zeros(len(batch), int(batch.edge_index.max()) + 2, dtype=torch.bool)
        for row, problem, path in zip(leaving.numpy(), batch.problems, batch.paths, strict=True):
            row[: len(problem.edges)] = [source == path[-1] for source, _ in problem.edges]
        return picked(leaving, batch.edge_index)  # tokens outside the list pick the spare last
    if role.startswith("edge"):
        return batch.back(int(role.split()[1]))
    goal = batch.part("goal")  # a query may end with it, so that the model answers there
    query = {"fork": batch.at(batch.last), "path": batch.path & ~goal, "colon": batch.colon}
    return (query | {"goal": goal, "rest": torch.ones_like(goal)})[role]
