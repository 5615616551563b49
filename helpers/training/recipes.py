"""What to train and how: the presets, and the checks on what a user may change in them."""

import os
from dataclasses import dataclass, replace
from typing import NamedTuple

from helpers.tasks.families import ORDERS, TASKS, choose, edge_count

PRESETS = ("smoke", "quick", "full", "original")


class Stage(NamedTuple):
    steps: int
    layers: tuple[int, ...]  # those in use
    nodes: int
    batch: int  # graphs a step
    rate: float = 1.0  # times the recipe's learning rate

    @property
    def work(self) -> int:
        """In proportion to the time that a step takes."""
        return len(self.layers) * self.nodes * self.batch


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

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    def stage(self, step: int) -> Stage:
        for stage in self.stages:
            if (step := step - stage.steps) < 0:
                break
        return stage

    def stage_edges(self, stage: Stage) -> int:
        """As dense as the full-size graphs."""
        if self.task == "trees":
            return stage.nodes - 1
        return min(stage.nodes * (stage.nodes - 1), self.edges * stage.nodes // self.nodes)

    def log_interval(self, step: int) -> int:
        """Steps between measurements, and between saves: short while the circuit forms."""
        return (
            4 if self.preset == "smoke" else 100 if step <= 3000 else 250 if step <= 9000 else 500
        )

    def rate(self, step: int) -> float:
        left = (self.steps - step) / (self.cooldown * self.steps) if self.cooldown else 1
        return (
            self.learning_rate
            * self.stage(step).rate
            * min(1, (step + 1) / max(1, self.warmup), left)
        )


# After growth: the stages at full size as (steps, graphs a step, rate), and the cooldown.
SCHEDULES = {
    ("trees", "quick"): ([(2400, 64, 0.7)], 0.35),
    ("trees", "full"): ([(3000, 64, 0.7), (14900, 256, 0.7), (2100, 64, 0.7)], 0.25),
    ("scc", "quick"): ([(2600, 64, 0.7)], 0.5),
    ("scc", "full"): ([(3000, 64, 1.0), (13900, 128, 0.6), (2100, 64, 0.6)], 0.4),
}
FAMILY_MIX = {"trees": {"uniform": 0.15, "deep": 0.7, "twin": 0.15}, "scc": {"scc": 1.0}}
ORDER_MIX = {"trees": (0.6, 0.3, 0.1), "scc": (0.8, 0.1, 0.1)}
# Selected: with some seeds, the four-head model's layer 0 attends to the goal only weakly.
SEEDS = {"trees": 0, "scc": 3}


def _growth(task: str, layers: int, nodes: int) -> list[Stage]:
    """A layer and two nodes a stage, from two layers on six nodes.

    The second of those two learns to look up the current node's children. With one head it can do
    little else, so for trees it is layer 3, and the layers after it can use what it finds.
    """
    second = min(3, layers - 1) if task == "trees" else layers - 1
    joining = list(dict.fromkeys([0, second, *range(layers)]))
    steps = [700, 400, 400, 400, *[500] * max(1, layers - 5), 200]
    return [
        Stage(length, tuple(sorted(joining[: 2 + index])), min(nodes, max(6, 4 + 2 * index)), 32)
        for index, length in enumerate(steps)
    ]


def make_recipe(
    task: str,
    preset: str = "quick",
    *,
    seed: int | None = None,
    layers: int = 6,
    heads: int | None = None,
    width: int = 128,
    nodes: int = 16,
    edges: int | None = None,
    family: str | None = None,
    order: str | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    grow: bool | None = None,
    sinusoids: bool | None = None,
    init: str | os.PathLike[str] | None = None,
) -> Recipe:
    """A preset with some settings changed; `None` keeps the preset's. See docs/parameters.md."""
    choose("task", task, TASKS)
    choose("preset", preset, PRESETS)
    seed = SEEDS[task] if seed is None else seed
    heads = {"trees": 1, "scc": 4}[task] if heads is None else heads
    for name, value, low, high in (
        ("seed", seed, 0, 2**32 - 1),
        ("layers", layers, 1, 64),
        ("heads", heads, 1, 64),
        ("width", width, 2, 4096),
        ("nodes", nodes, 6, 64),
        ("edges", 5 if edges is None else edges, 5, 256),
        ("steps", 1 if steps is None else steps, 1, 10**9),
    ):
        if type(value) is not int or not low <= value <= high:
            raise ValueError(f"{name} is {value!r}. Choose a whole number from {low} to {high}.")
    if width % heads or width % 2:
        raise ValueError(f"width is {width}. Choose an even multiple of heads, which is {heads}.")
    if learning_rate is not None and not 0 < learning_rate <= 1:
        raise ValueError(f"learning_rate is {learning_rate}. Choose one above 0 and at most 1.")
    if family is not None:
        choose("family", family, TASKS[task])
    if order is not None:
        choose("order", order, ORDERS)

    tuned = preset != "original"
    grow = tuned and not init if grow is None else grow
    growth = _growth(task, layers, nodes)
    if preset == "smoke":
        growth, schedule, cooldown = [growth[0]._replace(steps=4, batch=8)], [(8, 8, 1.0)], 0.5
    else:
        schedule, cooldown = SCHEDULES[task, preset] if tuned else ([(234_000, 64, 1.0)], 0)
    every = tuple(range(layers))
    stages = [Stage(length, every, nodes, batch, rate) for length, batch, rate in schedule]
    if grow:
        stages = growth + stages
    elif tuned:  # the same number of steps and graphs as with growth
        stages = [Stage(sum(s.steps for s in growth), every, nodes, growth[0].batch), *stages]
    if steps is not None:  # every stage shrinks or stretches alike
        total = sum(stage.steps for stage in stages)
        *early, last = (stage._replace(steps=stage.steps * steps // total) for stage in stages)
        stages = [*early, last._replace(steps=steps - sum(stage.steps for stage in early))]

    recipe = Recipe(
        task=task,
        preset=preset,
        seed=seed,
        layers=layers,
        heads=heads,
        width=width,
        nodes=nodes,
        edges=edge_count(TASKS[task][0], nodes, edges),
        families={family: 1.0} if family else FAMILY_MIX[task],
        orders={order: 1.0} if order else dict(zip(ORDERS, ORDER_MIX[task], strict=True)),
        stages=tuple(stages),
        grow=grow,
        sinusoids=tuned if sinusoids is None else sinusoids,
        learning_rate=learning_rate or (3e-3 if tuned else 3e-4),
        cooldown=cooldown,
        hard_graphs=0.25 if (task, preset, family, order) == ("trees", "full", None, None) else 0,
        weight_decay=0.05 if task == "trees" and tuned else 0.01,
        init=os.fspath(init) if init else None,
    )
    if tuned:
        return recipe
    return replace(
        recipe, optimiser="adamw", warmup=0, packed=False, small_graphs=0, plain_weight=1
    )
