"""Rows of tokens to train on: each is one edge list, and then many queries on it.

A query sees the edges and itself only, and its position ids restart, so its logits are exactly
those of the query run alone. Queries that open with the same tokens may share those too.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from helpers.models.encoders import Encoder
from helpers.tasks.problems import Node
from helpers.tasks.queries import Query
from helpers.training.rows import EDGES, PADDING, Packed


class Written(NamedTuple):
    """A query and its answer."""

    tokens: list[int]  # all but the answer's last, from which nothing is predicted
    answer: list[int]
    weights: list[float]  # of each token of the answer
    ties: list[tuple[int, list[int]]]  # places in the answer at which several tokens are right
    distance: int  # from its start to its goal
    opening: tuple[int, ...] = ()  # before its tokens; written once for neighbours that share it


class Line(NamedTuple):
    """What one row holds."""

    edge_list: list[int]
    queries: list[Written]

    @property
    def length(self) -> int:
        openings = (opening for opening, _ in groupby(query.opening for query in self.queries))
        return sum(map(len, [self.edge_list, *openings, *(q.tokens for q in self.queries)]))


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
    start, goal, distance, whole = query
    node, answer, weights, ties = start, list[int](), list[float](), []
    for left in reversed(range(distance[start])):
        right = choices = children[node]
        if len(choices) > 1:
            right = [child for child in choices if distance.get(child) == left]
        node = right[0]
        if len(right) > 1:
            ties.append((len(answer), [_step(encoder, child, True)[0] for child in right]))
            node = choose(right) if whole else node
        answer += _step(encoder, node, not left) if whole else _node_alone(encoder, node)
        weights.append(1 if len(choices) > 1 else plain_weight)
        weights += [plain_weight] * (len(answer) - len(weights))
        if not whole:
            break
    else:
        answer += encoder.ending
        weights += [plain_weight] * len(encoder.ending)
    tokens = _query(encoder, start, goal) + answer[:-1]
    return Written(tokens, answer, weights, ties, distance[start])


def stack(
    encoder: Encoder, lines: Sequence[Line], skip: int, length: int, one_shape: int = 0
) -> Packed:
    """Rows of `length`, less any queries that do not fit.

    An edge list shorter than `skip` is padded on the left, so that it ends there. Slots and ties
    are as many as are needed; or with `one_shape`, a slot for each column and so many ties.
    """
    tied_steps = (len(right) for line in lines for q in line.queries for _, right in q.ties)
    shape = len(lines), length - skip, one_shape or max(tied_steps, default=1)
    ids, columns = np.zeros((4, len(lines), length), np.int64), np.full(shape[:2], skip, np.int64)
    answers, weights = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
    ids[0], ids[2], count = encoder.padding, PADDING, 0
    for row, (edge_list, queries) in enumerate(lines):
        padding, first = max(0, skip - len(edge_list)), encoder.query_position or len(edge_list)
        tokens = [encoder.padding] * padding + edge_list
        positions = [*range(first - len(tokens), first)]
        segments = [PADDING] * padding + [EDGES] * len(edge_list)
        openings, opening, opened = [EDGES] * len(tokens), tuple[int, ...](), EDGES
        places, answer, weight, ties = list[int](), list[int](), list[float](), []
        for segment, query in enumerate(queries, 1):
            new = query.opening if query.opening != opening else ()
            if len(tokens) + len(new) + len(query.tokens) <= length:
                count += 1
                if query.opening != opening:  # its segment is numbered after all the queries'
                    opening, opened = query.opening, len(queries) + segment
                end = first + len(opening) + len(query.tokens)
                tokens += [*new, *query.tokens]
                positions += range(end - len(new) - len(query.tokens), end)
                segments += [opened] * len(new) + [segment] * len(query.tokens)
                openings += [opened] * (len(new) + len(query.tokens))
                ties += [(len(answer) + place, right) for place, right in query.ties]
                places += range(len(tokens) - len(query.answer), len(tokens))
                answer += query.answer
                weight += query.weights
        ids[:, row, : len(tokens)] = tokens, positions, segments, openings
        used = row, slice(len(answer))
        columns[used], answers[*used, 0], weights[*used, 0] = places, answer, weight
        for slot, right in ties:
            tied = row, slot, slice(len(right))
            answers[tied], weights[tied] = right, weight[slot] / len(right)
    if ids[1].max() >= encoder.context:
        raise ValueError(
            f"A problem and its answer take {ids[1].max() + 1:,} tokens, and this model's context "
            f"holds {encoder.context:,}. Lower `nodes` or `edges`."
        )
    slots = None if one_shape else weights.any((0, 2)).sum()
    arrays = *ids[:3], columns[:, :slots], answers[:, :slots], weights[:, :slots], ids[3]
    fields: list[Any] = [*map(torch.from_numpy, arrays), skip, count]
    return Packed(*fields)
