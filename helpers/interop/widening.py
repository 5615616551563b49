"""Starting a model from a trained one that takes fewer nodes or edges.

The blocks are copied. Each new label starts as a mixture of the old labels, and each new place in
the edge list as a mixture of the old places, so that the old circuits half work on them at once.
"""

import re
from dataclasses import replace
from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor

from helpers import files
from helpers.models.encoders import NumberEncoder
from helpers.models.transformer import Config, Transformer
from helpers.storage import checkpoints


def _centred(rows: Float[Tensor, "row old"]) -> Float[Tensor, "row old"]:
    return torch.nn.functional.normalize(rows - rows.mean(1, keepdim=True), dim=1)


@cache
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


def _token_mixtures(old: NumberEncoder, new: NumberEncoder) -> Float[Tensor, "new_token old_token"]:
    """An old token stays itself. A new one, such as `>20`, mixes the old ones of its form."""
    labels = mixtures(old.nodes, new.nodes - old.nodes)
    table = torch.zeros(len(new.vocab), len(old.vocab), dtype=torch.float32)
    for row, token in zip(table, new.vocab, strict=True):
        if token in old.vocab:
            row[old.vocab.index(token)] = 1
            continue
        before, node, after = re.split(r"(\d+)", token)
        alike = [old.vocab.index(f"{before}{other}{after}") for other in range(old.nodes)]
        row[alike] = labels[int(node) - old.nodes]
    return table


def _by_position(table: Tensor, old: NumberEncoder, new: NumberEncoder) -> Tensor:
    """New places for edges go on the left, and those for a longer path on the right."""
    per_edge = old.list_length(2) - old.list_length(1)
    places = table[: old.edges * per_edge].reshape(old.edges, -1)
    added = (mixtures(old.edges, new.edges - old.edges) @ places).reshape(-1, table.shape[1])
    steps = table[old.query_position + len(old.query_tokens(0, 1)) : old.context]
    later = steps.mean(0).expand(new.context - len(added) - old.context, -1)
    return torch.cat([added, table[: old.context], later])


def widened(source: Transformer, vocab: list[str], config: Config) -> Transformer:
    small = replace(source.config, task=config.task, context=None, tokens=None)
    if small.format != config.format or not {*small.encoder.vocab} <= {*vocab}:
        raise ValueError(
            f"init reads {small.format}, with tokens of its own, and the new model would have "
            f"those of {config.format}. Leave out `format`, or `init`."
        )
    theirs, ours = vars(replace(small, nodes=config.nodes, edges=config.edges)), vars(config)
    unlike = [name for name in ours if theirs[name] != ours[name]]
    unlike += [name for name in ("nodes", "edges") if getattr(small, name) > ours[name]]
    if unlike:
        sizes = (f"{name} ({getattr(small, name)} there, {ours[name]} here)" for name in unlike)
        raise ValueError(
            f"init differs from the new model in {', '.join(sizes)}. Give them the same blocks, "
            "and the new one at least as many nodes and edges."
        )
    old = NumberEncoder(small.format, small.nodes, small.edges, vocab)
    weights = {name: weight.clone() for name, weight in source.state_dict().items()}
    tokens = _token_mixtures(old, config.encoder)
    for name in ("embed.weight", "unembed.weight", "unembed.bias"):
        weights[name] = tokens @ weights[name]
    weights["pos_embed.weight"] = _by_position(weights["pos_embed.weight"], old, config.encoder)
    return Transformer.holding(config, weights)


def from_init(init: str, config: Config) -> Transformer:
    start = checkpoints.read_stored(files.checkpoint_path(init))
    return widened(start.model(), start.info["vocab"], config)
