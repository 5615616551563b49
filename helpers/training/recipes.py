"""What to train and how: a task's preset, with a user's settings applied."""

import json
from bisect import bisect
from dataclasses import asdict, astuple, dataclass, field, fields, replace
from functools import lru_cache
from itertools import accumulate
from random import Random

from helpers import files
from helpers.arguments import choose, misspelt
from helpers.models import checkpoints
from helpers.models.checkpoints import Stored
from helpers.models.encoders import Encoder
from helpers.models.formats import EDGE_LIST, ENGLISH, Format
from helpers.models.looped import MAX_LOOPS, Design
from helpers.models.transformer import Config
from helpers.tasks import curriculum, prosqa, words
from helpers.tasks.catalogue import GRAPHS, Task, find_task
from helpers.tasks.families import FAMILIES, Family, find_family, fingerprint
from helpers.tasks.problems import Problem, Shape
from helpers.tasks.sampling import ORDERS, relabel
from helpers.training.presets import (
    DEFAULTS,
    FULL_LOOPED,
    LOOPED,
    Defaults,
    Review,
    Stage,
    find_defaults,
    schedule,
    stretched,
)
from helpers.training.settings import Settings

ARCHITECTURE = {"layers", "heads", "width", "sinusoids"}
JOINING = 600  # steps
FIRST_QUESTIONS = 8  # nodes
MADE_UP = 200  # words that join the trained nouns in tuning's review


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
    room: int = 3  # for queries, in the paper's tokens a node
    small_graphs: float = 0.1  # the share of graphs drawn at a smaller size
    hard_graphs: float = 0  # the share of the last stage given to where the last errors are
    plain_weight: float = 0.3  # of a step that offers no choice, against 1 for a fork
    review: int = 0  # so many last stages each have their own lessons, and a rate that falls to 0
    looped: bool = False  # the model is `models.looped`'s, and not an ordinary transformer
    format: Format | None = None  # None is the task's own
    own_family: Family | None = field(default=None, compare=False)  # `families` has its checksum

    def stored(self) -> dict[str, object]:
        """As a checkpoint holds it: plain data, without the fields that do not apply."""
        plain = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
        if not self.has_curriculum:
            del plain["review"]
        for name in ("looped", "format"):
            if not plain[name]:
                del plain[name]
        return dict(json.loads(json.dumps(plain, default=asdict)))

    @property
    def defaults(self) -> Defaults:
        return find_defaults(self.task, self.preset)

    @property
    def asks_prosqa(self) -> bool:
        return self.preset == "prosqa"

    @property
    def config(self) -> Config:
        sizes = self.layers, self.heads, self.width, self.nodes, self.edges
        return Config(self.task, *sizes, format=self.format or EDGE_LIST)

    @property
    def in_words(self) -> bool:
        return find_task(self.task).in_words

    @property
    def has_curriculum(self) -> bool:
        return bool(self.defaults.first_reach)

    @property
    def first_reach(self) -> dict[str, int]:
        """Where the curriculum begins. It is empty if there is none."""
        longest, first = curriculum.longest(self.nodes, self.edges), self.defaults.first_reach
        return {
            name: min(k, longest[name]) if self.grow else longest[name] for name, k in first.items()
        }

    @property
    def design(self) -> Design:
        """Of the looped model, whose first and last blocks are two of its `layers`."""
        return Design(self.width, self.heads, self.layers - 2)

    # How graphs are told: in numbers, or in nouns and several wordings.

    def labelled(self, rng: Random, shape: Shape, step: int) -> list[Shape]:
        """The graph under labels that may be trained on. A tiny one may have none."""
        if not self.in_words:
            return relabel(rng, [shape], self.nodes, held_out=False)
        # A word that the model cannot know must be copied token by token.
        made_up = words.made_up(rng, MADE_UP) if self.review_at(step) or self.asks_prosqa else []
        return [words.in_words(rng, shape, words.nouns("trained") + made_up)]

    def unseen(self, rng: Random, held_out: Problem) -> Problem:
        """A held-out problem, in labels that the model reads."""
        if not self.in_words:
            return held_out
        shape = list(held_out.edges), held_out.start, held_out.goal
        return Problem.unchecked(*words.in_words(rng, shape, words.nouns("unseen")))

    def worded(self, rng: Random, encoder: Encoder) -> Encoder:
        """Our English in any of its wordings. Another format is left as it is."""
        if self.format or encoder.format.edge != ENGLISH.edge:
            return encoder
        return _reworded(encoder, rng.choice(words.WORDINGS))

    # The schedule.

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    def stage(self, step: int) -> Stage:
        for stage in self.stages:
            if (step := step - stage.steps) < 0:
                return stage
        return self.stages[-1]

    def joined(self, step: int) -> float:
        """How far the other lessons have joined the arms, on which the loop first learns to double.

        Were they to join at once, it would lose that.
        """
        if not (self.looped and self.grow and self.stages[1:]):
            return 1
        return min(1, max(0, step - self.stages[0].steps) / JOINING)

    def blurred(self, step: int) -> float:
        """How far the loop's attention is blurred, which begins in the second half of a long run.

        A long list spreads attention thin, and a search that is not used to that fades out.
        """
        begins = max(self.main_steps // 2, self.stages[0].steps + JOINING)
        return min(1, max(0, step - begins) / JOINING)

    def question_nodes(self, rng: Random, step: int) -> int:
        """Lists grow to ProsQA's size in the first stage.

        On long ones the search at first fails, and unlearning it is the quickest way to lower loss.
        """
        grown = min(1, step / max(1, self.stages[0].steps)) if self.grow else 1
        return round(FIRST_QUESTIONS + grown * (prosqa.usual_nodes(rng) - FIRST_QUESTIONS))

    def stage_edges(self, stage: Stage) -> int:
        """As dense as the full-size graphs."""
        fewest, most = FAMILIES[find_task(self.task).main_family].edge_range(stage.nodes)
        return max(fewest, min(most, self.edges * stage.nodes // self.nodes))

    def log_interval(self, step: int) -> int:
        """Steps between measurements, and between saves: short while the circuit forms."""
        if self.preset == "smoke":
            return 4
        return next(every for until, every in self.defaults.log_intervals if step <= until)

    @property
    def _review_bounds(self) -> list[int]:
        """The step at which each review begins, and the run's end."""
        return [*accumulate((stage.steps for stage in self.stages), initial=0)][-self.review - 1 :]

    @property
    def main_steps(self) -> int:
        """Those before any review."""
        return self._review_bounds[0]

    def review_at(self, step: int) -> int:
        """Which review a step is in, counted from 1; or 0."""
        return bisect(self._review_bounds[:-1], step)

    def changes(self, step: int) -> Review:
        """Those of the review that a step is in. Before the first, there are none."""
        return (Review(), *self.defaults.reviews)[self.review_at(step)]

    def most_loops(self, step: int) -> int:
        """Loops beyond the usual number are slow, so they wait for the last review, if any."""
        layers = self.layers if self.review_at(step) == self.review else LOOPED["layers"]
        return min(layers, self.layers) - 2

    def rate(self, step: int) -> float:
        if review := self.review_at(step):
            begins, ends = self._review_bounds[review - 1 : review + 1]
            left = (ends - step) / (ends - begins)
        else:
            end = self.main_steps
            left = (end - step) / (self.cooldown * end) if self.cooldown else 1
        return (
            self.learning_rate
            * self.stage(step).rate
            * min(1, (step + 1) / max(1, self.warmup), left)
        )


@lru_cache(len(words.WORDINGS))
def _reworded(encoder: Encoder, wording: str) -> Encoder:
    """The same object each time, since `packing` remembers tokens by their encoder."""
    return encoder.formatted(replace(encoder.format, edge=f" {wording}"))


def make_recipe(task: str, preset: str = "quick", **changes: object) -> Recipe:
    """A task's preset, with changes to the fields of `Settings`."""
    for name in changes.keys() - Settings.model_fields.keys():
        raise TypeError(misspelt(name, Settings.model_fields))
    return recipe_for(task, preset, Settings.among(changes))


def recipe_for(task: str, preset: str, settings: Settings, looped: bool | None = None) -> Recipe:
    """The same, from settings that have been read. A run that has begun says if it is `looped`."""
    record = find_task(task)
    choose("preset", preset, DEFAULTS[task].schedules)
    recipe = _with_family(_from_settings(record, preset, settings, looped), settings)
    if preset == "original":
        return replace(
            recipe, optimiser="adamw", warmup=0, packed=False, small_graphs=0, plain_weight=1
        )
    return recipe


def read_init(task: str, init: str | None) -> Stored | None:
    """The file that a run starts from, if `init` names one and it is still there."""
    if not init or not (path := files.checkpoint_path(init)).is_file():
        return None
    in_words = find_task(task).in_words
    start = checkpoints.read_stored(path, foreign=in_words)
    if in_words and not start.is_adapter:
        raise ValueError(
            f"init is {init}. Give a Hugging Face model, or an adapter that `train` wrote. "
            "To start from another adapter, first merge it into its model and save that."
        )
    return start


def _from_settings(task: Task, preset: str, settings: Settings, looped: bool | None) -> Recipe:
    defaults, ours = find_defaults(task.name, preset), preset != "original"
    start = read_init(task.name, settings.init)
    if looped is None and settings.init:
        looped = bool(start and start.is_looped)
    elif looped is None:  # only in the paper's format does the looped model know a token's role
        looped = task is GRAPHS and ours and settings.format in (None, EDGE_LIST)
    start = start if start and start.is_looped == looped else None  # else `init` has been replaced
    size = _looped_size(task, preset, settings, start) if looped else _size(task, settings, start)
    grow = ours and _grows(task, settings, start) if settings.grow is None else settings.grow
    stages, cooldown = schedule(defaults, preset, size.layers, size.nodes, grow)
    if settings.order:
        choose("order", settings.order, ORDERS)
    orders = dict(zip((*ORDERS, "by source"), defaults.orders, strict=False))
    unchanged_mix = settings.family is None and settings.order is None
    own_format = None if size.format == EDGE_LIST else size.format
    return Recipe(
        task=task.name,
        preset=preset,
        seed=defaults.seed if settings.seed is None else settings.seed,
        layers=size.layers,
        heads=size.heads,
        width=size.width,
        nodes=size.nodes,
        edges=size.edges,
        families=defaults.families,
        orders={settings.order: 1.0} if settings.order else orders,
        stages=tuple(stretched(stages, settings.steps) if settings.steps else stages),
        grow=grow,
        sinusoids=ours if settings.sinusoids is None else settings.sinusoids,
        learning_rate=settings.learning_rate or (defaults.learning_rate if ours else 3e-4),
        cooldown=cooldown,
        hard_graphs=defaults.hard_graphs if preset == "full" and unchanged_mix else 0,
        weight_decay=defaults.weight_decay if ours else 0.01,
        plain_weight=defaults.plain_weight,
        init=by_name(settings.init) if settings.init else defaults.pretrained,
        warmup=defaults.warmup,
        review=len(defaults.reviews) if preset in ("full", "prosqa") else 0,
        looped=looped,
        format=settings.format if task.in_words else own_format,
    )


def by_name(init: str) -> str:
    """A shipped model's name, however its file was named."""
    shipped = {files.checkpoint_path(name).resolve(): name for name in files.SHIPPED}
    return shipped.get(files.checkpoint_path(init).resolve(), init)


def _graph_size(task: Task, settings: Settings) -> tuple[int, int]:
    nodes = settings.nodes or task.nodes
    edges = settings.edges or (task.edges if nodes == task.nodes else None)
    edges = FAMILIES[task.main_family].edge_count(nodes, edges)
    if edges == nodes * (nodes - 1):
        raise ValueError(
            f"edges is {edges}, which joins every pair of {nodes} nodes. There is only one such "
            "graph, so none could be held out of training. Choose fewer edges, or more nodes."
        )
    return nodes, edges


def _size(task: Task, settings: Settings, start: Stored | None) -> Config:
    """What the settings leave open is as in the model to start from, or else the task's."""
    nodes, edges = _graph_size(task, settings)
    if task.in_words:
        if fixed := sorted(settings.given().keys() & ARCHITECTURE):
            raise ValueError(
                f"A pretrained model has its own {' and '.join(fixed)}. Leave that out, and name "
                "another model with `init`."
            )
        return Config(task.name, 0, 0, 0, nodes, edges)
    width = Defaults.width if settings.init else DEFAULTS[task.name].width
    usual = start.model().config if start else Config(task.name, 6, task.heads, width, nodes, edges)
    heads, width = settings.heads or usual.heads, settings.width or usual.width
    if width % heads or width % 2:
        raise ValueError(f"width is {width}. Choose an even multiple of heads, which is {heads}.")
    layers, format = settings.layers or usual.layers, settings.format or usual.format
    return Config(task.name, layers, heads, width, nodes, edges, format=format)


def _looped_size(task: Task, preset: str, settings: Settings, start: Stored | None) -> Config:
    """As `_size`. Its weights do not depend on the nodes and edges, nor on the number of layers."""
    if task is not GRAPHS or settings.format not in (None, EDGE_LIST):
        raise ValueError("init is a looped model, which is for 'graphs', in the paper's format.")
    if settings.sinusoids is False:
        raise ValueError("The looped model has no position embedding. Leave out sinusoids.")
    usual, given = dict(FULL_LOOPED if preset == "full" else LOOPED), settings.given()
    if start:
        plain, heads, loops = astuple(start.looped().design)
        usual |= {"layers": loops + 2, "heads": heads, "width": plain}
        if (settings.heads or heads, settings.width or plain) != (heads, plain):
            raise ValueError(f"init has {heads} heads and a width of {plain}. Leave those out.")
    if given.keys() & {"nodes", "edges", "family"}:  # then they are as for any other model
        usual["nodes"], usual["edges"] = _graph_size(task, settings)
    sizes = {name: getattr(settings, name) or value for name, value in usual.items()}
    if not 2 <= sizes["layers"] <= MAX_LOOPS + 2:
        raise ValueError(
            f"layers is {settings.layers}. The looped model has a first block, a last block and up "
            f"to {MAX_LOOPS} loops between them, so choose from 2 to {MAX_LOOPS + 2}."
        )
    return Config(task.name, **sizes)  # type: ignore[arg-type]


def _grows(task: Task, settings: Settings, start: Stored | None) -> bool:
    if not DEFAULTS[task.name].first_reach:
        return not settings.init
    if task.in_words:
        return True
    # One family alone would never pass the exams on stars, and `start` may have passed them all.
    log = start.info["log"] if start else []
    reach, longest = (
        log[-1].get("reach", {}) if log else {},
        curriculum.longest(task.nodes, task.edges),
    )
    passed = all(reach.get(name, 0) >= longest[name] for name in ("arms", "rivals"))
    return settings.family is None and not passed


def _with_family(recipe: Recipe, settings: Settings) -> Recipe:
    if settings.family is None:
        return recipe
    if isinstance(settings.family, str):
        choose(
            "family", settings.family, [*find_task(recipe.task).families, *["maze"] * recipe.looped]
        )
        return replace(recipe, families={settings.family: 1.0})
    own = find_family(settings.family)
    name = fingerprint(own, recipe.nodes, recipe.edges)
    # A user's generator need not make smaller graphs, so only the layers grow.
    stages = tuple(stage._replace(nodes=recipe.nodes) for stage in recipe.stages)
    return replace(recipe, families={name: 1.0}, own_family=own, stages=stages, small_graphs=0)
