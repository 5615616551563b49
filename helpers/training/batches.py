"""Training on graphs: which graphs a step draws, and what is asked about each."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import ClassVar

from helpers.inputs.own_graphs import draw_checked
from helpers.models.encoders import Encoder
from helpers.speed.acceleration import drawn_ahead
from helpers.speed.packing import Line, stack, write
from helpers.storage.checkpoints import Info
from helpers.tasks.catalogue import Task, find_task
from helpers.tasks.families import FAMILIES, Family, hard
from helpers.tasks.problems import Problem, Shape, children_of
from helpers.tasks.queries import Query
from helpers.tasks.sampling import arrange, relabel
from helpers.training import monitor
from helpers.training.learner import Learner
from helpers.training.recipe import Entry, Recipe, Stage
from helpers.training.rows import Packed

# Room for queries is counted in the paper's tokens, so that every format is asked the same ones.
QUERY = 3  # and 1 for each step
Draw = Callable[[Random], Shape]


@dataclass(frozen=True)
class Mix:
    """What is trained on."""

    families: dict[str, float]
    orders: dict[str, float]
    queries: Callable[[Random, Shape], Iterator[Query]]  # about one graph, the best first
    packed: bool = True  # many queries share an edge list
    room: int = 3  # for queries, in tokens a node
    small_graphs: float = 0.1  # the share of graphs drawn at a smaller size
    hard_graphs: float = 0  # the share of the last stage given to where the last errors are
    plain_weight: float = 0.3  # of a step that offers no choice, against 1 for a fork
    own_family: Family | None = None  # a user's; `families` has its checksum


def pick(rng: Random, shares: dict[str, float]) -> str:
    return rng.choices(list(shares), list(shares.values()))[0]


@dataclass(frozen=True, kw_only=True)
class GraphRecipe(Recipe):
    mix: Mix
    grow: bool

    MOST_WATCHED: ClassVar[int] = 1024

    @property
    def task(self) -> Task:
        return find_task(self.config.task)

    @property
    def has_one_shape(self) -> bool:
        return self.preset != "original"  # which is to run as the authors' did

    def batches(self, learner: Learner, first: int, log: list[Entry]) -> Iterator[list[Packed]]:
        batch = partial(self.batch, learner.encoder)
        return drawn_ahead(batch, range(first, self.steps), learner.device)

    def batch(self, encoder: Encoder, step: int) -> list[Packed]:
        """One group, of the same shape all through a stage."""
        rng, stage = Random(f"train {self.seed} {step}"), self.stage(step)
        room = QUERY + (self.mix.room * stage.nodes if self.mix.packed else stage.nodes - 1)
        lines = [self.line(rng, encoder, self.graph(rng, step), room) for _ in range(stage.batch)]
        bare_query = len(encoder.query_tokens(0, 1)) + len(encoder.ending) - 1
        tokens = max(math.ceil(room * bare_query / QUERY), room * len(encoder.step_tokens(0)))
        skip = len(encoder.list_tokens([(0, 1)] * self.stage_edges(stage)))
        return [stack(encoder, lines, skip, skip + tokens, one_shape=stage.nodes)]

    def graph(self, rng: Random, step: int) -> Shape:
        mix, stage = self.mix, self.stage(step)
        nodes, edges = stage.nodes, self.stage_edges(stage)
        if rng.random() < mix.small_graphs:
            edge_range = FAMILIES[self.task.main_family].edge_range
            nodes = min(nodes, rng.randint(2, nodes + 2))
            fewest, most = edge_range(nodes)
            varies = len(set(edge_range(self.config.nodes))) > 1
            edges = rng.randint(fewest, min(edges, most)) if varies else fewest
        family, order = pick(rng, mix.families), pick(rng, mix.orders)
        draw = self.own_draw or partial(FAMILIES[family].draw, nodes=nodes, edges=edges)
        if mix.hard_graphs and stage is self.stages[-1] and rng.random() < mix.hard_graphs:
            draw, order = partial(hard, nodes=nodes, edges=edges), "backward"
        return self.listed(rng, draw(rng), order, step) or self.graph(rng, step)

    @property
    def own_draw(self) -> Draw | None:
        own = self.mix.own_family
        return partial(draw_checked, own, self.config) if own else None

    def listed(self, rng: Random, shape: Shape, order: str, step: int) -> Shape | None:
        """Under labels that are not held out, which a tiny graph may not have, and in order."""
        for edges, start, goal in relabel(rng, [shape], self.config.nodes, held_out=False):
            return arrange(rng, edges, order, start), start, goal
        return None

    def line(self, rng: Random, encoder: Encoder, shape: Shape, room: int) -> Line:
        """A graph, and as many of its queries as there is room for."""
        line, children = Line(encoder.list_tokens(shape[0]), []), children_of(shape[0])
        for query in self.mix.queries(rng, shape):
            size = QUERY + query.distance[query.start] * query.whole
            if size > room:
                continue
            line.queries.append(write(encoder, query, children, self.mix.plain_weight, rng.choice))
            room -= size
            if not self.mix.packed or room < QUERY + query.whole:
                break
        return line

    def stage_edges(self, stage: Stage) -> int:
        """As dense as the full-size graphs."""
        fewest, most = FAMILIES[self.task.main_family].edge_range(stage.nodes)
        return max(fewest, min(most, self.config.edges * stage.nodes // self.config.nodes))

    def measure(self, learner: Learner, stage: Stage, log: list[Entry]) -> Entry:
        n = min({"smoke": 16, "full": 1024}.get(self.preset, 256), self.MOST_WATCHED)
        main = self.mix.own_family.name if self.mix.own_family else self.task.main_family
        return {"n": n} | monitor.measure(learner, self.watched(stage, n), main)

    def watched(self, stage: Stage, n: int) -> dict[str, list[Problem]]:
        """Held-out problems of the stage's size, by family."""
        own, size = self.mix.own_family, (stage.nodes, self.stage_edges(stage), self.config.nodes)
        families = [own] if own else [FAMILIES[name] for name in self.task.families]
        return {family.name: monitor.held_out(family, n, *size) for family in families}

    def stored(self) -> Info:
        mix = {k: v for k, v in vars(self.mix).items() if k not in ("queries", "own_family")}
        plain = Recipe.stored(replace(self, mix=mix))  # type: ignore[arg-type]
        return plain.pop("mix") | plain

    def upgraded(self, stored: Info) -> Info:
        return {"hard_graphs": 0} | stored
