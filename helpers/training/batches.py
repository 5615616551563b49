"""The graphs and queries of each step. They depend on the recipe, the step and the reach alone."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from random import Random

import numpy as np
import torch
from torch.utils.data import DataLoader

from helpers.models.encoders import Encoder
from helpers.models.text_encoder import TextEncoder
from helpers.tasks import curriculum, prosqa
from helpers.tasks.catalogue import find_task
from helpers.tasks.curriculum import Draw, Reach
from helpers.tasks.families import FAMILIES, hard
from helpers.tasks.problems import Problem, Shape, children_of
from helpers.tasks.sampling import arrange
from helpers.training import questions
from helpers.training.packing import Line, Packed, stack, write
from helpers.training.recipes import Recipe

# Room for queries is counted in the paper's tokens, so that every format is asked the same ones.
QUERY = 3  # and 1 for each step
QUESTION_TOKENS = 400  # in a group of ProsQA's kind, which is one list at full size
ARMS = ("two arms", "stars")
# By lesson, the range of a factor on the loop's attention scores. See `Recipe.blurred`.
BLUR = dict.fromkeys(ARMS, (0.35, 0.9)) | {"large": (0.7, 1), "corridors": (0.7, 1)}
# In a review, these get the most loops, and are sharpened too.
REVIEWED = (*BLUR, "crowded", "throng")


def step_batch(
    recipe: Recipe, encoder: Encoder, step: int, reach: Reach | None = None
) -> list[Packed]:
    """The batch of one step, as groups of rows that are each run together."""
    rng = Random(f"train {recipe.seed} {step}")
    if not recipe.has_curriculum:
        return [_one_shape(rng, recipe, encoder, step)]
    reach = reach or recipe.first_reach
    names = lessons(rng, recipe, step)
    return [_lesson(rng, recipe, encoder, step, reach, name) for name in names]


def each_batch(
    recipe: Recipe, encoder: Encoder, first: int, reach: Callable[[], Reach], device: torch.device
) -> Iterator[list[Packed]]:
    """From step `first` on. A GPU outruns one core, so others draw ahead for it where they can."""
    steps = range(first, recipe.steps)
    if device.type != "cuda" or recipe.has_curriculum or recipe.own_family:
        return (step_batch(recipe, encoder, step, reach()) for step in steps)
    loader: DataLoader[int] = DataLoader(
        steps,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=partial(step_batch, recipe, encoder),
        num_workers=torch.get_num_threads(),
    )
    return iter(loader)


def _pick(rng: Random, shares: dict[str, float]) -> str:
    return rng.choices(list(shares), list(shares.values()))[0]


def _line(rng: Random, recipe: Recipe, encoder: Encoder, shape: Shape, room: int) -> Line:
    """A graph, and as many of its queries as there is room for."""
    line, children = Line(encoder.list_tokens(shape[0]), []), children_of(shape[0])
    for query in recipe.defaults.queries(rng, shape):
        size = QUERY + query.distance[query.start] * query.whole
        if size > room:
            continue
        line.queries.append(write(encoder, query, children, recipe.plain_weight, rng.choice))
        room -= size
        if not recipe.packed or room < QUERY + query.whole:
            break
    return line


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


def _graph(rng: Random, recipe: Recipe, step: int, draw: Draw, order: str) -> Shape | None:
    """With labels that are not held out, if it has any, and its edges in order."""
    for edges, start, goal in recipe.labelled(rng, draw(rng), step):
        return arrange(rng, edges, order, start), start, goal
    return None


# Stages: the graphs grow on a fixed schedule.


def _stage_graph(rng: Random, recipe: Recipe, step: int) -> Shape:
    stage = recipe.stage(step)
    nodes, edges = stage.nodes, recipe.stage_edges(stage)
    if rng.random() < recipe.small_graphs:
        edge_range = FAMILIES[find_task(recipe.task).main_family].edge_range
        nodes = min(nodes, rng.randint(2, nodes + 2))
        fewest, most = edge_range(nodes)
        varies = len(set(edge_range(recipe.nodes))) > 1
        edges = rng.randint(fewest, min(edges, most)) if varies else fewest
    family, order = _pick(rng, recipe.families), _pick(rng, recipe.orders)
    draw: Draw = partial(_own, recipe)
    if not recipe.own_family:
        draw = partial(FAMILIES[family].draw, nodes=nodes, edges=edges)
    if recipe.hard_graphs and stage is recipe.stages[-1] and rng.random() < recipe.hard_graphs:
        draw, order = partial(hard, nodes=nodes, edges=edges), "backward"
    return _graph(rng, recipe, step, draw, order) or _stage_graph(rng, recipe, step)


def _one_shape(rng: Random, recipe: Recipe, encoder: Encoder, step: int) -> Packed:
    """A stage's batches all have one shape, which a compiler or a GPU can rely on."""
    stage = recipe.stage(step)
    room = QUERY + (recipe.room * stage.nodes if recipe.packed else stage.nodes - 1)
    lines = [
        _line(rng, recipe, encoder, _stage_graph(rng, recipe, step), room)
        for _ in range(stage.batch)
    ]
    bare_query = len(encoder.query_tokens(0, 1)) + len(encoder.ending) - 1
    tokens = max(math.ceil(room * bare_query / QUERY), room * len(encoder.step_tokens(0)))
    skip = len(encoder.list_tokens([(0, 1)] * recipe.stage_edges(stage)))
    return stack(encoder, lines, skip, skip + tokens, one_shape=stage.nodes)


# A curriculum: the graphs grow as the model gets further.


def lessons(rng: Random, recipe: Recipe, step: int) -> list[str]:
    """Evenly spaced draws give each lesson nearly its share of a step, which steadies the loss."""
    shares, groups = recipe.families, recipe.stage(step).batch
    if shares == recipe.defaults.families:
        shares = shares | recipe.changes(step).shares
    joined = recipe.joined(step)
    shares = {n: share * (1 if n in ARMS else joined) for n, share in shares.items()}
    shares = {n: share for n, share in shares.items() if share} or recipe.families
    ends = np.cumsum(list(shares.values())) / sum(shares.values())
    chosen = np.searchsorted(ends[:-1], (np.arange(groups) + rng.random()) / groups)
    return [list(shares)[index] for index in chosen]


def _loops(rng: Random, recipe: Recipe, step: int, name: str, farthest: int) -> int:
    """On arms, often barely enough for doubling, so that slower searches fail. Else, spares."""
    doubling, joined = farthest.bit_length(), recipe.joined(step)
    if name in ARMS and rng.random() >= joined / 2:
        # The other lessons wear the doubling down, so the arms get stricter as those join.
        return max(1, doubling + rng.randint(-1, 2 - round(2 * joined)))
    return recipe.most_loops(step) if rng.random() < 0.2 else doubling + rng.randint(2, 6)


def _lesson(
    rng: Random, recipe: Recipe, encoder: Encoder, step: int, reach: Reach, name: str
) -> Packed:
    """A few graphs of one kind and size, with no more padding than they need."""
    defaults = recipe.defaults
    if name in ("prosqa", "twins", "short questions"):
        return _questions(rng, recipe, encoder, step, name)
    draw: Draw = partial(_own, recipe)
    if not recipe.own_family:
        draw = curriculum.LESSONS[name](rng, reach, recipe.nodes, recipe.edges)
    encoder, multiple = recipe.worded(rng, encoder), 1 if recipe.looped else defaults.round_to
    lines: list[Line] = []
    for _ in range(1024):
        if shape := _graph(rng, recipe, step, draw, _pick(rng, recipe.orders)):
            room = 3 * QUERY + defaults.room_per_edge * len(shape[0])
            lines.append(_line(rng, recipe, encoder, shape, room))
            length = max(line.length for line in lines)
            if len(lines) >= min(32, defaults.group_tokens // (length + -length % multiple)):
                break
    if defaults.even_rows:
        length = _even_length(lines)
    skip = min(len(line.edge_list) for line in lines)
    group = stack(encoder, lines, skip - skip % multiple, length + -length % multiple)
    if not recipe.looped:
        return group
    farthest = max(query.distance for line in lines for query in line.queries)
    most = recipe.most_loops(step)
    loops, sharpness = min(most, _loops(rng, recipe, step, name, farthest)), 1.0
    if recipe.review_at(step) and name in REVIEWED:
        sharpness = 2 ** rng.uniform(-1.2, 0.8)
        loops = loops if name in ARMS and rng.random() < 0.5 else most
    elif name in recipe.changes(step).all_loops:
        loops = most
    elif name in BLUR and (blurred := recipe.blurred(step)):
        sharpness -= blurred * (1 - rng.uniform(*BLUR[name]))
    return group._replace(loops=loops, sharpness=sharpness)


def _questions(rng: Random, recipe: Recipe, encoder: Encoder, step: int, name: str) -> Packed:
    """Lists that grow to ProsQA's size; or short ones, often in everyday nouns, as people type."""
    assert isinstance(encoder, TextEncoder)
    nodes, kinds = recipe.question_nodes(rng, step), "prosqa"
    if name == "short questions":
        nodes, kinds = rng.randint(4, 12), rng.choice(["prosqa", "trained", "trained"])
    lines, review = list[Line](), recipe.changes(step)
    while not lines or sum(line.length for line in lines) + lines[-1].length / 2 < QUESTION_TOKENS:
        if name == "twins":
            question = prosqa.draw(rng, True, questions.TWIN_STEPS)
        else:
            drawn = (questions.draw(rng, nodes, kinds) for _ in range(review.draws))
            question = min(drawn, key=questions.lucky_start)
        lines.append(questions.line(rng, encoder, question, recipe.plain_weight, review.near_forks))
    length, skip = _even_length(lines), min(len(line.edge_list) for line in lines)
    group = stack(encoder, lines, skip, length + -length % recipe.defaults.round_to)
    return group._replace(any_tie=True)


def _even_length(lines: list[Line]) -> int:
    """Longer rows then lose their easiest queries, so that little is padding."""
    needed = max(Line(edge_list, queries[:1]).length for edge_list, queries in lines)
    return max(needed, sum(line.length for line in lines) // len(lines))
