"""From a user's settings to a recipe: the task's preset, with their changes applied."""

from collections.abc import Collection
from dataclasses import replace
from typing import TypeVar

from helpers import files, registry
from helpers.inputs.arguments import choose, misspelt
from helpers.inputs.generators import find_family, fingerprint
from helpers.inputs.settings import Settings
from helpers.models.transformer import Config
from helpers.storage import checkpoints
from helpers.storage.checkpoints import Info, Stored
from helpers.tasks.catalogue import Task, find_task
from helpers.tasks.families import FAMILIES
from helpers.tasks.sampling import ORDERS
from helpers.training.batches import GraphRecipe
from helpers.training.recipe import Stage

ARCHITECTURE = ("layers", "heads", "width", "attn_only", "norm")
AnyRecipe = TypeVar("AnyRecipe", bound=GraphRecipe)


def make_recipe(task: str, preset: str = "quick", **changes: object) -> GraphRecipe:
    """A task's preset, with changes to the fields of `Settings`."""
    for name in changes.keys() - Settings.model_fields.keys():
        raise TypeError(misspelt(name, Settings.model_fields))
    return recipe_for(task, preset, Settings.among(changes))


def recipe_for(
    task: str, preset: str, settings: Settings, begun: Info | None = None
) -> GraphRecipe:
    """`begun` is the metadata of this run's own file, which says what `init` was when it began."""
    record = find_task(task)
    return registry.find(registry.RECIPES, task, "recipe_for")(record, preset, settings, begun)


def read_init(init: str | None) -> Stored | None:
    """The file that a run starts from, if `init` names one and it is still there."""
    if not init or not (path := files.checkpoint_path(init)).is_file():
        return None
    return checkpoints.read_stored(path)


def by_name(init: str) -> str:
    """A shipped model's name, however its file was named."""
    shipped = {files.checkpoint_path(name).resolve(): name for name in files.SHIPPED}
    return shipped.get(files.checkpoint_path(init).resolve(), init)


def graph_size(task: Task, settings: Settings) -> tuple[int, int]:
    nodes = settings.nodes or task.nodes
    edges = settings.edges or (task.edges if nodes == task.nodes else None)
    edges = FAMILIES[task.main_family].edge_count(nodes, edges)
    if edges == nodes * (nodes - 1):
        raise ValueError(
            f"edges is {edges}, which joins every pair of {nodes} nodes. There is only one such "
            "graph, so none could be held out of training. Choose fewer edges, or more nodes."
        )
    return nodes, edges


def model_config(task: Task, settings: Settings, begun: Info | None, width: int = 128) -> Config:
    """What the settings leave open is as in the model to start from, or else the task's."""
    usual = Config(task.name, 6, task.heads, width, task.nodes, task.edges)
    if begun and begun["config"].keys() >= {"layers", "heads", "width"}:
        usual = Config.from_stored(begun["config"])
    elif start := read_init(settings.init):
        usual = start.model().config
    nodes, edges = graph_size(task, settings)
    given = {k: v for k, v in settings.given().items() if k in (*ARCHITECTURE, "format")}
    config = replace(usual, task=task.name, nodes=nodes, edges=edges, context=None, tokens=None)
    config = replace(config, **given)  # type: ignore[arg-type]
    return checked_width(config) if settings.heads or settings.width else config


def checked_width(config: Config) -> Config:
    if config.width % config.heads or config.width % 2:
        raise ValueError(
            f"width is {config.width}. Choose an even multiple of heads, which is {config.heads}."
        )
    return config


def with_settings(recipe: AnyRecipe, settings: Settings, families: Collection[str]) -> AnyRecipe:
    """The changes that mean the same in every task. `families` are those that can be named."""
    if recipe.preset == "original":
        recipe = _as_the_authors(recipe)
    given, mix = settings.given(), recipe.mix
    plain: dict[str, object] = {
        name: given[name] for name in ("seed", "learning_rate", "sinusoids") if name in given
    }
    if settings.init:
        plain["init"] = by_name(settings.init)
    stages = stretched(recipe.stages, settings.steps) if settings.steps else recipe.stages
    if settings.order:
        choose("order", settings.order, ORDERS)
        mix = replace(mix, orders={settings.order: 1.0}, hard_graphs=0)
    if isinstance(settings.family, str):
        choose("family", settings.family, families)
        mix = replace(mix, families={settings.family: 1.0}, hard_graphs=0)
    elif settings.family is not None:
        own = find_family(settings.family)
        name = fingerprint(own, recipe.config.nodes, recipe.config.edges)
        mix = replace(mix, families={name: 1.0}, own_family=own, hard_graphs=0, small_graphs=0)
        # A user's generator need not make smaller graphs, so only the layers grow.
        stages = tuple(stage._replace(nodes=recipe.config.nodes) for stage in stages)
    return replace(recipe, mix=mix, stages=stages, **plain)  # type: ignore[arg-type]


def _as_the_authors(recipe: AnyRecipe) -> AnyRecipe:
    """AdamW at a steady rate, and one query a sequence."""
    return replace(
        recipe,
        optimiser="adamw",
        learning_rate=3e-4,
        warmup=0,
        weight_decay=0.01,
        sinusoids=False,
        mix=replace(recipe.mix, packed=False, small_graphs=0, plain_weight=1),
    )


def stretched(stages: tuple[Stage, ...], steps: int) -> tuple[Stage, ...]:
    """Every stage shrinks or stretches alike."""
    total = sum(stage.steps for stage in stages)
    *early, last = (stage._replace(steps=stage.steps * steps // total) for stage in stages)
    return *early, last._replace(steps=steps - sum(stage.steps for stage in early))
