"""Training batches: each row is one edge list and as many queries on it as fit.

A query sees the edges and itself only, and its position ids restart, so its logits are exactly
those of the query run alone. A batch depends on the recipe and the step, and on nothing else.
"""

from collections.abc import Iterator
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from helpers.models.batches import COMMA, Layout
from helpers.models.transformer import Ids, Visible
from helpers.tasks.families import FAMILIES, Shape, arrange, hard, relabel
from helpers.tasks.problems import Node, children_of, distances, parents_of
from helpers.training.recipes import Recipe, Stage

PADDING, EDGES = -1, 0  # segments; queries count from 1
Query = tuple[Node, Node, dict[Node, int]]  # start, goal, and distances to the goal


class Packed(NamedTuple):
    tokens: Ids
    position_ids: Ids
    segments: Ids
    targets: Float[Tensor, "batch query_pos vocab"]  # next-token probabilities, times a weight
    queries: int

    def to(self, device: torch.device) -> "Packed":
        ids = self.tokens.to(device), self.position_ids.to(device), self.segments.to(device)
        return Packed(*ids, self.targets.to(device), self.queries)

    def visible(self) -> Visible:
        query, key = self.segments[:, None, :, None], self.segments[:, None, None, :]
        return ((key == EDGES) | (key == query)).tril()


def _graph(rng: Random, recipe: Recipe, stage: Stage) -> Shape:
    nodes, edges = stage.nodes, recipe.stage_edges(stage)
    if rng.random() < recipe.small_graphs:
        nodes = min(nodes, rng.randint(2, nodes + 2))
        most = min(edges, nodes * (nodes - 1))
        edges = nodes - 1 if recipe.task == "trees" else rng.randint(nodes, most)
    (family,) = rng.choices(list(recipe.families), list(recipe.families.values()))
    (order,) = rng.choices(list(recipe.orders), list(recipe.orders.values()))
    draw = FAMILIES[family]
    if recipe.hard_graphs and stage is recipe.stages[-1] and rng.random() < recipe.hard_graphs:
        draw, order = hard, "backward"
    shape = draw(rng, nodes, edges)
    for graph, start, goal in relabel(rng, [shape], recipe.nodes, held_out=False):
        return arrange(rng, graph, order, start), start, goal
    return _graph(rng, recipe, stage)


def _queries(rng: Random, task: str, shape: Shape, children: dict[Node, list]) -> Iterator[Query]:
    """The family's own query, then others, the most instructive first."""
    edges, start, goal = shape
    parents = parents_of(edges)
    yield start, goal, distances(parents, goal)
    others = sorted((node for node in children if node != goal), key=lambda _: rng.random())
    if task == "trees":
        for node in sorted(others, key=lambda node: bool(children[node])):
            distance = distances(parents, node)
            from_root = rng.random() < (0.6 if children[node] else 0.9)
            yield start if from_root else rng.choice(list(distance)), node, distance
    else:
        # Long paths are rare and hold the errors, so the farthest pairs of several come first.
        searches = [(node, distances(parents, node)) for node in others[:10]]
        searches.sort(key=lambda search: -max(search[1].values()))
        for index, (node, distance) in enumerate(searches):
            nearest_first = list(distance)
            yield nearest_first[-1] if index < 3 else rng.choice(nearest_first), node, distance


def pack(recipe: Recipe, step: int) -> Packed:
    rng, stage = Random(f"train {recipe.seed} {step}"), recipe.stage(step)
    layout = Layout(recipe.nodes, recipe.edges)
    offset = 3 * recipe.stage_edges(stage)
    room = max(stage.nodes + 2, recipe.room * stage.nodes + 3 if recipe.packed else 0)
    rows = []
    cells: list[int] = []
    weights: list[float] = []
    vocab, queries = len(layout.vocab), 0
    for row in range(stage.batch):
        shape = _graph(rng, recipe, stage)
        children = children_of(shape[0])
        listed = layout.edge_tokens(shape[0])
        tokens = [COMMA] * (offset - len(listed)) + listed
        positions = list(range(layout.goal_position - offset, layout.goal_position))
        segments = [PADDING] * (offset - len(listed)) + [EDGES] * len(listed)
        for start, goal, distance in _queries(rng, recipe.task, shape, children):
            length = distance[start] + 3
            if len(tokens) + length > offset + room:
                continue
            path, cell = [start], (row * room + len(tokens) - offset + 2) * vocab
            for left in reversed(range(distance[start])):
                choices = children[path[-1]]
                right = [child for child in choices if distance.get(child) == left]
                weight = 1 if len(choices) > 1 else recipe.plain_weight
                for child in right:  # ties share the target
                    cells.append(cell + layout.step(child))
                    weights.append(weight / len(right))
                path.append(right[0] if len(right) == 1 else rng.choice(right))
                cell += vocab
            cells.append(cell + COMMA)
            weights.append(recipe.plain_weight)
            queries += 1
            tokens += layout.query_tokens(goal, path)
            positions += range(layout.goal_position, layout.goal_position + length)
            segments += [queries] * length
            if not recipe.packed or len(tokens) + 4 > offset + room:
                break
        spare = offset + room - len(tokens)
        rows.append(
            (tokens + [COMMA] * spare, positions + [0] * spare, segments + [PADDING] * spare)
        )
    targets = np.zeros((stage.batch, room, vocab), np.float32)
    targets.flat[cells] = weights
    ids = torch.from_numpy(np.array(rows)).transpose(0, 1).contiguous()
    return Packed(ids[0], ids[1], ids[2], torch.from_numpy(targets), queries)
