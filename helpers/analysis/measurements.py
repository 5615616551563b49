"""Measurements that several notebooks share: where attention goes."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from helpers.analysis.interventions import activations
from helpers.inputs.posed import Posed
from helpers.models.batches import Batch, Mask
from helpers.models.planner import Planner
from helpers.tasks.changes import Unusable
from helpers.tasks.problems import Problem, distances

Patterns = Float[Tensor, "batch layer head query key"]
TARGETS = ["goal", *(f"edge {k} back" for k in range(1, 8)), "edges out of start", "itself"]


def start_attention(planner: Planner, batch: Batch) -> Float[Tensor, "batch layer head target"]:
    """Attention from the start node to each of `TARGETS`; target k is k steps from the goal."""
    seen = activations(planner, batch, "pattern", at=batch.answer)
    leaving = batch.edges(lambda problem, edge: edge[0] == problem.start)
    targets = [*map(batch.back, range(8)), leaving, batch.at(batch.answer)]
    return seen @ torch.stack(targets, -1)[:, None].float()


def edge_steps(batch: Batch) -> Int[Tensor, "batch query key"]:
    """How far upstream the key's edge is of the query's: 1 if it is A>B and the query's B>C.

    0 within one edge, -1 where the key's edge is not upstream, and -2 outside the edge list.
    """
    slots = int(batch.edge_index.max()) + 2  # tokens outside the list pick the last
    steps = np.full((len(batch), slots, slots), -2, np.int16)
    for grid, problem in zip(steps, batch.problems, strict=True):
        reach = {node: distances(problem.children, node) for node in problem.children}
        corner = grid[: len(problem.edges), : len(problem.edges)]
        corner[:] = [[reach[t].get(s, -2) + 1 for _, t in problem.edges] for s, _ in problem.edges]
        np.fill_diagonal(corner, 0)
    rows, edge = np.arange(len(batch))[:, None, None], batch.edge_index.numpy()
    return torch.from_numpy(steps[rows, edge[:, :, None], edge[:, None, :]])


def edge_attention(
    seen: Patterns,
    queries: Mask,
    related: Bool[Tensor, "batch query key"],
    unrelated: Bool[Tensor, "batch query key"],
) -> Float[Tensor, "2 batch layer head"]:
    """Attention to related edges, and to as many unrelated ones, from queries that see both.

    The masks relate different edges, and only those listed before the query's own can be seen.
    """
    earlier = torch.ones(related.shape[1:], dtype=torch.bool).tril(-1)
    related, unrelated = related & earlier, unrelated & earlier
    queries = queries & related.any(-1) & unrelated.any(-1)
    weight = (queries / queries.sum(1, keepdim=True).clamp(min=1))[..., None]
    match = related.sum(-1, keepdim=True) / unrelated.sum(-1, keepdim=True).clamp(min=1)
    keys = torch.stack([related * weight, unrelated * match * weight])
    return torch.einsum("blhqk,cbqk->cblh", seen, keys)


def _in_common_order(batch: Batch, listed: Sequence[Problem]) -> Int[Tensor, "batch pos"]:
    """Each row's positions, with its edges' tokens moved into the order that `listed` has."""
    places = torch.zeros_like(batch.tokens)
    for row, (problem, like) in enumerate(zip(batch.problems, listed, strict=True)):
        if {*problem.edges} != {*like.edges}:
            raise Unusable("the prompts do not line up", "List the same edges in both.")
        place = torch.tensor([*map(like.edges.index, problem.edges), -1])
        places[row] = place[batch.edge_index[row]]
    listed_so_far = (batch.edge_index >= 0).cumsum(1) > 0
    places[listed_so_far & (batch.edge_index < 0)] = len(batch.index)
    return places.argsort(dim=1, stable=True)


def pattern_distance(
    planner: Planner, problems: Sequence[Posed], reordered: Sequence[Posed]
) -> Float[Tensor, "batch layer head"]:
    """Total variation between two edge orders' attention, averaged over path positions.

    Keys are matched edge to edge, so attention that follows a moved edge has not changed.

    >>> pattern_distance(helpers.load("trees"), ["0>1,0>2|1:0"], ["0>2,0>1|1:0"]).shape
    torch.Size([1, 6, 1])
    """
    ours = planner.encode(problems)
    theirs = planner.encode(reordered, ours.paths)
    distances = []
    for rows in torch.arange(len(ours)).split(500):  # all the patterns at once would be large
        one, other, path = ours[rows], theirs[rows], slice(ours.answer, None)
        order = _in_common_order(other, one.problems)
        if not torch.equal(other.part_index.gather(1, order), one.part_index):
            raise Unusable("the prompts do not line up", "Keep the last edge in its place.")
        keys = order[:, None, None, None]
        before, after = (activations(planner, batch, "pattern", at=path) for batch in (one, other))
        moved = (before - after.take_along_dim(keys, -1)).abs().sum((-1, -2)) / 2
        distances.append(moved / one.real[:, path].sum(1)[:, None, None])
    return torch.cat(distances)
