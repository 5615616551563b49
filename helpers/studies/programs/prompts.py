"""A prompt as a program sees it: each token has a role, and may name a node."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from helpers.inputs.formats import NONE, PARTS, SLOT, Piece
from helpers.models.batches import Batch
from helpers.models.encoders import NumberEncoder
from helpers.models.planner import Planner

MARKS = {",": "comma", "|": "bar", ":": "colon", ";": "semicolon"}


class Token(NamedTuple):
    role: str
    node: str | None  # which one it names: `source`, `target`, `goal` or `node`
    form: int | None  # of the ways to write a node, such as `7` and `>7`


class Inputs(NamedTuple):
    """Prompts that end at the same position. Short ones are padded on the left."""

    roles: Int[Tensor, "prompt token"]
    real: Bool[Tensor, "prompt token"]
    nodes: Float[Tensor, "prompt token form label"]  # the first form stands for any form

    def rows(self, which: Tensor | slice) -> "Inputs":
        return Inputs(*(part[which] for part in self))


@dataclass(frozen=True)
class Layout:
    """A format's tokens: the opening, each edge, and an ending in place of the last `cut`."""

    opening: list[Token]
    edge: list[Token]
    cut: int
    ending: list[Token]
    labels: Int[Tensor, "label form"]

    @classmethod
    def of(cls, planner: Planner) -> "Layout":
        encoder = planner.encoder
        assert isinstance(encoder, NumberEncoder)
        forms = sorted((piece for piece in encoder.ids if SLOT in piece), key=len)
        pieces = encoder.format.pieces(2, 0, False, encoder.split)
        first = next(index for index, piece in enumerate(pieces) if piece.edge != NONE)
        length = sum(piece.edge == 0 for piece in pieces)
        both = zip(pieces[first : first + length], pieces[first + length :], strict=False)
        repeated = next((n for n, (a, b) in enumerate(both) if a.text != b.text), length)
        roles: list[str] = []

        def token(piece: Piece) -> Token:
            node = PARTS[piece.part].replace("start", "node") if SLOT in piece.text else None
            role = node or MARKS.get(piece.text, "mark")
            roles.append(role)
            number = roles.count(role)
            return Token(
                role + (str(number) if number > 1 else ""),
                node,
                forms.index(piece.text) if node else None,
            )

        opening, edge = [*map(token, pieces[:first])], [*map(token, pieces[first : first + length])]
        ending = [*map(token, pieces[first + length + repeated :])]
        labels = torch.tensor([encoder.ids[form] for form in forms]).T
        return cls(opening, edge, length - repeated, ending, labels)

    @property
    def tokens(self) -> list[Token]:
        """One of each role."""
        return [*self.opening, *self.edge, *self.ending]

    @property
    def roles(self) -> list[str]:
        return [token.role for token in self.tokens]

    def _in_order(self, edges: int) -> Sequence[int]:
        opening, listed = len(self.opening), len(self.opening) + len(self.edge)
        roles = [*range(opening), *[*range(opening, listed)] * edges]
        return roles[: len(roles) - self.cut] + [*range(listed, len(self.tokens))]

    def inputs(self, batch: Batch) -> Inputs:
        """Of a batch from `encode_prompts`."""
        roles = torch.zeros_like(batch.tokens)
        orders = (self._in_order(len(problem.edges)) for problem in batch.problems)
        roles[batch.real] = torch.tensor([role for order in orders for role in order])
        nodes = (batch.tokens[..., None, None] == self.labels.T) & batch.real[..., None, None]
        nodes[:, :, 0] = nodes.any(2)
        return Inputs(roles, batch.real, nodes)
