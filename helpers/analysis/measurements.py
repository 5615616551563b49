"""Reading a model without changing it: attention, the residual stream and linear probes."""

import warnings

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from helpers.models.batches import Batch, Mask
from helpers.models.planner import Planner
from helpers.tasks.problems import distances

Patterns = Float[Tensor, "batch layer head query key"]
TARGETS = ["goal", *(f"edge {k} back" for k in range(1, 8)), "edges out of start", "itself"]


@torch.no_grad()
def patterns(planner: Planner, batch: Batch, queries: slice = slice(None)) -> Patterns:
    def one(part: Batch) -> Patterns:
        return torch.stack([p[:, :, queries] for *_, p, _ in planner.net.trace(part)], 1)

    return torch.cat([one(part) for _, part in batch.chunks()])


def start_attention(planner: Planner, batch: Batch) -> Float[Tensor, "batch layer head target"]:
    """Attention from the start node to each of `TARGETS`; target k is k steps from the goal."""
    seen = patterns(planner, batch, slice(batch.start, batch.start + 1))[:, :, :, 0]
    leaving = batch.edges(lambda problem, edge: edge[0] == problem.start)
    targets = [*map(batch.back, range(8)), leaving, batch.at(batch.start)]
    return seen @ torch.stack(targets, -1)[:, None].float()


def edge_steps(batch: Batch) -> Int[Tensor, "batch query key"]:
    """How far upstream the key's edge is of the query's: 1 if it is A>B and the query's B>C.

    0 within one edge, -1 where the key's edge is not upstream, and -2 outside the edge list.
    """
    count = batch.goal // 3
    steps = np.full((len(batch), count, count), -2)
    for grid, problem in zip(steps, batch.problems, strict=True):
        reach = {node: distances(problem.children, node) for node in problem.children}
        corner = grid[-len(problem.edges) :, -len(problem.edges) :]
        corner[:] = [[reach[t].get(s, -2) + 1 for _, t in problem.edges] for s, _ in problem.edges]
        np.fill_diagonal(corner, 0)
    after = (0, len(batch.index) - batch.goal)
    padded = np.pad(steps.repeat(3, 1).repeat(3, 2), ((0, 0), after, after), constant_values=-2)
    return torch.from_numpy(padded.astype(np.int8))


def edge_attention(
    seen: Patterns,
    queries: Mask,
    related: Bool[Tensor, "batch query key"],
    unrelated: Bool[Tensor, "batch query key"],
) -> Float[Tensor, "2 batch layer head"]:
    """Attention to related edges, and to as many unrelated ones, from queries that see both."""
    index = torch.arange(queries.shape[1])
    earlier = index[:, None] // 3 > index // 3
    related, unrelated = related & earlier, unrelated & earlier
    queries = queries & related.any(-1) & unrelated.any(-1)
    weight = (queries / queries.sum(1, keepdim=True).clamp(min=1))[..., None]
    match = related.sum(-1, keepdim=True) / unrelated.sum(-1, keepdim=True).clamp(min=1)
    keys = torch.stack([related * weight, unrelated * match * weight])
    return torch.einsum("blhqk,cbqk->cblh", seen, keys)


@torch.no_grad()
def stream(
    planner: Planner, batch: Batch, positions: Int[Tensor, "batch *picks"]
) -> Float[Tensor, "layers_and_one batch *picks width"]:
    """The residual stream at the given positions: before each layer, and after the last."""
    parts = []
    for rows, part in batch.chunks():
        layers = list(planner.net.trace(part))
        states = torch.stack([layers[0][0], *(after for *_, after in layers)])
        each = torch.arange(len(part)).view(-1, *[1] * (positions.ndim - 1))
        parts.append(states[:, each, positions[rows]])
    return torch.cat(parts, 1)


def probe(
    features: Float[Tensor, "graph width"], labels: Int[Tensor, "graph *answers"], test: int
) -> Bool[Tensor, " test"]:
    """Fit a linear probe on all but the last `test` graphs, and mark it on those.

    With several labels a graph, the probe's top guesses must be exactly that set.
    """
    from sklearn.linear_model import RidgeClassifier

    labels = labels.reshape(len(labels), -1)
    x = torch.nn.functional.layer_norm(features, features.shape[1:]).double().numpy()
    wanted = torch.zeros(len(labels), int(labels.max()) + 3).scatter(1, labels, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a constant feature, as before layer 0, is no fault
        scores = RidgeClassifier().fit(x[:-test], wanted[:-test]).decision_function(x[-test:])
    guesses = torch.from_numpy(scores).topk(labels.shape[1]).indices
    return (guesses.sort().values == labels[-test:].sort().values).all(1)
