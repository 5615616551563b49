"""What to train and how: a task's preset, with a user's settings applied."""

import json
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

from helpers.arguments import choose, misspelt
from helpers.models.transformer import Config
from helpers.tasks.catalogue import Task, find_task
from helpers.tasks.families import FAMILIES, Family, find_family, fingerprint
from helpers.tasks.sampling import ORDERS
from helpers.training.settings import Settings
from helpers.training.tied import check_room

PRESETS = ("smoke", "quick", "full", "original")
ARCHITECTURE = {"layers", "heads", "width", "sinusoids"}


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
class Recipe:
    task: str
    preset: str
    seed: int
    layers: int
    heads: int
    width: int
    nodes: int
    edges: int
    families: dict[str, float]
    orders: dict[str, float]
    stages: tuple[Stage, ...]
    grow: bool
    sinusoids: bool
    learning_rate: float
    cooldown: float  # the share of steps over which the rate falls to zero
    weight_decay: float  # under Muon; AdamW always has 0.01
    init: str | None = None  # a checkpoint to train on from
    optimiser: str = "muon"
    warmup: int = 100  # steps
    packed: bool = True
    room: int = 3  # tokens of packed queries a node
    small_graphs: float = 0.1  # the share of graphs drawn at a smaller size
    hard_graphs: float = 0  # the share of the last stage given to where the last errors are
    plain_weight: float = 0.3  # of a step that offers no choice, against 1 for a fork
    review: int = 0  # so many last stages have their own lessons, and a rate that falls to zero
    own_family: Family | None = field(default=None, compare=False)  # `families` has its checksum

    def stored(self) -> dict[str, object]:
        """As plain data, the way that a checkpoint holds it."""
        plain = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
        if not self.has_curriculum:  # the paper's tasks keep the fields of format version 1
            del plain["review"]
        return dict(json.loads(json.dumps(plain)))

    @property
    def config(self) -> Config:
        return Config(self.task, self.layers, self.heads, self.width, self.nodes, self.edges)

    @property
    def has_curriculum(self) -> bool:
        return find_task(self.task).has_curriculum

    @property
    def tied(self) -> bool:
        """Under a curriculum, random weights are tied across labels: see `training.tied`."""
        return self.has_curriculum and not self.init and self.preset != "original"

    @property
    def in_words(self) -> bool:
        return find_task(self.task).in_words

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    def _place(self, step: int) -> tuple[int, int]:
        """The index of a step's stage, and the step at which that stage ends."""
        end = 0
        for index, stage in enumerate(self.stages):
            end += stage.steps
            if step < end:
                return index, end
        return len(self.stages) - 1, end

    def stage(self, step: int) -> Stage:
        index, _ = self._place(step)
        return self.stages[index]

    def stage_edges(self, stage: Stage) -> int:
        """As dense as the full-size graphs."""
        fewest, most = FAMILIES[find_task(self.task).main_family].edge_range(stage.nodes)
        return max(fewest, min(most, self.edges * stage.nodes // self.nodes))

    def log_interval(self, step: int) -> int:
        """Steps between measurements, and between saves: short while the circuit forms."""
        if self.preset == "smoke":
            return 4
        if self.in_words:
            return 50 if step <= 1000 else 100
        return 100 if step <= 3000 else 250 if step <= 9000 else 500

    @property
    def main_steps(self) -> int:
        """Those before the reviews."""
        return sum(stage.steps for stage in self.stages[: len(self.stages) - self.review])

    def review_at(self, step: int) -> int:
        """Which review a step belongs to, counting from 1, or 0 if it comes before them."""
        index, _ = self._place(step)
        later_stages = len(self.stages) - 1 - index
        return max(0, self.review - later_stages)

    def rate(self, step: int) -> float:
        if self.review_at(step):
            index, end = self._place(step)
            left = (end - step) / self.stages[index].steps
        else:
            end = self.main_steps
            left = (end - step) / (self.cooldown * end) if self.cooldown else 1
        return (
            self.learning_rate
            * self.stage(step).rate
            * min(1, (step + 1) / max(1, self.warmup), left)
        )


def _growth(task: Task, layers: int, nodes: int) -> list[Stage]:
    """A layer and two nodes a stage, from two layers on six nodes.

    The second of those two learns to look up the current node's children. With one head it can do
    little else, so for trees it is layer 3, and the layers after it can use what it finds.
    """
    second = min(task.second_layer or layers, layers - 1)
    joining = list(dict.fromkeys([0, second, *range(layers)]))
    steps = [700, 400, 400, 400, *[500] * max(1, layers - 5), 200]
    return [
        Stage(length, tuple(sorted(joining[: 2 + index])), min(nodes, max(6, 4 + 2 * index)), 32)
        for index, length in enumerate(steps)
    ]


def _schedule(
    task: Task, preset: str, layers: int, nodes: int, grow: bool
) -> tuple[list[Stage], float]:
    """The stages, and the share of steps over which the rate falls."""
    growth = [] if task.has_curriculum else _growth(task, layers, nodes)
    if preset == "smoke":
        growth = [stage._replace(steps=4, batch=8) for stage in growth[:1]]
        schedule, cooldown = [(8, 1 if task.in_words else 8, 1.0)], 0.5
    elif preset == "original":
        schedule, cooldown = [(234_000, 64, 1.0)], 0
    else:
        schedule, cooldown = task.schedules[preset]
    every = tuple(range(layers))
    stages = [Stage(length, every, nodes, batch, rate) for length, batch, rate in schedule]
    if grow:
        return growth + stages, cooldown
    if growth and preset != "original":  # the same number of steps and graphs as with growth
        stages.insert(0, Stage(sum(stage.steps for stage in growth), every, nodes, growth[0].batch))
    return stages, cooldown


def _stretched(stages: list[Stage], steps: int) -> list[Stage]:
    """Every stage shrinks or stretches alike."""
    total = sum(stage.steps for stage in stages)
    *early, last = (stage._replace(steps=stage.steps * steps // total) for stage in stages)
    return [*early, last._replace(steps=steps - sum(stage.steps for stage in early))]


def _size(task: Task, settings: Settings) -> Config:
    # A model to start from is taken to have the usual width, unless it is this task's own.
    usual = task.width if settings.init in (None, task.name) else Task.width
    heads, width = settings.heads or task.heads, settings.width or usual
    if width % heads or width % 2:
        raise ValueError(f"width is {width}. Choose an even multiple of heads, which is {heads}.")
    nodes = settings.nodes or task.nodes
    edges = settings.edges or (task.edges if nodes == task.nodes else None)
    edges = FAMILIES[task.main_family].edge_count(nodes, edges)
    if edges == nodes * (nodes - 1):
        raise ValueError(
            f"edges is {edges}, which joins every pair of {nodes} nodes. There is only one such "
            "graph, so none could be held out of training. Choose fewer edges, or more nodes."
        )
    if task.in_words:  # its sizes are those of the pretrained model
        return Config(task.name, 0, 0, 0, nodes, edges)
    return Config(task.name, settings.layers or 6, heads, width, nodes, edges)


def _grows(task: Task, settings: Settings) -> bool:
    if not task.has_curriculum:
        return not settings.init
    # One family alone would never pass the exams on stars, and the task's own model has done so.
    return task.in_words or (settings.family is None and settings.init != task.name)


def _from_settings(task: Task, preset: str, settings: Settings) -> Recipe:
    size, tuned = _size(task, settings), preset != "original"
    grow = tuned and _grows(task, settings) if settings.grow is None else settings.grow
    stages, cooldown = _schedule(task, preset, size.layers, size.nodes, grow)
    if settings.order:
        choose("order", settings.order, ORDERS)
    orders = dict(zip(ORDERS, task.order_mix, strict=True))
    unchanged_mix = settings.family is None and settings.order is None
    return Recipe(
        task=task.name,
        preset=preset,
        seed=task.seed if settings.seed is None else settings.seed,
        layers=size.layers,
        heads=size.heads,
        width=size.width,
        nodes=size.nodes,
        edges=size.edges,
        families=task.family_mix,
        orders={settings.order: 1.0} if settings.order else orders,
        stages=tuple(_stretched(stages, settings.steps) if settings.steps else stages),
        grow=grow,
        sinusoids=tuned if settings.sinusoids is None else settings.sinusoids,
        learning_rate=settings.learning_rate or (task.learning_rate if tuned else 3e-4),
        cooldown=cooldown,
        hard_graphs=task.hard_graphs if preset == "full" and unchanged_mix else 0,
        weight_decay=task.weight_decay if tuned else 0.01,
        plain_weight=task.plain_weight,
        init=settings.init or task.pretrained,
        warmup=20 if task.in_words else 100,
        review=task.reviews if preset == "full" else 0,
    )


def make_recipe(task: str, preset: str = "quick", **changes: object) -> Recipe:
    """A task's preset, with changes to the fields of `Settings`."""
    for name in changes.keys() - Settings.model_fields.keys():
        raise TypeError(misspelt(name, Settings.model_fields))
    record, settings = find_task(task), Settings.among(changes)
    choose("preset", preset, PRESETS[:-1] if record.in_words else PRESETS)
    if record.in_words and (fixed := sorted(settings.given().keys() & ARCHITECTURE)):
        raise ValueError(
            f"A pretrained model has its own {' and '.join(fixed)}. Leave that out, and name "
            "another model with `init`."
        )
    recipe = _from_settings(record, preset, settings)
    if recipe.tied:
        check_room(recipe.config)
        if not recipe.sinusoids:
            raise ValueError("This task's positions are always made of waves. Leave out sinusoids.")
    if isinstance(settings.family, str):
        choose("family", settings.family, record.families)
        recipe = replace(recipe, families={settings.family: 1.0})
    elif settings.family is not None:
        own = find_family(settings.family)
        name = fingerprint(own, recipe.nodes, recipe.edges)
        # A user's generator need not make smaller graphs, so only the layers grow.
        stages = tuple(stage._replace(nodes=recipe.nodes) for stage in recipe.stages)
        recipe = replace(
            recipe, families={name: 1.0}, own_family=own, stages=stages, small_graphs=0
        )
    if preset == "original":
        return replace(
            recipe, optimiser="adamw", warmup=0, packed=False, small_graphs=0, plain_weight=1
        )
    return recipe
