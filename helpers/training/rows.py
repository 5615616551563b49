"""Rows of tokens to train on, and the loss."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers.models.encoders import Ids
from helpers.models.transformer import Visible

PADDING, EDGES = -1, 0  # segments; queries count from 1
SlotLogits = Float[Tensor, "row slot vocab"]


@dataclass(frozen=True)
class Packed:
    """Rows that are run together. A row has a slot for each token that it is to predict.

    A row may hold many queries on one edge list, as `speed.packing` writes them. A plain row is
    all one segment.
    """

    tokens: Ids
    position_ids: Ids
    segments: Ids
    columns: Int[Tensor, "row slot"]  # where each is predicted
    answers: Int[Tensor, "row slot tie"]  # several steps may be equally right
    weights: Float[Tensor, "row slot tie"]  # 0 where there is nothing to predict
    openings: Ids  # the segment that holds the opening of each token's query, or else EDGES
    skip: int  # no query begins before this column
    queries: int

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: x.to(device) for name, x in self.tensors.items()})  # type: ignore[arg-type]

    def visible(self) -> Visible:
        """A token sees the earlier tokens of the edge list, of its own query and of its opening."""
        query, key = self.segments[:, None, :, None], self.segments[:, None, None, :]
        return ((key == EDGES) | (key == query) | (key == self.openings[:, None, :, None])).tril()

    def loss(self, logits: SlotLogits) -> Float[Tensor, ""]:
        """Next-token cross-entropy, summed with the weights. It is the only loss."""
        log_probs = logits.float().log_softmax(-1).gather(-1, self.answers)
        return -(log_probs * self.weights).sum()
