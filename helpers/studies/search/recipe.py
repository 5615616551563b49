"""The recipe of the task `graphs`: several short tries from random weights, of which one is kept.

docs/graphs-model.md describes it, and the notebook `train-graphs` tries it without each part.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, islice
from pathlib import Path
from random import Random
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from helpers.inputs.arguments import choose
from helpers.inputs.formats import EDGE_LIST
from helpers.inputs.graphs import MAX_NODES
from helpers.inputs.recipes import ARCHITECTURE, graph_size, read_init, with_settings
from helpers.inputs.settings import Settings
from helpers.models.transformer import Config
from helpers.storage.checkpoints import Info, Stored
from helpers.studies.depth.recipe import ordinary_recipe
from helpers.studies.search import planner
from helpers.studies.search.model import Marks, Search
from helpers.studies.search.questions import Pool, Questions, any_tangle, exam_graphs
from helpers.tasks import queries
from helpers.tasks.catalogue import Task
from helpers.tasks.families import FAMILIES
from helpers.training.batches import GraphRecipe, Mix
from helpers.training.learner import Learner
from helpers.training.recipe import Entry, Stage

SCHEDULES = {"smoke": (2, 4), "quick": (16, 1200), "full": (16, 1200)}  # tries, and steps in each
MIX = Mix(families={"tangles": 1.0}, orders={"shuffled": 1.0}, queries=queries.farthest_first)
NODES, GRAPHS, QUESTIONS = 24, 32, 16  # the largest graph; graphs a step; questions a graph
POOL = 4000  # graphs, drawn once
TRIES = "tries."  # begins the names of all tries' weights, in an unfinished run's file


class Noisy(Search):
    """In training, noise favours marks of 0 or 1, and a clipped mark still passes some gradient."""

    noise, leak = 0.15, 0.2
    generator: torch.Generator | None = None

    def clip(self, x: Marks) -> Marks:
        if not torch.is_grad_enabled():
            return super().clip(x)
        x = x + self.noise * torch.randn(x.shape, generator=self.generator, dtype=x.dtype)
        smooth = self.leak * (4 * x - 2).sigmoid()
        return super().clip(x) + (smooth - smooth.detach())


class Lesson(NamedTuple):
    """One step's questions, and the conditions under which they are to be answered."""

    step: int
    questions: Questions
    loops: int
    thinning: Tensor
    crowding: Tensor
    generator: torch.Generator

    def loss(self, net: Noisy) -> Tensor:
        graphs, net.generator = self.questions.graphs, self.generator
        last = next(islice(net.states(graphs, self.thinning), self.loops, None))
        scores = net.edge_scores(graphs, last.tally)
        return self.questions.loss(net.logits(graphs, scores, self.questions.at, self.crowding))


@torch.no_grad()
def accuracy(net: Search, pool: Pool, n: int) -> float:
    """The share of right steps after a loop to spare; or 0, if the marks do not then settle."""
    graphs, depth = pool.graphs, pool.depth
    tallies = [state.tally for state in net.until_settled(graphs, depth + 5)]
    scores = net.edge_scores(graphs, tallies[: depth + 2][-1])
    questions = pool.questions(n, depth, torch.Generator().manual_seed(0))
    right = questions.is_right(net.logits(graphs, scores, questions.at)).float().mean()
    return round(float(right), 4) if len(tallies) <= depth + 5 else 0


def best_try(log: Sequence[Entry]) -> Entry:
    """The last entry of the try with the best exam, and among equals, the lowest loss."""
    examined = [entry for entry in log if "exam" in entry]
    return max(examined, key=lambda entry: (sum(entry["exam"].values()), -entry["loss"]))


class Tries(Learner):
    """Each try has weights of its own. They are so few that a GPU would only be slower."""

    recipe: "SearchRecipe"

    def __init__(self, recipe: "SearchRecipe", state: Stored | None) -> None:
        self.nets = [recipe.fresh(attempt) for attempt in range(len(recipe.stages))]
        self.every = nn.ModuleList(self.nets)
        if state:  # the loop restores the optimiser from what is left
            names = [name for name in state.optimiser if name.startswith(TRIES)]
            self.every.load_state_dict({n[len(TRIES) :]: state.optimiser.pop(n) for n in names})
        elif start := read_init(recipe.init):
            self.nets[0].load_state_dict(start.weights)
        self.step = 0  # the last that was taken
        super().__init__(recipe, self.every, torch.device("cpu"), bf16=False)

    @property
    def attempt(self) -> int:
        return self.recipe.place(self.step)[0]

    def _for_muon(self, name: str) -> bool:
        return False

    def backprop(self, groups: Sequence[Any]) -> Tensor:
        (lesson,) = groups
        self.step = lesson.step
        self.every.zero_grad()
        (loss := lesson.loss(self.nets[self.attempt])).backward()
        nn.utils.clip_grad_norm_(self.nets[self.attempt].parameters(), 1.0, foreach=True)
        return loss.detach()

    def save(self, path: Path, notes: Info, optimiser: Mapping[str, Tensor] | None) -> None:
        is_finished, config = notes["step"] == self.recipe.steps, self.recipe.config
        net = self.nets[best_try(notes["log"])["try"] if is_finished else self.attempt]
        if optimiser is not None:
            every = self.every.state_dict(prefix=TRIES)
            optimiser = {**optimiser, **{name: w.clone() for name, w in every.items()}}
        planner.save(path, net, config.nodes, config.edges, None, notes, optimiser)


@dataclass(frozen=True, kw_only=True)
class SearchRecipe(GraphRecipe):
    """Each stage is a try."""

    marks: int = 3
    farthest: int = 12  # steps from the goal
    thinning: float = 14  # attention is scaled by as little as e to minus this
    spare_loops: int = 6
    most_edges: int | None = None

    NET: ClassVar[type[Noisy]] = Noisy

    @property
    def may_use_bf16(self) -> bool:
        return False

    def check_memory(self, device: torch.device) -> None:
        """Nothing to refuse: its largest graphs take a few megabytes."""

    def fresh(self, attempt: int) -> Noisy:
        return self.NET.random(self.marks, Random(f"try {self.seed} {attempt}").getrandbits(32))

    def learner(self, state: Stored | None, device: torch.device, bf16: bool) -> Learner:
        return Tries(self, state)

    # The schedule.

    @cached_property
    def ends(self) -> list[int]:
        return list(accumulate(stage.steps for stage in self.stages))

    def place(self, step: int) -> tuple[int, int, int]:
        """The try that a step belongs to, the steps of it that are done, and all its steps."""
        attempt = next(index for index, end in enumerate(self.ends) if step < end)
        steps = self.stages[attempt].steps
        return attempt, step + steps - self.ends[attempt], steps

    def rate(self, step: int) -> float:
        _, done, steps = self.place(step)
        cooled = (steps - done) / (self.cooldown * steps)
        return self.learning_rate * min(1, (done + 1) / self.warmup, cooled)

    def log_interval(self, step: int) -> int:
        return 1 if step in self.ends else 200

    # The batches.

    def draw(self, seed: str, n: int) -> Pool:
        rng, (family,) = Random(seed), self.mix.families
        if self.own_draw:
            draw = self.own_draw
        elif family in FAMILIES:
            nodes, edges = FAMILIES[family].largest_within(self.config.nodes, self.config.edges)
            draw = partial(FAMILIES[family].draw, nodes=nodes, edges=edges)
        else:
            draw = partial(any_tangle, most_nodes=self.stages[0].nodes, most_edges=self.most_edges)
        return Pool.of([draw(rng) for _ in range(n)])

    @cached_property
    def pool(self) -> Pool:
        return self.draw(f"train {self.seed}", min(POOL, GRAPHS * self.steps))

    def lesson(self, step: int) -> Lesson:
        """The goals move away in a try's first quarter. In the next two, attention is thinned."""
        (_, done, steps), rng = self.place(step), Random(f"train {self.seed} {step}")
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        progress = done / steps if self.grow else 1
        most = min(self.farthest, 2 + int(4 * progress * self.farthest))
        level = self.thinning * min(1, max(0, 2 * progress - 0.5))

        farthest = rng.randint(max(2, most // 2), most)
        rows = torch.randint(len(self.pool.distance), [GRAPHS], generator=generator)
        chances = torch.rand(2, GRAPHS, 1, generator=generator, dtype=torch.float32)
        return Lesson(
            step,
            self.pool.some(rows).questions(QUESTIONS, farthest, generator),
            loops=farthest + rng.randint(0, 1 + self.spare_loops * most // self.farthest),
            # As if a wide frontier shared the attention out, or a hub gathered up what leaks.
            thinning=(level * (1.6 * chances[0] - 1)).exp(),
            crowding=level * chances[1, ..., None],  # as if a long list competed in the last head
            generator=generator,
        )

    def batches(self, learner: Learner, first: int, log: list[Entry]) -> Iterator[list[Any]]:
        return ([self.lesson(step)] for step in range(first, self.steps))

    def count(self, groups: Sequence[Any]) -> dict[str, int]:
        return {"queries": len(groups) * GRAPHS * QUESTIONS}

    # The measurements.

    @cached_property
    def exams(self) -> dict[str, Pool]:
        large = exam_graphs(100 if self.preset == "smoke" else MAX_NODES)
        small = {"small": self.draw("exam", 16 if self.preset == "smoke" else 256)}
        return small | {name: Pool.of([shape]) for name, shape in large.items()}

    def exam(self, net: Search) -> dict[str, float]:
        return {name: accuracy(net, pool, 64) for name, pool in self.exams.items()}

    def measure(self, learner: Learner, stage: Stage, log: list[Entry]) -> Entry:
        assert isinstance(learner, Tries)
        net = learner.nets[learner.attempt]
        small = {"steps in small graphs": accuracy(net, self.exams["small"], QUESTIONS)}
        entry: Entry = {"try": learner.attempt, "accuracy": small}
        return entry | {"exam": self.exam(net)} if learner.step + 1 in self.ends else entry


def recipe_for(task: Task, preset: str, settings: Settings, begun: Info | None) -> GraphRecipe:
    """For the looped model, unless a setting describes an ordinary transformer."""
    choose("preset", preset, [*SCHEDULES, "original"])
    start, given = read_init(settings.init), settings.given()
    ordinary = [name for name in (*ARCHITECTURE, "sinusoids") if name in given]
    ordinary += ["format"] * (settings.format not in (None, EDGE_LIST))
    ordinary += ["the preset 'original'"] * (preset == "original")
    if start and start.kind == "looped":
        raise ValueError(
            f"{settings.init} is of an earlier looped design, which runs but no longer trains. "
            "Leave `init` out, or train it with commit 682dfcc."
        )
    from_looped = "marks" in begun["recipe"] if begun else bool(start and start.kind == "search")
    if from_looped and ordinary:
        raise ValueError(f"init is a looped model, which has no use for {ordinary[0]}. Drop that.")
    if ordinary or (settings.init and not from_looped):
        return ordinary_recipe(task, preset, settings, begun)

    tries, steps = SCHEDULES[preset]
    stage = Stage(steps, (), settings.nodes or NODES, GRAPHS)
    nodes, edges = graph_size(task, settings.model_copy(update={"edges": None}))
    recipe = SearchRecipe(
        config=Config(task.name, 0, 0, 0, nodes, settings.edges or edges),
        preset=preset,
        stages=(stage,) * (1 if from_looped else tries),
        cooldown=0.25,
        learning_rate=0.004 if from_looped else 0.04,  # the higher would undo what it has learnt
        warmup=20,
        optimiser="adamw",
        mix=MIX,
        most_edges=settings.edges,
        grow=not from_looped if settings.grow is None else settings.grow,
    )
    if settings.steps:  # fewer steps buy fewer tries, and not worse ones
        recipe = replace(recipe, stages=recipe.stages[: max(1, settings.steps // steps)])
    return with_settings(recipe, settings, [*task.families, "maze"])
