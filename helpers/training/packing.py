"""Rows of tokens to train on: each is one edge list, and then many queries on it.

A query sees the edges and itself only, and its position ids restart, so its logits are exactly
those of the query run alone.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers.models.batches import Ids
from helpers.models.encoders import Encoder
from helpers.models.transformer import Visible
from helpers.tasks.problems import Node
from helpers.tasks.queries import Query

PADDING, EDGES = -1, 0  # segments; queries count from 1
SlotLogits = Float[Tensor, "row slot vocab"]


class Written(NamedTuple):
    """A query and its answer. Each of the last tokens has a target: what may follow it."""

    tokens: list[int]
    targets: list[tuple[list[int], float]]  # the right next tokens, and the weight that they share


class Line(NamedTuple):
    """What one row holds."""

    edge_list: list[int]
    queries: list[Written]

    @property
    def length(self) -> int:
        return len(self.edge_list) + sum(len(query.tokens) for query in self.queries)


class Packed(NamedTuple):
    """Rows that are run together. A row has a slot for each token that it is to predict."""

    tokens: Ids
    position_ids: Ids
    segments: Ids
    columns: Int[Tensor, "row slot"]  # where each is predicted
    answers: Int[Tensor, "row slot tie"]  # several steps may be equally right
    weights: Float[Tensor, "row slot tie"]  # 0 where there is nothing to predict
    skip: int  # no query begins before this column
    queries: int

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self[:-2]

    def to(self, device: torch.device) -> "Packed":
        return self._make([*(t.to(device) for t in self.tensors), self.skip, self.queries])

    def visible(self) -> Visible:
        """A token sees the earlier tokens of the edge list, and of its own query."""
        query, key = self.segments[:, None, :, None], self.segments[:, None, None, :]
        return ((key == EDGES) | (key == query)).tril()

    def loss(self, logits: SlotLogits) -> Float[Tensor, ""]:
        """Next-token cross-entropy, summed with the weights. It is the only loss."""
        return -(logits.float().log_softmax(-1).gather(-1, self.answers) * self.weights).sum()


# An encoder is too slow to ask afresh for each of a step's thousands of targets.
_query = lru_cache(2**13)(lambda encoder, start, goal: encoder.query_tokens(start, goal))
_step = lru_cache(2**13)(lambda encoder, node, last: encoder.step_tokens(node, last))


def _node_alone(encoder: Encoder, node: Node) -> list[int]:
    """A step, less the punctuation that ends every step."""
    tokens, one, other = (_step(encoder, n, True) for n in (node, 0, 1))
    return tokens[:-1] if tokens[1:] and tokens[-1] == one[-1] == other[-1] else tokens


def write(
    encoder: Encoder,
    query: Query,
    children: dict[Node, list[Node]],
    plain_weight: float,
    choose: Callable[[list[Node]], Node],
) -> Written:
    """A step at a fork weighs 1, and any other token `plain_weight`. `choose` breaks ties."""
    node, answer, targets = query.start, [], []
    for left in reversed(range(query.distance[node])):
        right = [child for child in children[node] if query.distance.get(child) == left]
        weight = 1 if len(children[node]) > 1 else plain_weight
        targets.append(([_step(encoder, child, True)[0] for child in right], weight))
        node = choose(right) if len(right) > 1 and query.whole else right[0]
        step = _step(encoder, node, not left) if query.whole else _node_alone(encoder, node)
        targets += [([token], plain_weight) for token in step[1:]]
        answer += step
        if not query.whole:
            break
    else:
        targets += [([token], plain_weight) for token in encoder.ending]
        answer += encoder.ending
    return Written(_query(encoder, query.start, query.goal) + answer[:-1], targets)


def stack(
    encoder: Encoder, lines: Sequence[Line], skip: int, length: int, least: tuple[int, int] = (1, 1)
) -> Packed:
    """Rows of `length`, less any queries that do not fit, with at `least` so many slots and ties.

    An edge list shorter than `skip` is padded on the left, so that it ends there.
    """
    ids = np.zeros((3, len(lines), length), np.int64)
    ids[0], ids[2] = encoder.padding, PADDING
    found, count = [], 0
    for row, (edge_list, queries) in enumerate(lines):
        padding = max(0, skip - len(edge_list))
        tokens = [encoder.padding] * padding + edge_list
        first = encoder.query_position or len(edge_list)
        positions = [*range(first - len(tokens), first)]
        segments, slot = [PADDING] * padding + [EDGES] * len(edge_list), 0
        for segment, (own, targets) in enumerate(queries, 1):
            if len(tokens) + len(own) > length:
                continue
            tokens += own
            positions += range(first, first + len(own))
            segments += [segment] * len(own)
            for column, (right, weight) in enumerate(targets, len(tokens) - len(targets)):
                for tie, token in enumerate(right):
                    found.append((row, slot, tie, column, token, weight / len(right)))
                slot += 1
            count += 1
        ids[:, row, : len(tokens)] = tokens, positions, segments
    if ids[1].max() >= encoder.context:
        raise ValueError(
            f"A problem and its answer take {ids[1].max() + 1:,} tokens, and this model's context "
            f"holds {encoder.context:,}. Lower `nodes` or `edges`."
        )
    rows, slots, ties, *values = map(np.array, zip(*found, strict=True))
    shape = len(lines), max(least[0], slots.max() + 1), max(least[1], ties.max() + 1)
    columns = np.full(shape[:2], skip, np.int64)
    answers, weights = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
    columns[rows, slots], answers[rows, slots, ties], weights[rows, slots, ties] = values
    return Packed._make([*map(torch.from_numpy, (*ids, columns, answers, weights)), skip, count])
