"""Measurements that several notebooks share: where attention goes, and linear probes."""

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from helpers.analysis.interventions import activations
from helpers.models.batches import Batch, Mask
from helpers.models.planner import Planner
from helpers.tasks.problems import distances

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


def probe(
    features: Float[Tensor, "graph width"], labels: Int[Tensor, "graph *answers"], test: int
) -> Bool[Tensor, " test"]:
    """Fit a ridge regression on all but the last `test` graphs, and score it on those.

    With several labels a graph, the probe's top guesses must be exactly that set.
    """
    if features.ndim != 2 or len(labels) != len(features) or not 0 < test < len(features):
        raise ValueError(
            f"Got features of shape {tuple(features.shape)}, {len(labels)} labels and test={test}. "
            "Give one vector and one label a graph, and leave some graphs to fit on."
        )
    features, labels = features.detach().float().cpu(), labels.cpu().reshape(len(labels), -1)
    x = F.layer_norm(features, features.shape[1:]).double()
    wanted = x.new_zeros(len(labels), int(labels.max()) + 2).scatter(1, labels, 1)[:-test]
    fitted, tested = (x - x[:-test].mean(0)).tensor_split([-test])
    weights = torch.linalg.solve(fitted.T @ fitted + torch.eye(x.shape[1]), fitted.T @ wanted)
    guesses = (tested @ weights + wanted.mean(0)).topk(labels.shape[1]).indices
    return (guesses.sort().values == labels[-test:].sort().values).all(1)
