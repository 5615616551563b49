"""How much of each node a looped model's tokens hold, read straight from its channels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from helpers.analysis.interventions import Edit, Site, activations
from helpers.models.batches import Batch
from helpers.studies.looped.model import MARKS
from helpers.studies.looped.planner import LoopedPlanner

# Layer 0 is the first block, and layer k is loop k. The tokens are each edge's target, and then
# each node of the path. Nodes are in the order of `problem.children`.
Held = Float[Tensor, "layer token node"]


def _lengths(planner: LoopedPlanner, batch: Batch, edits: Sequence[Edit]) -> Held:
    """The length of each node's numbers in all the channels, as a share of the stream's length."""
    (problem,) = batch.problems
    tokens = (batch.part("target") | batch.path).nonzero()[None, :, 1]
    layers = range(planner.loops + 1)
    (stream,) = activations(planner, batch, "resid_post", layers, at=tokens, edits=edits)
    steps = batch.encoder.step_ids(problem)
    labels = [steps[node] - MARKS - batch.encoder.nodes for node in problem.children]
    axes = planner.channel_axes()[..., labels]
    return torch.einsum("ltw,wcn->ltnc", F.normalize(stream, dim=-1), axes).norm(dim=-1)


def held(planner: LoopedPlanner, batch: Batch, edits: Sequence[Edit] = ()) -> Held:
    """For a batch of one row. On the path, only what a token holds because of the goal counts.

    A model may also search forward from the start, and so hold a dead end whatever the goal is.

    >>> planner = helpers.load("pruned", loops=2, nodes=7)
    >>> fork = held(planner, planner.encode_prompts("0>1,1>2,2>3,3>4,4>5,0>6|5:0"))[:, -1]
    >>> (fork[:, 1:] > 0.1).int().tolist()  # nodes 1 to 6
    [[0, 0, 0, 0, 1, 0], [0, 0, 0, 1, 1, 0], [0, 1, 1, 1, 1, 0]]
    """
    axes = planner.channel_axes().flatten(1)
    no_goal = Edit(Site("resid_pre", 0, batch.part("goal")), lambda x, _: x - x @ axes @ axes.T)
    lengths = _lengths(planner, batch, edits)
    without_goal = _lengths(planner, batch, [no_goal, *edits])
    path = slice(len(batch.problems[0].edges), None)
    lengths[:, path] -= without_goal[:, path]
    return lengths.clamp(min=0)
