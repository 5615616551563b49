"""The recipes of the tree model and the cycle model. docs/training.md gives the reasons."""

from dataclasses import replace

from helpers.inputs.arguments import choose
from helpers.inputs.recipes import model_config, with_settings
from helpers.inputs.settings import Settings
from helpers.storage.checkpoints import Info
from helpers.tasks import queries
from helpers.tasks.catalogue import Task
from helpers.training.batches import GraphRecipe, Mix
from helpers.training.recipe import Stage

# The stages at full size as (steps, batch, rate), and the share of steps that cools down.
Schedule = tuple[list[tuple[int, int, float]], float]
SMOKE: Schedule = [(8, 8, 1.0)], 0.5
ORIGINAL: Schedule = [(234_000, 64, 1.0)], 0
SCHEDULES: dict[str, dict[str, Schedule]] = {
    "trees": {
        "smoke": SMOKE,
        "quick": ([(2400, 64, 0.7)], 0.35),
        "full": ([(3000, 64, 0.7), (14900, 256, 0.7), (2100, 64, 0.7)], 0.25),
        "original": ORIGINAL,
    },
    "scc": {
        "smoke": SMOKE,
        "quick": ([(2600, 64, 0.7)], 0.5),
        "full": ([(3000, 64, 1.0), (13900, 128, 0.6), (2100, 64, 0.6)], 0.4),
        "original": ORIGINAL,
    },
}
MIXES = {
    "trees": Mix(
        families={"uniform": 0.15, "deep": 0.7, "twin": 0.15},
        orders={"shuffled": 0.6, "backward": 0.3, "forward": 0.1},
        queries=queries.leaves_first,
        hard_graphs=0.25,  # in `full` alone
    ),
    "scc": Mix(
        families={"scc": 1.0},
        orders={"shuffled": 0.8, "backward": 0.1, "forward": 0.1},
        queries=queries.farthest_first,
    ),
}
WEIGHT_DECAY = {"trees": 0.05, "scc": 0.01}
SEED = {"trees": 0, "scc": 3}  # 3 was selected: with some seeds, layer 0 reads the goal only weakly
SECOND_LAYER = {"trees": 3, "scc": 64}  # that growth begins with, beside 0; at most the last


def recipe_for(task: Task, preset: str, settings: Settings, begun: Info | None) -> GraphRecipe:
    choose("preset", preset, SCHEDULES[task.name])
    config, mix = model_config(task, settings, begun), MIXES[task.name]
    at_full_size, cooldown = SCHEDULES[task.name][preset]
    every = tuple(range(config.layers))
    stages = [Stage(steps, every, config.nodes, batch, rate) for steps, batch, rate in at_full_size]

    early = _growth(SECOND_LAYER[task.name], config.layers, config.nodes)
    if preset == "smoke":
        early = [early[0]._replace(steps=4, batch=8)]
    usually_grows = preset != "original" and not settings.init
    grow = usually_grows if settings.grow is None else settings.grow
    if not grow:  # as many steps and graphs as with growth
        ungrown = Stage(sum(stage.steps for stage in early), every, config.nodes, early[0].batch)
        early = [] if preset == "original" else [ungrown]

    recipe = GraphRecipe(
        config=config,
        preset=preset,
        stages=(*early, *stages),
        cooldown=cooldown,
        seed=SEED[task.name],
        weight_decay=WEIGHT_DECAY[task.name],
        mix=mix if preset == "full" else replace(mix, hard_graphs=0),
        grow=grow,
    )
    return with_settings(recipe, settings, task.families)


def _growth(second: int, layers: int, nodes: int) -> list[Stage]:
    """A layer and two nodes a stage, from two layers on six nodes.

    The second of those two learns to look up the current node's children. With one head it can do
    little else, so for trees it is layer 3, and the layers after it can use what it finds.
    """
    second = min(second, layers - 1)
    joining = list(dict.fromkeys([0, second, *range(layers)]))
    steps = [700, 400, 400, 400, *[500] * max(1, layers - 5), 200]
    return [
        Stage(length, tuple(sorted(joining[: 2 + index])), min(nodes, max(6, 4 + 2 * index)), 32)
        for index, length in enumerate(steps)
    ]
