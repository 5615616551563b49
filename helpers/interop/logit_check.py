"""Whether two ways of running a model give the same logits. Nothing is trusted for its name."""

from collections.abc import Callable

import torch
from torch import Tensor

from helpers.models.encoders import Ids, Mask
from helpers.models.transformer import Logits

LENGTH = 24  # of the prompt


def prompt(vocab: int, context: int) -> Ids:
    """One row, from all over the vocabulary. It begins at the end, where added tokens are."""
    return torch.linspace(vocab - 1, 0, min(context, LENGTH)).long()[None]


def close(ours: Tensor, theirs: Tensor, rounding: float | None = None) -> bool:
    """Whether each vector is within a share of its length of the other. NaN is close to nothing."""
    rounding = rounding or (1e-3 if ours.element_size() >= 4 else 0.1)
    ours, theirs = ours.float().cpu(), theirs.float().cpu()
    return bool(((ours - theirs).norm(dim=-1) <= rounding * theirs.norm(dim=-1)).all())


@torch.no_grad()
def agrees(
    run: Callable[[Ids, Ids, Mask], Logits],
    tokens: Ids,
    expected: Logits,
    rounding: float | None = None,
) -> bool:
    """Whether `run(tokens, position_ids, readable)` gives a prompt's logits, in a padded batch.

    The second row is the first half of the prompt, after padding. So a model also fails if it
    reads padding, miscounts positions, or lets a token see those after it.
    """
    length = tokens.shape[1]
    position_ids = torch.stack([torch.arange(length), torch.arange(length) - length // 2])
    readable, position_ids = position_ids >= 0, position_ids.clamp(min=0)
    logits = run(tokens[0, position_ids], position_ids, readable)
    return close(logits.cpu()[readable], expected.cpu()[0, position_ids[readable]], rounding)
