"""Training under a curriculum: graphs grow as the model gets further, in groups of like graphs."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from random import Random
from typing import ClassVar

import numpy as np

from helpers.inputs.recipes import model_config, with_settings
from helpers.inputs.settings import Settings
from helpers.models.encoders import Encoder
from helpers.speed.packing import Line, stack
from helpers.storage.checkpoints import Info
from helpers.studies.depth import curriculum
from helpers.studies.depth.curriculum import Reach
from helpers.studies.depth.queries import hard_forks
from helpers.tasks.catalogue import Task
from helpers.tasks.families import FAMILIES
from helpers.tasks.problems import Problem
from helpers.tasks.sampling import sample
from helpers.training import monitor
from helpers.training.batches import QUERY, GraphRecipe, Mix, pick
from helpers.training.learner import Learner
from helpers.training.presets import ORIGINAL, SMOKE, Schedule
from helpers.training.recipe import Entry, Stage
from helpers.training.rows import Packed

SCHEDULES: dict[str, Schedule] = {
    "smoke": SMOKE,
    "quick": ([(700, 4, 0.8), (100, 4, 0.6)], 0.125),
    "full": ([(700, 4, 0.8), (5000, 8, 0.6)], 0.6),
    "original": ORIGINAL,
}
MIX = Mix(
    families={"two arms": 0.4, "stars": 0.1, "scc": 0.25, "dag": 0.15, "deep": 0.05, "twin": 0.05},
    orders={"shuffled": 0.6, "backward": 0.14, "forward": 0.14, "by source": 0.12},
    queries=hard_forks,
    plain_weight=0.15,
)
GROUP_TOKENS = 640
# Files of format version 1 lack these. A test holds them to the values that they had then.
LATER_STORED = ("first_reach", "group_tokens", "round_to", "room_per_edge", "even_rows")


@dataclass(frozen=True)
class FinalStage:
    """What one of a run's last stages does differently. In each, the rate falls to zero again."""

    shares: dict[str, float] = field(default_factory=dict)  # these replace those of the mix


def full_size(schedule: Schedule, layers: int, nodes: int) -> tuple[Stage, ...]:
    return tuple(Stage(n, tuple(range(layers)), nodes, *rest) for n, *rest in schedule[0])  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class CurriculumRecipe(GraphRecipe):
    first_reach: dict[str, int]  # where the graphs begin, if they `grow`
    final_stages: tuple[FinalStage, ...] = ()
    group_tokens: int
    round_to: int = 16  # of a group's length: in bf16, each new shape costs a compilation
    room_per_edge: int = 2  # for queries, in the paper's tokens
    even_rows: bool = False  # longer rows lose their easiest queries, so that little is padding

    MOST_WATCHED: ClassVar[int] = 32
    WATCHED: ClassVar[tuple[str, ...]] = ("dag", "scc")
    LOG_EVERY: ClassVar[dict[int, int]] = {700: 25, 2000: 50, 10**9: 250}

    @property
    def has_one_shape(self) -> bool:
        return False

    # The schedule.

    @property
    def _final_bounds(self) -> list[int]:
        """The step at which each final stage begins, and the run's end."""
        bounds = [*accumulate((stage.steps for stage in self.stages), initial=0)]
        return bounds[-len(self.final_stages) - 1 :]

    @property
    def main_steps(self) -> int:
        return self._final_bounds[0]

    def final_at(self, step: int) -> int:
        """Which final stage a step is in, counted from 1; or 0."""
        return bisect(self._final_bounds[:-1], step)

    def cooled(self, step: int) -> float:
        if final := self.final_at(step):
            begins, ends = self._final_bounds[final - 1 : final + 1]
            return (ends - step) / (ends - begins)
        return (self.main_steps - step) / (self.cooldown * self.main_steps) if self.cooldown else 1

    def reach(self, log: Sequence[Entry]) -> Reach:
        longest = curriculum.longest(self.config.nodes, self.config.edges)
        first = {
            n: min(k, longest[n]) if self.grow else longest[n] for n, k in self.first_reach.items()
        }
        return first | (log[-1].get("reach", {}) if log else {})

    # The batches.

    def batches(self, learner: Learner, first: int, log: list[Entry]) -> Iterator[list[Packed]]:
        return (self.batch(learner.encoder, n, self.reach(log)) for n in range(first, self.steps))

    def batch(self, encoder: Encoder, step: int, reach: Reach | None = None) -> list[Packed]:
        rng, reach = Random(f"train {self.seed} {step}"), reach or self.reach([])
        return [self.group(rng, encoder, step, reach, name) for name in self.kinds(rng, step)]

    def shares(self, step: int) -> dict[str, float]:
        final, families = self.final_at(step), self.mix.families
        is_mixed = len(families) > 1  # a family that a user chose stays alone
        return families | self.final_stages[final - 1].shares if final and is_mixed else families

    def kinds(self, rng: Random, step: int) -> list[str]:
        """Of graph. Evenly spaced draws give each nearly its share, which steadies the loss."""
        shares, groups = self.shares(step), self.stage(step).batch
        ends = np.cumsum(list(shares.values())) / sum(shares.values())
        chosen = np.searchsorted(ends[:-1], (np.arange(groups) + rng.random()) / groups)
        return [list(shares)[index] for index in chosen]

    def group(self, rng: Random, encoder: Encoder, step: int, reach: Reach, name: str) -> Packed:
        return self.stacked(encoder, self.lines(rng, encoder, step, reach, name))

    def worded(self, rng: Random, encoder: Encoder) -> Encoder:
        """The encoder of one group."""
        return encoder

    def lines(
        self, rng: Random, encoder: Encoder, step: int, reach: Reach, name: str
    ) -> list[Line]:
        """A few graphs of one kind and size."""
        size = self.config.nodes, self.config.edges
        draw = self.own_draw or curriculum.LESSONS[name](rng, reach, *size)
        encoder, lines = self.worded(rng, encoder), list[Line]()
        for _ in range(1024):
            order = pick(rng, self.mix.orders)
            if shape := self.listed(rng, draw(rng), order, step):
                room = 3 * QUERY + self.room_per_edge * len(shape[0])
                lines.append(self.line(rng, encoder, shape, room))
                length = max(line.length for line in lines)
                if len(lines) >= min(32, self.group_tokens // self.rounded(length)):
                    break
        return lines

    def rounded(self, length: int) -> int:
        return length + -length % self.round_to

    def stacked(self, encoder: Encoder, lines: list[Line]) -> Packed:
        """With no more padding than they need."""
        length = even_length(lines) if self.even_rows else max(line.length for line in lines)
        skip = min(len(line.edge_list) for line in lines)
        return stack(encoder, lines, skip - skip % self.round_to, self.rounded(length))

    # The measurements, which decide when the graphs grow.

    def readable(self, problems: list[Problem]) -> list[Problem]:
        """Held-out problems, in labels that the model reads."""
        return problems

    def watched(self, stage: Stage, n: int) -> dict[str, list[Problem]]:
        if self.mix.own_family:
            return {name: self.readable(some) for name, some in super().watched(stage, n).items()}
        found = {}
        for name in self.WATCHED:
            size = curriculum.watched_size(name, stage.nodes, self.stage_edges(stage))
            found[name] = self.readable(
                monitor.held_out(FAMILIES[name], n, *size, self.config.nodes)
            )
        return found

    def measure(self, learner: Learner, stage: Stage, log: list[Entry]) -> Entry:
        entry = super().measure(learner, stage, log)
        return entry | self.examine(learner, self.reach(log), entry)

    def examine(self, learner: Learner, reach: Reach, entry: Entry) -> Entry:
        """Score the first step at each reach, and lengthen those that pass by about an eighth."""
        n, nodes, exams, promoted = 2 * entry["n"], self.config.nodes, {}, {}
        longest = curriculum.longest(nodes, self.config.edges)
        for name, length in reach.items():
            draw = curriculum.two_arms(length)
            problems = sample(draw, n, seed=monitor.SEED, nodes=nodes, labels=nodes)
            lines = monitor.as_lines(learner, self.readable(problems), whole=False)
            groups = monitor.as_groups(learner, lines)
            right = sum(monitor.score(learner, groups)[1])
            exams[name] = [length, right, n]
            gain = 1 + length // 8 if right >= curriculum.PASS_MARK * n else 0
            promoted[name] = min(length + gain, longest[name])
        return {"exams": exams, "reach": promoted}

    def upgraded(self, stored: Info) -> Info:
        if "final_stages" not in stored:  # only their number was written down
            own, count = self.stored(), stored.pop("review", 0)
            stored |= {name: own[name] for name in LATER_STORED}
            stored["final_stages"] = (
                own["final_stages"] if count == len(self.final_stages) else count
            )
        return super().upgraded(stored)


def even_length(lines: list[Line]) -> int:
    """Longer rows then lose their easiest queries, so that little is padding."""
    needed = max(Line(edge_list, queries[:1]).length for edge_list, queries in lines)
    return max(needed, sum(line.length for line in lines) // len(lines))


def ordinary_recipe(
    task: Task, preset: str, settings: Settings, begun: Info | None
) -> CurriculumRecipe:
    """For an ordinary transformer on graphs of several kinds."""
    config = model_config(task, settings, begun, width=192)
    # One family alone would never pass the exams on arms.
    usually_grows = preset != "original" and settings.family is None
    recipe = CurriculumRecipe(
        config=config,
        preset=preset,
        stages=full_size(SCHEDULES[preset], config.layers, config.nodes),
        cooldown=SCHEDULES[preset][1],
        learning_rate=5e-3,
        warmup=50,
        weight_decay=0.02,
        mix=MIX,
        grow=usually_grows if settings.grow is None else settings.grow,
        first_reach={"arms": 3},
        group_tokens=GROUP_TOKENS,
    )
    return with_settings(recipe, settings, task.families)
