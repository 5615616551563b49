"""What each token of a looped model knows: the nodes that it has found to lie behind it.

Each edge's target has a *set* of nodes that lead to that edge, and each node of the path a set of
nodes that lead to the goal. Here those sets are read from the model's channels, and also worked out
by the program that notebooks/program.py writes down and tests.

Tokens are listed as in the prompt, and nodes as in `problem.children`. Layer 0 is the first block,
and layer k is loop k. A batch's rows must be of one size.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from helpers.analysis.interventions import Edit, activations
from helpers.models.batches import Batch
from helpers.studies.looped.model import MARKS
from helpers.studies.looped.planner import LoopedPlanner
from helpers.studies.looped.tied import NORM_WIDTH
from helpers.tasks import forks
from helpers.tasks.problems import Problem

Sets = Bool[Tensor, "batch layer token node"]
Channels = Float[Tensor, "batch layer token node channel"]
LENGTH, GRAPHS = 20, 8  # of the two arms on which a model's usual reading is fitted

_readings: WeakKeyDictionary[LoopedPlanner, "Reading"] = WeakKeyDictionary()


def holders(batch: Batch) -> Int[Tensor, "batch token"]:
    """The positions of the tokens that hold a set."""
    return (batch.part("target") | batch.path).nonzero()[:, 1].view(len(batch), -1)


def given(batch: Batch) -> Bool[Tensor, "batch token 2 node"]:
    """What the first block tells each token: a source and a target, or the goal and a node."""
    rows = []
    for problem, path in zip(batch.problems, batch.paths, strict=True):
        number = {node: index for index, node in enumerate(problem.children)}
        pairs = [*problem.edges, *((problem.goal, node) for node in path)]
        rows.append([(number[a], number[b]) for a, b in pairs])
    return F.one_hot(torch.tensor(rows), len(batch.problems[0].children)).bool()


def label_ids(batch: Batch) -> Int[Tensor, "batch node"]:
    """Each node's place within a channel."""
    steps = [list(map(batch.encoder.step_ids(p).get, p.children)) for p in batch.problems]
    return torch.tensor(steps) - MARKS - batch.encoder.nodes


def norms(stream: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch 1"]:
    """Channels are measured as the next layer reads them, after LayerNorm has divided by this."""
    return stream.norm(dim=-1, keepdim=True) / NORM_WIDTH**0.5


def channels(planner: LoopedPlanner, batch: Batch, edits: list[Edit] | None = None) -> Channels:
    layers, at = range(planner.loops + 1), holders(batch)
    stream = activations(planner, batch, "resid_post", layers, at=at, edits=edits or ())
    by_label = torch.einsum("bltw,wcn->bltnc", stream / norms(stream), planner.channel_axes())
    return by_label.take_along_dim(label_ids(batch)[:, None, None, :, None], 3)


def doubling(batch: Batch, loops: int) -> Sets:
    """The program's sets: a token joins on those of the earlier edges that lead into its own."""
    edges, (behind, own) = len(batch.problems[0].edges), given(batch).float().unbind(2)
    earlier, sets = torch.ones(own.shape[1], edges).tril(-1), [behind]
    for _ in range(loops):
        looks_at = behind @ own[:, :edges].mT * earlier
        sets.append(behind := (behind + looks_at @ behind[:, :edges]).clamp(max=1))
    return torch.stack(sets, 1).bool()


@dataclass(frozen=True)
class Reading:
    """A weight for each channel, and a threshold, that say whether a node is in a token's set.

    Each layer has one such for edges and one for the path, which serves every node.
    """

    weights: Float[Tensor, "layer kind channel_and_1"]

    @classmethod
    def fit(cls, batch: Batch, found: Channels, sets: Sets) -> "Reading":
        """Logistic regression, on the nodes that a token was not given."""
        others, edges = ~given(batch).any(2), len(batch.problems[0].edges)
        is_edge = (torch.arange(others.shape[1]) < edges)[:, None]
        kinds = others & is_edge, others & ~is_edge
        layers = zip(found.unbind(1), sets.unbind(1), strict=True)
        weights = [_logistic(x[kind], y[kind]) for x, y in layers for kind in kinds]
        return cls(torch.stack(weights).unflatten(0, (-1, 2)))

    def sets(self, batch: Batch, found: Channels) -> Sets:
        """The two nodes that a token was given have codes of their own, and are not read."""
        first, own = given(batch)[:, None].unbind(3)
        on_path = torch.arange(first.shape[2]) >= len(batch.problems[0].edges)
        weights = self.weights[:, on_path.long(), None]
        return first | ((F.pad(found, (0, 1), value=1) * weights).sum(-1) > 0) & ~own


def _logistic(x: Float[Tensor, "n channel"], y: Bool[Tensor, " n"]) -> Float[Tensor, " weight"]:
    """By Newton's method. A slight penalty keeps the weights finite if the classes are apart."""
    x = F.pad(x, (0, 1), value=1).double()
    penalty = torch.diag(0.1 * x.square().mean(0) + 1e-9)
    weights, shares = x.new_zeros(x.shape[1]), x.new_tensor([1, 1 / 2, 1 / 8, 1 / 64, 0])
    for _ in range(20):
        p = (x @ weights).sigmoid()
        curvature = (x.T * p * (1 - p)) @ x + penalty
        step = torch.linalg.solve(curvature, x.T @ (y.double() - p) - penalty @ weights)
        # A whole step can overshoot and never come back, so we take the best share of it.
        tried = weights + shares[:, None] * step
        losses = F.softplus(tried @ x.T * (1 - 2 * y.double())).sum(1)
        weights = tried[(losses + (tried @ penalty * tried).sum(1) / 2).argmin()]
    return weights.float()


def usual_reading(planner: LoopedPlanner) -> Reading:
    """Fitted to the program's sets on a few pairs of arms, with the weights as they were loaded."""
    if planner not in _readings:
        small = planner.resized(None, 2 * LENGTH + 1, 2 * LENGTH)
        arms = small.sample(partial(forks.star, arms=2, length=LENGTH), GRAPHS, seed="reading")
        batch = small.encode_prompts(arms)
        sets = doubling(batch, small.loops)
        _readings[planner] = Reading.fit(batch, channels(small, batch), sets)
    return _readings[planner]


class Known(NamedTuple):
    """One problem's sets, and how many edges back each goes."""

    sets: Bool[Tensor, "layer token node"]
    reach: Int[Tensor, "layer token"]


def known(
    planner: LoopedPlanner, batch: Batch, edits: list[Edit] | None = None
) -> tuple[Known, Known]:
    """For a batch of one row: what the model's tokens know, and what the program's do.

    >>> planner = helpers.load("pruned", loops=2)
    >>> model, program = known(planner, planner.encode_prompts("0>1,1>2,2>3,3>4,4>5,0>6|5:0"))
    >>> model.reach[:, -1].tolist(), program.reach[:, -1].tolist()
    ([0, 1, 3], [0, 1, 3])
    """
    (problem,), (first, own) = batch.problems, given(batch)[0].unbind(1)
    (read,) = usual_reading(planner).sets(batch, channels(planner, batch, edits))
    expected = first | doubling(batch, planner.loops)[0] & ~own  # as far as it can be read
    model, program = (Known(sets, _reach(problem, sets, first, own)) for sets in (read, expected))
    return model, program


def _reach(
    problem: Problem, sets: Tensor, first: Tensor, own: Tensor
) -> Int[Tensor, "layer token"]:
    """At how many distances behind a token's first node its set holds a node.

    So one node that is misread changes it by one at most. The token's own node cannot be read, and
    counts if a farther one is held.
    """
    edges = len(problem.edges)
    parents = own[:edges].float().T @ first[:edges].float()
    frontier, left, held = first, ~first, [torch.zeros(sets.shape[:2], dtype=torch.bool)]
    is_own = held.copy()
    while (frontier := (frontier.float() @ parents > 0) & left).any():
        left = left & ~frontier
        held.append((frontier & sets).any(-1))
        is_own.append((frontier & own).any(-1).expand_as(held[0]))
    is_passed = torch.stack(held).flip(0).cumsum(0).flip(0) > 0
    return (torch.stack(held) | torch.stack(is_own) & is_passed).sum(0)
