"""C9: two things that the paper noticed in the attention of layers 4 and 5."""

from random import Random

import torch

from helpers.analysis.interventions import activations
from helpers.analysis.measurements import pattern_distance
from helpers.models.planner import Planner
from helpers.stats import estimate
from helpers.tasks.changes import swap_edges

from .samples import best_head, long_problems
from .verdicts import Check, Claim, Test

NO_JOB = "The paper gives this pattern no job, so there is no use of it to test."


def layer_4_skips_walked_edges(planner: Planner, n: int) -> list[Check]:
    """Layer 4's attention from two steps along the path, in units of an even share for each edge.

    An edge is attended to if it gets half a share, and the two just walked should get under a
    quarter. An untrained model attends to everything too, so the first check need not beat it.
    """
    problems = long_problems(planner, n)
    batch = planner.encode(problems, [problem.path[:3] for problem in problems])
    by_token = activations(planner, batch, "pattern", 4, at=batch.last).mean(1)
    places = range(len(problems[0].edges))
    by_edge = torch.stack([(by_token * (batch.edge_index == place)).sum(1) for place in places], 1)
    shares = by_edge * planner.config.edges
    walked = torch.tensor([[target in p.path[1:3] for _, target in p.edges] for p in problems])
    attended = estimate((shares[~walked].view(n, -1) >= 0.5).float().mean(1))
    to_walked = estimate(shares[walked].view(n, -1).mean(1))
    return [
        Check(
            "the share of other edges that layer 4 attends to", attended, 0.8, beat_control=False
        ),
        Check(
            "attention to the two edges just walked, as a part of an even share",
            to_walked,
            0.25,
            upper=True,
        ),
    ]


def swap_upsets_layer_5(planner: Planner, n: int) -> list[Check]:
    """Swap two edges in the list. Attention that follows an edge to its new place has not moved."""
    problems, rng = planner.sample(planner.task.main_family, n), Random(0)
    moved = pattern_distance(planner, problems, [swap_edges(problem, rng) for problem in problems])
    name = "layer 5's attention that moves elsewhere when two edges swap places"
    return [Check(name, best_head(moved[:, 5]), 0.25, is_share=False)]


C9A = Claim(
    "C9a",
    "In layer 4 the path positions attend to every edge but the previous two.",
    layers=5,
    verdict=Test("Is that the pattern?", layer_4_skips_walked_edges),
    note=NO_JOB,
)
C9B = Claim(
    "C9b",
    "Swapping two edges upsets layer 5's pattern.",
    layers=6,
    verdict=Test("Does the attention move?", swap_upsets_layer_5),
    note=NO_JOB,
)
