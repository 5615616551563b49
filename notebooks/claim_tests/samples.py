"""The problems that the tests share, and how a first step is scored."""

from collections.abc import Iterable
from functools import lru_cache

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from helpers.analysis.interventions import Edit, intervene
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.stats import Estimate, estimate
from helpers.tasks.problems import Problem

MOST = 250  # graphs for a test that reruns whole prompts many times, whatever n is


@lru_cache(maxsize=16)
def long_problems(
    planner: Planner, n: int, shortest: int = 4, order: str = "shuffled", seed: int = 0
) -> list[Problem]:
    """Held-out problems whose paths have at least `shortest` edges."""
    family, lengths = planner.task.main_family, range(shortest, 64)
    return planner.sample(family, n, lengths=lengths, order=order, seed=seed)


def best_head(values: Float[Tensor, "graph head"]) -> Estimate:
    """The estimate for the head with the highest mean."""
    return estimate(values[:, values.mean(0).argmax()])


def first_step_is_right(
    planner: Planner, prompts: Batch, edits: Iterable[Edit] = ()
) -> Bool[Tensor, " graph"]:
    answers = intervene(planner, prompts, edits).argmax(-1).tolist()
    right = []
    for problem, answer in zip(prompts.problems, answers, strict=True):
        token_of = planner.encoder.step_ids(problem)
        right.append(answer in [token_of[node] for node in problem.right_steps(problem.start)])
    return torch.tensor(right)
