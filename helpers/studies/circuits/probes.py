"""A linear probe: what can be read from an activation, whether or not the model uses it."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor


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
