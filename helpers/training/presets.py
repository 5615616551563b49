"""The numbers behind each task's presets. docs/training.md gives the reasons."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from random import Random
from typing import NamedTuple

from helpers.tasks import queries
from helpers.tasks.problems import Shape

# The stages at full size as (steps, batch, rate), and the share of steps that cools down.
Schedule = tuple[list[tuple[int, int, float]], float]


class Stage(NamedTuple):
    steps: int
    layers: tuple[int, ...]  # those in use
    nodes: int
    batch: int  # graphs a step; under a curriculum, groups of graphs
    rate: float = 1.0  # times the recipe's learning rate

    @property
    def work(self) -> int:
        """In proportion to the time that a step takes."""
        return max(1, len(self.layers)) * self.nodes * self.batch


@dataclass(frozen=True)
class Review:
    """What one of a run's last stages does differently. With nothing given, it is like the rest."""

    shares: dict[str, float] = field(default_factory=dict)  # these replace those in `families`
    all_loops: tuple[str, ...] = ()  # lessons that always get the most loops
    near_forks: float = 0.25  # the share that is asked of the forks right beside a candidate
    draws: int = 1  # of so many questions, the one with the hardest first step is kept


@dataclass(frozen=True)
class Defaults:
    queries: Callable[[Random, Shape], Iterator[queries.Query]]
    families: dict[str, float]
    orders: tuple[float, ...]  # shuffled, backward, forward and, if there is a fourth, by source
    schedules: dict[str, Schedule]  # by preset
    pretrained: str | None = None  # the language model to tune
    width: int = 128
    seed: int = 0
    learning_rate: float = 3e-3
    warmup: int = 100
    weight_decay: float = 0.01
    plain_weight: float = 0.3
    second_layer: int | None = None  # the one that growth begins with, beside 0; None is the last
    hard_graphs: float = 0
    # What is measured along the way: how often until a step, on which families, and how many.
    log_intervals: tuple[tuple[int, int], ...] = ((3000, 100), (9000, 250), (10**9, 500))
    watched: tuple[str, ...] = ()  # by default, the task's families
    most_watched: int = 1024
    # A curriculum's graphs grow as the model gets further, and are run in groups of like graphs.
    first_reach: dict[str, int] = field(default_factory=dict)
    reviews: tuple[Review, ...] = ()  # the last stages of `full`, or of `prosqa`
    group_tokens: int = 1024
    round_to: int = 16  # of a group's length: in bf16, each new shape costs a compilation
    room_per_edge: int = 1  # for queries, counted as `Recipe.room` is
    even_rows: bool = False  # longer rows lose their easiest queries, so that little is padding


SMOKE: Schedule = [(8, 8, 1.0)], 0.5
ORIGINAL: Schedule = [(234_000, 64, 1.0)], 0
# The looped model's own sizes. Its `width` is the plain part of the stream.
LOOPED = {"layers": 18, "heads": 6, "width": 32, "nodes": 128, "edges": 256}
# `full` has room for its reviews' largest graphs, and more loops, for goals far beyond training.
FULL_LOOPED = LOOPED | {"layers": 22, "nodes": 208, "edges": 416}

DEFAULTS = {
    "trees": Defaults(
        queries=queries.leaves_first,
        families={"uniform": 0.15, "deep": 0.7, "twin": 0.15},
        orders=(0.6, 0.3, 0.1),
        schedules={
            "smoke": SMOKE,
            "quick": ([(2400, 64, 0.7)], 0.35),
            "full": ([(3000, 64, 0.7), (14900, 256, 0.7), (2100, 64, 0.7)], 0.25),
            "original": ORIGINAL,
        },
        weight_decay=0.05,
        second_layer=3,
        hard_graphs=0.25,
    ),
    "scc": Defaults(
        queries=queries.farthest_first,
        families={"scc": 1.0},
        orders=(0.8, 0.1, 0.1),
        schedules={
            "smoke": SMOKE,
            "quick": ([(2600, 64, 0.7)], 0.5),
            "full": ([(3000, 64, 1.0), (13900, 128, 0.6), (2100, 64, 0.6)], 0.4),
            "original": ORIGINAL,
        },
        seed=3,  # selected: with some seeds, layer 0 attends to the goal only weakly
    ),
    "graphs": Defaults(
        queries=queries.hard_forks,
        families={
            "two arms": 0.22,
            "stars": 0.04,
            "rivals": 0.25,
            "scc": 0.08,
            "dag": 0.03,
            "deep": 0.01,
            "twin": 0.01,
            "uniform": 0.01,
            "corridors": 0.10,
            "maze": 0.05,
            "networks": 0.03,
            "large": 0.17,
        },
        orders=(0.6, 0.14, 0.14, 0.12),
        schedules={
            "smoke": SMOKE,
            "quick": ([(700, 4, 0.8), (100, 4, 0.6)], 0.125),
            "full": (
                [(700, 4, 0.8), (5000, 8, 0.6), (700, 6, 0.3), (400, 6, 0.15), (100, 6, 0.03)],
                0.6,
            ),
            "original": ORIGINAL,
        },
        width=192,
        learning_rate=5e-3,
        warmup=50,
        weight_decay=0.02,
        plain_weight=0.15,
        log_intervals=((700, 25), (2000, 50), (10**9, 250)),
        watched=("dag", "scc"),
        most_watched=32,
        first_reach={"arms": 3, "rivals": 2, "corridors": 4},
        reviews=(
            Review({"crowded": 0.45}),
            Review({"crowded": 0.1, "throng": 0.2, "hubs": 0.12}),
            # New loops make a path stop short of its goal, most of all in a `dag`.
            Review({"throng": 0.15, "hubs": 0.08, "dag": 0.4}, all_loops=("dag",)),
        ),
        group_tokens=640,
        room_per_edge=2,
    ),
    "language": Defaults(
        queries=queries.hard_forks,
        families={"two arms": 0.7, "stars": 0.16, "uniform": 0.05, "deep": 0.05, "scc": 0.04},
        orders=(0.9, 0.05, 0.05),
        schedules={
            "smoke": ([(8, 1, 1.0)], 0.5),
            "quick": ([(393, 2, 1.0), (657, 2, 0.5)], 1 / 3),
            "full": ([(900, 2, 1.0), (1500, 2, 0.5), (600, 2, 0.25)], 1 / 3),
            "prosqa": (
                [(450, 4, 0.3), (350, 4, 0.3), (900, 4, 0.27), (1400, 4, 0.22), (400, 4, 0.1)],
                0,
            ),
        },
        pretrained="openai-community/gpt2",
        learning_rate=8e-4,
        warmup=20,
        log_intervals=((1000, 50), (10**9, 100)),
        watched=("chains",),
        most_watched=32,
        first_reach={"arms": 2},  # before tuning it follows one rule, and no more
        reviews=(Review({"two arms": 0.35, "stars": 0.096, "deep": 0.115, "scc": 0.06}),),
        group_tokens=480,
        round_to=4,
        room_per_edge=2,
        even_rows=True,
    ),
}
# The preset `prosqa` goes on from `full`'s adapter, and keeps chains in the mix.
PROSQA = replace(
    DEFAULTS["language"],
    families={
        "prosqa": 0.82,
        "short questions": 0.03,
        "two arms": 0.11,
        "stars": 0.01,
        "deep": 0.02,
        "scc": 0.01,
    },
    reviews=(
        Review({"prosqa": 0.54, "twins": 0.26, "two arms": 0.13}, near_forks=0.7),
        Review({"prosqa": 0.54, "twins": 0.2, "two arms": 0.19}, near_forks=0.5, draws=3),
        Review({"prosqa": 0.44, "twins": 0.12, "two arms": 0.38}, near_forks=0.5, draws=3),
    ),
    pretrained="language-chains",
    log_intervals=((10**9, 200),),
    first_reach={"arms": 6},
    round_to=8,
)


def find_defaults(task: str, preset: str) -> Defaults:
    return PROSQA if preset == "prosqa" else DEFAULTS[task]


def schedule(
    defaults: Defaults, preset: str, layers: int, nodes: int, grow: bool
) -> tuple[list[Stage], float]:
    """The stages, and the share of steps over which the rate falls."""
    growth = [] if defaults.first_reach else _growth(defaults, layers, nodes)
    if preset == "smoke":
        growth = [stage._replace(steps=4, batch=8) for stage in growth[:1]]
    (at_full_size, cooldown), every = defaults.schedules[preset], tuple(range(layers))
    stages = [Stage(length, every, nodes, batch, rate) for length, batch, rate in at_full_size]
    if grow:
        return growth + stages, cooldown
    if growth and preset != "original":  # the same number of steps and graphs as with growth
        stages.insert(0, Stage(sum(stage.steps for stage in growth), every, nodes, growth[0].batch))
    return stages, cooldown


def _growth(defaults: Defaults, layers: int, nodes: int) -> list[Stage]:
    """A layer and two nodes a stage, from two layers on six nodes.

    The second of those two learns to look up the current node's children. With one head it can do
    little else, so for trees it is layer 3, and the layers after it can use what it finds.
    """
    second = min(defaults.second_layer or layers, layers - 1)
    joining = list(dict.fromkeys([0, second, *range(layers)]))
    steps = [700, 400, 400, 400, *[500] * max(1, layers - 5), 200]
    return [
        Stage(length, tuple(sorted(joining[: 2 + index])), min(nodes, max(6, 4 + 2 * index)), 32)
        for index, length in enumerate(steps)
    ]


def stretched(stages: list[Stage], steps: int) -> list[Stage]:
    """Every stage shrinks or stretches alike."""
    total = sum(stage.steps for stage in stages)
    *early, last = (stage._replace(steps=stage.steps * steps // total) for stage in stages)
    return [*early, last._replace(steps=steps - sum(stage.steps for stage in early))]
