"""C5: how does the search stop?

The paper guesses that a position attends to itself once the search has come back to it. In layer 1
that is the path's last position, in layer 2 the one before, and so on. It also guesses that the
MLP before each of those layers decides this.
"""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.stats import Estimate, estimate
from helpers.tasks.problems import Problem

from .samples import MOST, best_head, long_problems
from .verdicts import Check, Claim, Known, Test

LAYERS = (1, 2, 3)


def self_attention(
    planner: Planner, batch: Batch, layer: int, edits: Iterable[Edit] = ()
) -> Float[Tensor, "graph head"]:
    """Layer k's attention from the path's k-th last position to itself."""
    position = batch.last - (layer - 1)
    attention = activations(planner, batch, "pattern", layer, at=position, edits=edits)
    return attention[torch.arange(len(batch)), :, position]


def reached_positions_attend_to_themselves(planner: Planner, n: int) -> list[Check]:
    batch = planner.encode(long_problems(planner, n))
    best = {k: best_head(self_attention(planner, batch, k)) for k in LAYERS}
    return [
        Check(f"layer {k}'s attention from its position to itself", best[k], 0.5, is_share=False)
        for k in LAYERS
    ]


def self_attention_matters(planner: Planner, n: int) -> list[Check]:
    """Knock out that self-attention, and count the answers that change there."""
    problems, checks = long_problems(planner, min(n, MOST)), []
    for k in LAYERS:
        batch = planner.encode(problems, [p.path[: len(p.path) - (k - 1)] for p in problems])
        last = batch.at(batch.last)
        knockout = Edit(Site("pattern", k, last[:, :, None] & last[:, None, :]), "zero")
        before, after = (intervene(planner, batch, edits).argmax(-1) for edits in ([], [knockout]))
        name = f"answers that change when that position cannot attend to itself in layer {k}"
        checks.append(Check(name, estimate(before != after), 0.25))
    return checks


def stopping_and_going_on(planner: Planner, n: int) -> tuple[Batch, Batch]:
    """The same graphs and paths twice: with the goal at the path's end, and two edges further."""
    far_goals = long_problems(planner, n, shortest=5)
    stops = planner.encode([Problem(far.edges, far.start, far.path[-3]) for far in far_goals])
    return stops, planner.encode(far_goals, stops.paths)


def rise_from_mlp(planner: Planner, stops: Batch, goes_on: Batch, k: int) -> Estimate:
    """The rise in layer k's self-attention when `goes_on` gets the output of the MLP before it."""
    patch = Edit(Site("mlp_out", k - 1, stops.at(stops.last - (k - 1))), stops)
    before, after = (self_attention(planner, goes_on, k, edits) for edits in ([], [patch]))
    return best_head(after - before)


def previous_mlp_decides(planner: Planner, n: int) -> list[Check]:
    """Give a run that should go on one MLP's output from a run that stops. Does attention follow?

    The control is the same MLP of an untrained model. A layer whose self-attention does not rise
    even in the run that stops has nothing to explain, and gets no check.
    """
    runs, few = stopping_and_going_on(planner, n), slice(max(8, n // 4))
    untrained, checks = planner.untrained(), []
    for k in LAYERS:
        stopped, going = (self_attention(planner, batch, k) for batch in runs)
        if best_head(stopped - going).value >= 0.25:
            rise = rise_from_mlp(planner, *runs, k)
            control = rise_from_mlp(untrained, runs[0][few], runs[1][few], k)
            name = f"rise in layer {k}'s self-attention, given MLP {k - 1}'s output at a stop"
            checks.append(Check(name, rise, 0.25, control=control, is_share=False))
    return checks


def mlps_end_the_path(planner: Planner, n: int) -> list[Check]:
    """Give a run that should go on the MLPs' output from a run that stops. Does its path end?

    The paper names the MLP before each of layers 1, 2 and 3. All three are patched at once, and at
    every path position, so that the claim holds however they share the work.
    """
    stops, goes_on = stopping_and_going_on(planner, n)
    patches = [Edit(Site("mlp_out", layer - 1, stops.path), stops) for layer in LAYERS]
    went_on = planner.encoder.goes_on(intervene(planner, goes_on).argmax(-1))
    ends = ~planner.encoder.goes_on(intervene(planner, goes_on, patches).argmax(-1))
    name = "paths that end early when given the output of MLPs 0 to 2 from a run that stops there"
    return [Check(name, estimate(went_on & ends), 0.8)]


C5A = Claim(
    "C5a",
    "The last, second-last and third-last path positions attend to themselves in layers 1 to 3.",
    layers=4,
    verdict=Test("Do they attend to themselves?", reached_positions_attend_to_themselves),
    causal=Test("Does the answer depend on it?", self_attention_matters),
)
C5B = Claim(
    "C5b",
    "The MLP before each of layers 1 to 3 decides when backtracking stops.",
    layers=4,
    verdict=Test("Where a layer stops, does the MLP before make it?", previous_mlp_decides),
    causal=Test("Do MLPs 0 to 2 end the path?", mlps_end_the_path, Known("late", "stops in MLP 3")),
    note=(
        "The first verdict covers only the layers that stop by attending to themselves. An MLP "
        "that merely hands on the goal could pass either test."
    ),
)
