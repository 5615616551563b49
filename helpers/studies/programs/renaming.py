"""Finding channels in an activation, from runs of the same prompts under many renamings.

The model is that what changes in an activation, as the symbols are renamed, is a sum:

    activation = the sum over channels c and symbols s of  value[c, s] * direction[c, label of s]

A token's values say what it holds, and stay the same under every renaming. The directions belong
to the model. This is a tensor product representation, as in McCoy et al. (arXiv:1812.08718).
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from helpers.speed.onednn import linear

Runs = Float[Tensor, "prompt renaming token width"]
Renamings = Int[Tensor, "prompt renaming symbol"]  # each symbol's label
Values = Float[Tensor, "prompt token channel symbol"]
Labelled = Float[Tensor, "prompt renaming token channel label"]
Directions = Float[Tensor, "channel label width"]

MOST = 3  # channels that one head or MLP may write
LEAST_SHARE = 0.02  # of that part's variance, for a channel to count
ROUNDS = 8  # of alternating least squares


def at_random(prompts: int, each: int, labels: int, seed: int) -> Renamings:
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(prompts, each, labels, generator=generator).argsort(-1)


def changes(runs: Tensor) -> Tensor:
    """Less their mean over the renamings, which holds all that does not depend on a label."""
    return runs - runs.mean(1, keepdim=True)


def solve(gram: Tensor, moments: Tensor, ridge: float = 1e-4) -> Tensor:
    """Least squares from its normal equations. The ridge settles what the data leave open."""
    size = gram.diagonal(0, -2, -1).mean(-1)[..., None, None]
    return torch.linalg.solve(gram + (ridge * size + 1e-20) * torch.eye(gram.shape[-1]), moments)


def _looked_up(table: Tensor, index: Tensor) -> Tensor:
    """As `take_along_dim` on the last axis, which is several times as slow."""
    table, index = torch.broadcast_tensors(table, index)
    return table.gather(-1, index)


def by_label(values: Values, renamings: Renamings) -> Labelled:
    symbol_of = renamings.argsort(-1)[:, :, None, None]
    return _looked_up(values[:, None], symbol_of)


def best_values(runs: Runs, renamings: Renamings, directions: Directions) -> Values:
    """Products with the directions are taken once, by label, and then looked up by symbol."""
    flat, (count, labels) = directions.flatten(0, 1), directions.shape[:2]
    rows = (labels * torch.arange(count)[:, None] + renamings[:, :, None]).flatten(2)  # of `flat`
    times = torch.zeros(len(rows), len(flat), len(flat))
    times.scatter_add_(2, rows.mT, torch.ones(rows.mT.shape))  # that each symbol has each label
    share, overlaps = times / renamings.shape[1], flat @ flat.T
    gram = _looked_up(F.embedding(rows, overlaps), rows[:, :, None]).sum(1)
    gram -= times @ overlaps @ share.mT
    products = linear(runs, flat)
    moments = _looked_up(products, rows[:, :, None]).sum(1).mT - share @ products.sum(1).mT
    return solve(gram, moments).mT.unflatten(-1, directions.shape[:2])


def best_directions(runs: Runs, renamings: Renamings, values: Values) -> Directions:
    held = changes(by_label(values, renamings)).flatten(3).flatten(0, 2)
    found = solve(held.T @ held, held.T @ runs.flatten(0, 2)).unflatten(0, values.shape[2:])
    return found - found.mean(1, keepdim=True)


def find_values(runs: Runs, renamings: Renamings, most: int = MOST) -> Values:
    """The values of the channels that one part of a model writes. It may write none."""
    runs, generator = changes(runs), torch.Generator().manual_seed(0)
    directions = torch.randn(most, renamings.shape[-1], runs.shape[-1], generator=generator)
    for _ in range(ROUNDS):
        values = best_values(runs, renamings, directions)
        fitted = best_directions(runs, renamings, values)
        directions = torch.linalg.qr(fitted.flatten(1).T).Q.T.view_as(fitted)

    # Only what two halves of the renamings agree on counts, so a fit to noise makes no channel.
    halves = zip(runs.chunk(2, 1), renamings.chunk(2, 1), strict=True)
    one, other = (best_values(*half, directions) for half in halves)
    agreed = torch.einsum("ptcs,ptds->cd", one, other) / (renamings.shape[-1] - 1)
    variances, axes = torch.linalg.eigh((agreed + agreed.T) / 2)
    axes = axes[:, variances > LEAST_SHARE * runs.square().sum() / (runs.shape[1] - 1)].flip(1)
    values = torch.einsum("ptcs,cd->ptds", best_values(runs, renamings, directions), axes)
    return _as_sets(zeroed(values)) if axes.numel() else values


def zeroed(values: Tensor) -> Tensor:
    """Adding one number to every symbol changes nothing. Most are in no set, so they get zero."""
    return values - values.median(-1, keepdim=True).values


def _as_sets(values: Values) -> Values:
    """Any mixture of one part's channels fits as well. This is the sparsest (varimax)."""
    flat = values.movedim(2, -1).flatten(0, 2)
    rotation = torch.eye(flat.shape[1])
    for _ in range(20):
        u, _, vh = torch.linalg.svd(flat.T @ (flat @ rotation) ** 3)
        rotation = u @ vh
    flat = flat @ rotation
    # A typical member of a set is then 1.
    typical = (flat**3).sum(0).sign() * ((flat**4).sum(0) / flat.square().sum(0)).sqrt()
    return torch.einsum("ptcs,cd->ptds", values, rotation / typical)
