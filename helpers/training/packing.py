"""Training batches: each row is one edge list and as many queries on it as fit.

A query sees the edges and itself only, and its position ids restart, so its logits are exactly
those of the query run alone. A batch depends on the recipe, the step and the reach, and on nothing
else.
"""

from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from helpers.models.batches import Ids
from helpers.models.encoders import Layout
from helpers.models.transformer import Logits, Visible
from helpers.tasks import curriculum
from helpers.tasks.catalogue import find_task
from helpers.tasks.curriculum import Draw, Reach
from helpers.tasks.families import FAMILIES, hard
from helpers.tasks.problems import Node, Problem, Shape, children_of
from helpers.tasks.queries import Query
from helpers.tasks.sampling import arrange, relabel
from helpers.training.recipes import Recipe, Stage

PADDING, EDGES = -1, 0  # segments; queries count from 1
GROUP = 1024  # under a curriculum, about so many tokens of like graphs are run together
ROUND = 16  # and their length is a multiple of this: in bf16, a new shape costs a compilation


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
        return visible(self.segments)


def visible(segments: Ids) -> Visible:
    """A token sees the earlier tokens of the edge list, and of its own query."""
    query, key = segments[:, None, :, None], segments[:, None, None, :]
    return ((key == EDGES) | (key == query)).tril()


def next_token_loss(logits: Logits, targets: Logits) -> Float[Tensor, ""]:
    """Cross-entropy, summed with the targets' weights. It is the only loss."""
    return -(logits.float().log_softmax(-1) * targets).sum()


@dataclass
class _Row:
    """One graph, and the queries added to it so far."""

    layout: Layout
    listed: list[int]  # the edge list's tokens
    tokens: list[int] = field(default_factory=list)  # those of the queries
    positions: list[int] = field(default_factory=list)
    segments: list[int] = field(default_factory=list)
    targets: list[tuple[int, int, float]] = field(default_factory=list)  # column, token, weight
    queries: int = 0

    def add(
        self, rng: Random, query: Query, children: dict[Node, list], plain_weight: float
    ) -> None:
        path = [query.start]
        column = len(self.tokens) + len(self.layout.query_tokens(query.goal, path)) - 1
        for left in reversed(range(query.distance[query.start])):
            choices = children[path[-1]]
            right = [child for child in choices if query.distance.get(child) == left]
            weight = (1 if len(choices) > 1 else plain_weight) / len(right)  # ties share it
            self.targets += [(column, self.layout.step(child), weight) for child in right]
            if not query.whole:
                break
            path.append(right[0] if len(right) == 1 else rng.choice(right))
            column += 1
        if query.whole:
            self.targets.append((column, self.layout.comma, plain_weight))
        tokens = self.layout.query_tokens(query.goal, path)
        self.queries += 1
        self.tokens += tokens
        self.positions += range(self.layout.goal_position, self.layout.goal_position + len(tokens))
        self.segments += [self.queries] * len(tokens)


def _fill(rng: Random, recipe: Recipe, layout: Layout, shape: Shape, room: int) -> _Row:
    row, children = _Row(layout, layout.edge_tokens(shape[0])), children_of(shape[0])
    for query in find_task(recipe.task).queries(rng, shape):
        length = 3 + query.distance[query.start] * query.whole
        if len(row.tokens) + length > room:
            continue
        row.add(rng, query, children, recipe.plain_weight)
        if not recipe.packed or len(row.tokens) + 3 + query.whole > room:
            break
    return row


def _stack(rows: list[_Row], offset: int, room: int) -> Packed:
    """Edge lists end at column `offset`, and the queries have `room` columns after it."""
    layout = rows[0].layout
    ids = np.zeros((3, len(rows), offset + room), np.int64)
    tokens, positions, segments = ids
    tokens[:], segments[:] = layout.comma, PADDING
    positions[:, :offset] = range(layout.goal_position - offset, layout.goal_position)
    targets = np.zeros((len(rows), room, len(layout.vocab)), np.float32)
    for index, row in enumerate(rows):
        listed = slice(offset - len(row.listed), offset)
        tokens[index, listed], segments[index, listed] = row.listed, EDGES
        ids[:, index, offset : offset + len(row.tokens)] = row.tokens, row.positions, row.segments
        columns, answers, weights = zip(*row.targets, strict=True)
        targets[index, columns, answers] = weights
    grid, queries = torch.from_numpy(ids), sum(row.queries for row in rows)
    return Packed(grid[0], grid[1], grid[2], torch.from_numpy(targets), queries)


def pick(rng: Random, shares: dict[str, float]) -> str:
    return rng.choices(list(shares), list(shares.values()))[0]


def _own(recipe: Recipe, rng: Random) -> Shape:
    """A graph from the user's generator, which must be one that the model can take."""
    assert recipe.own_family
    shape = recipe.own_family.draw(rng, recipe.nodes, recipe.edges)
    problem = Problem(*shape)
    fault = find_task(recipe.task).fault(problem)
    if len(problem.children) > recipe.nodes or len(problem.edges) > recipe.edges:
        fault = (
            f"It has {len(problem.children)} nodes and {len(problem.edges)} edges, and the limits "
            f"are {recipe.nodes} and {recipe.edges}. Raise `nodes` or `edges`."
        )
    if fault:
        raise ValueError(f"family {recipe.own_family.name} gave {problem}. {fault}")
    return shape


def _named(rng: Random, recipe: Recipe, draw: Draw, order: str) -> Shape | None:
    """A graph with labels that are not held out, if it has any, and its edges in order."""
    for edges, start, goal in relabel(rng, [draw(rng)], recipe.nodes, held_out=False):
        return arrange(rng, edges, order, start), start, goal
    return None


def _stage_graph(rng: Random, recipe: Recipe, stage: Stage) -> Shape:
    nodes, edges = stage.nodes, recipe.stage_edges(stage)
    if rng.random() < recipe.small_graphs:
        edge_range = FAMILIES[find_task(recipe.task).main_family].edge_range
        nodes = min(nodes, rng.randint(2, nodes + 2))
        fewest, most = edge_range(nodes)
        varies = len(set(edge_range(recipe.nodes))) > 1
        edges = rng.randint(fewest, min(edges, most)) if varies else fewest
    family, order = pick(rng, recipe.families), pick(rng, recipe.orders)
    draw: Draw = partial(_own, recipe)
    if not recipe.own_family:
        draw = partial(FAMILIES[family].draw, nodes=nodes, edges=edges)
    if recipe.hard_graphs and stage is recipe.stages[-1] and rng.random() < recipe.hard_graphs:
        draw, order = partial(hard, nodes=nodes, edges=edges), "backward"
    return _named(rng, recipe, draw, order) or _stage_graph(rng, recipe, stage)


def _one_size(rng: Random, recipe: Recipe, stage: Stage, layout: Layout) -> Packed:
    """A stage's batches all have one shape, which a compiler or a GPU can rely on."""
    room = max(stage.nodes + 2, recipe.room * stage.nodes + 3 if recipe.packed else 0)
    rows = [
        _fill(rng, recipe, layout, _stage_graph(rng, recipe, stage), room)
        for _ in range(stage.batch)
    ]
    return _stack(rows, layout.list_length(recipe.stage_edges(stage)), room)


def lessons(rng: Random, recipe: Recipe, groups: int, review: int = 0) -> list[str]:
    """Evenly spaced draws give each lesson nearly its share of a step, which steadies the loss."""
    weights = curriculum.REVIEW_WEIGHTS.get(review, {})
    shares = [share * weights.get(name, 1) for name, share in recipe.families.items()]
    ends = np.cumsum(shares) / sum(shares)
    chosen = np.searchsorted(ends[:-1], (np.arange(groups) + rng.random()) / groups)
    return [list(recipe.families)[index] for index in chosen]


def lesson_graphs(rng: Random, recipe: Recipe, reach: Reach, name: str, review: int = 0) -> Draw:
    if recipe.own_family:
        return partial(_own, recipe)
    if review:
        return curriculum.reviewed(review, name, rng, reach, recipe.nodes, recipe.edges)
    return curriculum.LESSONS[name](rng, reach, recipe.nodes, recipe.edges)


def _lesson(
    rng: Random, recipe: Recipe, layout: Layout, reach: Reach, name: str, review: int
) -> Packed:
    """A few graphs of one kind and size, with no more padding than they need."""
    draw = lesson_graphs(rng, recipe, reach, name, review)
    orders = curriculum.lesson_orders(review, name, recipe.orders)
    rows: list[_Row] = []
    offset = room = 0
    multiple = 1 if recipe.tied else ROUND
    for _ in range(GROUP):
        if shape := _named(rng, recipe, draw, pick(rng, orders)):
            rows.append(_fill(rng, recipe, layout, shape, room=9 + len(shape[0])))
            offset, room = max(offset, len(rows[-1].listed)), max(room, len(rows[-1].tokens))
            if len(rows) >= min(32, GROUP // (offset + room + -(offset + room) % multiple)):
                break
    group = _stack(rows, offset, room + -(offset + room) % multiple)
    # Logits are computed for as many columns as the targets have, so that number is rounded too.
    more = -group.targets.shape[1] % multiple
    return group._replace(targets=torch.nn.functional.pad(group.targets, (0, 0, more, 0)))


def pack(recipe: Recipe, step: int, reach: Reach = curriculum.FIRST_REACH) -> list[Packed]:
    """The batch of one step, as groups of rows that are each run together."""
    rng, stage = Random(f"train {recipe.seed} {step}"), recipe.stage(step)
    layout = recipe.config.layout
    if not recipe.has_curriculum:
        return [_one_size(rng, recipe, stage, layout)]
    review = recipe.review_at(step)
    return [
        _lesson(rng, recipe, layout, reach, name, review)
        for name in lessons(rng, recipe, stage.batch, review)
    ]
