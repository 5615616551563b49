"""Starting a model from a trained one that takes fewer nodes or edges.

The blocks are copied. Each new label starts as a mixture of the old labels, and each new place in
the edge list as a mixture of the old places, so that the old circuits half work on them at once.
"""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.models.encoders import PUNCTUATION, Layout
from helpers.models.transformer import Config, Transformer


def _centred(rows: Float[Tensor, "row old"]) -> Float[Tensor, "row old"]:
    return torch.nn.functional.normalize(rows - rows.mean(1, keepdim=True), dim=1)


@torch.enable_grad()
def mixtures(old: int, new: int) -> Float[Tensor, "new old"]:
    """Weights for `new` more rows, which sum to 1, and lie far from each other and from the old."""
    generator = torch.Generator().manual_seed(0)
    free = torch.randn(new, old, generator=generator, dtype=torch.float32).requires_grad_()
    optimiser, fixed = torch.optim.Adam([free], 0.05), _centred(torch.eye(old).float())
    for _ in range(1000 if new else 0):
        every = torch.cat([fixed, _centred(free)])
        overlap = (every @ every.T).fill_diagonal_(-1)
        optimiser.zero_grad()
        (30 * overlap).logsumexp((0, 1)).backward()
        optimiser.step()
    # An old row lies this far from the mean of the old rows.
    return 1 / old + _centred(free.detach()) * (1 - 1 / old) ** 0.5


def _by_token(table: Tensor, old: Layout, mix: Float[Tensor, "new old"]) -> Tensor:
    """A table with a row for each token, in the usual order, with the new labels added."""
    parts = [table[[old.vocab.index(mark) for mark in PUNCTUATION]]]
    for token in (old.bare, old.step):
        rows = table[[token(node) for node in range(old.nodes)]]
        parts += [rows, mix @ rows]
    return torch.cat(parts)


def _by_position(table: Tensor, old: Layout, new: Layout) -> Tensor:
    """New places for edges go on the left, and those for a longer path on the right."""
    places = table[: old.goal_position].reshape(old.edges, -1)
    added = (mixtures(old.edges, new.edges - old.edges) @ places).reshape(-1, table.shape[1])
    first_step = old.goal_position + len(old.query_tokens(0, [0]))
    later = table[first_step : old.context].mean(0).expand(new.nodes - old.nodes, -1)
    return torch.cat([added, table[: old.context], later])


def widened(source: Transformer, vocab: list[str], config: Config) -> Transformer:
    small = replace(source.config, task=config.task, context=None)
    same_blocks = replace(small, nodes=config.nodes, edges=config.edges) == config
    if not same_blocks or small.nodes > config.nodes or small.edges > config.edges:
        raise ValueError(
            f"init is {source.config}, and the new model {config}. Give them the same layers, "
            "heads and width, and the new one at least as many nodes and edges."
        )
    old = Layout(small.nodes, small.edges, vocab)
    weights = {name: weight.clone() for name, weight in source.state_dict().items()}
    labels = mixtures(old.nodes, config.nodes - old.nodes)
    for name in ("embed.weight", "unembed.weight", "unembed.bias"):
        weights[name] = _by_token(weights[name], old, labels)
    weights["pos_embed.weight"] = _by_position(weights["pos_embed.weight"], old, config.layout)
    return Transformer.holding(config, weights)
