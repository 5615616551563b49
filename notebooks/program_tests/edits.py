"""Graphs whose start has two branches, and changes to them and to a model that runs on them."""

from collections.abc import Iterable
from itertools import pairwise

import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers.analysis.interventions import Edit, Site, intervene
from helpers.models.batches import Batch
from helpers.models.encoders import Mask
from helpers.models.planner import Planner
from helpers.tasks.problems import Node, Problem

Values = Float[Tensor, "tree token channel node"]
Nodes = Int[Tensor, "tree depth"]


def wrong_branch(problem: Problem) -> list[Node]:
    """From the start, by its wrong child, to a dead end or the goal."""
    (child,) = set(problem.children[problem.start]) - {problem.path[1]}
    branch = [problem.start, child]
    while problem.children[branch[-1]] and branch[-1] != problem.goal:
        branch.append(problem.children[branch[-1]][0])
    return branch


def arms(batch: Batch) -> tuple[Nodes, Nodes]:
    """The nodes of the goal's arm and of the other. Both begin with the start."""
    right = [problem.path for problem in batch.problems]
    return torch.tensor(right), torch.tensor([*map(wrong_branch, batch.problems)])


def margins(planner: Planner, batch: Batch, edits: Iterable[Edit] = ()) -> Float[Tensor, " graph"]:
    """The right first step's logit, less the wrong child's."""
    logits, rows = intervene(planner, batch, edits), range(len(batch))
    right = batch.step_ids([problem.path[1] for problem in batch.problems])
    wrong = batch.step_ids([wrong_branch(problem)[1] for problem in batch.problems])
    return logits[rows, right] - logits[rows, wrong]


def flip(problem: Problem) -> Problem:
    """Two rival routes exchange their ends, so that the other first step is right."""
    depth = len(problem.path) - 2
    a, b = problem.path[depth : depth + 2]
    c, d = wrong_branch(problem)[depth : depth + 2]
    swapped = {(a, b): (c, b), (c, d): (a, d)}
    return Problem([swapped.get(edge, edge) for edge in problem.edges], problem.start, problem.goal)


def relist(problem: Problem, shorter_backward: bool) -> Problem:
    """One rival route is listed backward and the other forward, each in the places that it had."""
    shorter, longer = list(pairwise(problem.path)), list(pairwise(wrong_branch(problem)))
    (shorter if shorter_backward else longer).reverse()
    from_shorter, from_longer = iter(shorter), iter(longer)
    edges = [next(from_shorter if edge in shorter else from_longer) for edge in problem.edges]
    return Problem(edges, problem.start, problem.goal)


def exchange(values: Values, these: Nodes, those: Nodes) -> Values:
    """The change by which each of `these` nodes trades values with its partner in `those`."""
    partner = torch.arange(values.shape[-1]).repeat(len(values), 1)
    partner.scatter_(1, these, those)
    partner.scatter_(1, those, these)
    return values.take_along_dim(partner[:, None, None], -1) - values


def steps_below(batch: Batch, nodes: int) -> Int[Tensor, "tree token 1 node"]:
    """On two arms, each node's depth less that of the token's edge: 0 for its target."""
    depth = torch.zeros(len(batch), nodes, dtype=torch.long)
    for arm in arms(batch):
        depth.scatter_(1, arm, torch.arange(arm.shape[1]).expand_as(arm))
    own = batch.per_edge(lambda p, e: (p.path if e[1] in p.path else wrong_branch(p)).index(e[1]))
    return depth[:, None, None] - own[:, :, None, None]


def at_random(change: Float[Tensor, "tree token width"]) -> Float[Tensor, "tree token width"]:
    """As large a change, in a random direction."""
    noise = torch.randn(change.shape, generator=torch.Generator().manual_seed(0))
    return noise * change.norm(dim=-1, keepdim=True) / noise.norm(dim=-1, keepdim=True)


def only_into(reader: Site, where: Mask, change: Float[Tensor, "tree token width"]) -> list[Edit]:
    """Change the stream that a layer is given, as only `reader` sees it."""
    return [Edit(Site("mlp_out", reader.layer - 1, where), change, add=True, into=reader)]


def hide(batch: Batch, keys: Mask, layer: int, head: int | None = None) -> list[Edit]:
    """The last token cannot attend to `keys`."""
    reading = batch.at(batch.last)[:, :, None] & keys[:, None]
    return [Edit(Site("pattern", layer, reading, head), "zero")]


def isolate_edges(planner: Planner, batch: Batch) -> list[Edit]:
    """No edge reads another, after layer 0 has joined its two ends."""
    reader, read = batch.edge_index[:, :, None], batch.edge_index[:, None]
    reading = (reader >= 0) & (read >= 0) & (reader != read)
    layers = range(1, planner.config.layers - 1)  # no token reads what the last layer writes
    return [Edit(Site("pattern", layer, reading), "zero") for layer in layers]
