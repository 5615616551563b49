"""The recipes of the task `language`. docs/language.md gives the reasons."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from random import Random
from typing import ClassVar

import torch

from helpers import files
from helpers.inputs.arguments import choose
from helpers.inputs.formats import ENGLISH, Format
from helpers.inputs.recipes import ARCHITECTURE, graph_size, with_settings
from helpers.inputs.settings import Settings
from helpers.models.encoders import Encoder
from helpers.models.transformer import Config
from helpers.speed.packing import Line, stack
from helpers.storage import checkpoints
from helpers.storage.checkpoints import Info, Stored
from helpers.studies.depth.curriculum import Reach
from helpers.studies.depth.queries import hard_forks
from helpers.studies.depth.recipe import CurriculumRecipe, FinalStage, even_length, full_size
from helpers.studies.language import prosqa, question_graphs, questions, words
from helpers.studies.language.lora import GPT2, LanguageModel, QuestionModel
from helpers.studies.language.text_encoder import TextEncoder
from helpers.tasks.catalogue import Task
from helpers.tasks.problems import Problem, Shape
from helpers.tasks.sampling import arrange
from helpers.training import monitor
from helpers.training.batches import Mix
from helpers.training.learner import Learner
from helpers.training.presets import Schedule
from helpers.training.recipe import Entry
from helpers.training.rows import PADDING, Packed

SCHEDULES: dict[str, Schedule] = {
    "smoke": ([(8, 1, 1.0)], 0.5),
    "quick": ([(393, 2, 1.0), (657, 2, 0.5)], 1 / 3),
    "full": ([(900, 2, 1.0), (1500, 2, 0.5), (600, 2, 0.25)], 1 / 3),
    "prosqa": ([(450, 4, 0.3), (350, 4, 0.3), (900, 4, 0.27), (1400, 4, 0.22), (400, 4, 0.1)], 0),
}
CHAINS = Mix(
    families={"two arms": 0.7, "stars": 0.16, "uniform": 0.05, "deep": 0.05, "scc": 0.04},
    orders={"shuffled": 0.9, "backward": 0.05, "forward": 0.05},
    queries=hard_forks,
)
LAST_CHAINS = FinalStage({"two arms": 0.35, "stars": 0.096, "deep": 0.115, "scc": 0.06})
GROUP_TOKENS = 480
MADE_UP = 200  # words that join the trained nouns

# The preset `prosqa` goes on from `full`'s adapter, and keeps chains in the mix.
QUESTIONS = {
    "prosqa": 0.82,
    "short questions": 0.03,
    "two arms": 0.11,
    "stars": 0.01,
    "deep": 0.02,
    "scc": 0.01,
}
QUESTION_TOKENS = 400  # in a group of questions, which is one list at full size
FIRST_NODES = 8
WATCHED_QUESTIONS = 4  # for each watched chain


@dataclass(frozen=True)
class QuestionStage(FinalStage):
    near_forks: float = 0.25  # the share that is asked of the forks right beside a candidate
    draws: int = 1  # of so many questions, the one with the hardest first step is kept


LAST_QUESTIONS = (
    QuestionStage({"prosqa": 0.54, "twins": 0.26, "two arms": 0.13}, near_forks=0.7),
    QuestionStage({"prosqa": 0.54, "twins": 0.2, "two arms": 0.19}, near_forks=0.5, draws=3),
    QuestionStage({"prosqa": 0.44, "twins": 0.12, "two arms": 0.38}, near_forks=0.5, draws=3),
)


@dataclass(frozen=True, kw_only=True)
class LanguageRecipe(CurriculumRecipe):
    """Graphs are told in nouns, and in several wordings."""

    format: Format | None = None  # None is our English

    WATCHED: ClassVar[tuple[str, ...]] = ("chains",)
    LOG_EVERY: ClassVar[dict[int, int]] = {1000: 50, 10**9: 100}

    def check_memory(self, device: torch.device) -> None:
        """Nothing to refuse: no setting changes the pretrained model's size."""

    def learner(self, state: Stored | None, device: torch.device, bf16: bool) -> Learner:
        return LanguageModel(self, state, device, bf16)

    def has_made_up_words(self, step: int) -> bool:
        """A word that the model cannot know must be copied token by token."""
        return self.final_at(step) > 0

    def listed(self, rng: Random, shape: Shape, order: str, step: int) -> Shape:
        made_up = words.made_up(rng, MADE_UP) if self.has_made_up_words(step) else []
        edges, start, goal = words.in_words(rng, shape, words.nouns("trained") + made_up)
        return arrange(rng, edges, order, start), start, goal

    def readable(self, problems: list[Problem]) -> list[Problem]:
        rng, unseen = Random(monitor.SEED), words.nouns("unseen")
        shapes = ((list(p.edges), p.start, p.goal) for p in problems)
        return [Problem.unchecked(*words.in_words(rng, shape, unseen)) for shape in shapes]

    def worded(self, rng: Random, encoder: Encoder) -> Encoder:
        """Our English in any of its wordings. Another format is left as it is."""
        if self.format or encoder.format.edge != ENGLISH.edge:
            return encoder
        return _reworded(encoder, rng.choice(words.WORDINGS))


@lru_cache(len(words.WORDINGS))
def _reworded(encoder: Encoder, wording: str) -> Encoder:
    """The same object each time, since `packing` remembers tokens by their encoder."""
    return encoder.formatted(replace(encoder.format, edge=f" {wording}"))


@dataclass(frozen=True, kw_only=True)
class QuestionRecipe(LanguageRecipe):
    """It also asks questions in ProsQA's words."""

    LOG_EVERY: ClassVar[dict[int, int]] = {10**9: 200}

    def learner(self, state: Stored | None, device: torch.device, bf16: bool) -> Learner:
        return QuestionModel(self, state, device, bf16)

    def has_made_up_words(self, step: int) -> bool:
        return True

    def count(self, groups: Sequence[Packed]) -> dict[str, int]:
        tokens = sum(int((group.segments != PADDING).sum()) for group in groups)
        return super().count(groups) | {"tokens": tokens}

    def question_nodes(self, rng: Random, step: int) -> int:
        """Lists grow to ProsQA's size in the first stage.

        On long ones the search at first fails, and unlearning it is the quickest way to lower loss.
        """
        grown = min(1, step / max(1, self.stages[0].steps)) if self.grow else 1
        return round(FIRST_NODES + grown * (question_graphs.usual_nodes(rng) - FIRST_NODES))

    def group(self, rng: Random, encoder: Encoder, step: int, reach: Reach, name: str) -> Packed:
        """Lists that grow to ProsQA's size; or short ones, often in everyday nouns."""
        if name not in ("prosqa", "twins", "short questions"):
            return super().group(rng, encoder, step, reach, name)
        assert isinstance(encoder, TextEncoder)
        stage = (QuestionStage(), *self.final_stages)[self.final_at(step)]
        assert isinstance(stage, QuestionStage)
        nodes, kinds = self.question_nodes(rng, step), "prosqa"
        if name == "short questions":
            nodes, kinds = rng.randint(4, 12), rng.choice(["prosqa", "trained", "trained"])
        lines: list[Line] = []
        while not lines or sum(n.length for n in lines) + lines[-1].length / 2 < QUESTION_TOKENS:
            question = questions.to_train_on(rng, name, nodes, kinds, stage.draws)
            plain = self.mix.plain_weight
            lines.append(questions.line(rng, encoder, question, plain, stage.near_forks))
        skip = min(len(line.edge_list) for line in lines)
        group = stack(encoder, lines, skip, self.rounded(even_length(lines)))
        return questions.AnyRightStep(**vars(group))

    def examine(self, learner: Learner, reach: Reach, entry: Entry) -> Entry:
        """Its chains need no exam. Along a shortest proof, each step that it would take must do."""
        encoder, rng, lines = learner.encoder, Random(monitor.SEED), []
        assert isinstance(encoder, TextEncoder)
        for question in prosqa.sample(WATCHED_QUESTIONS * entry["n"], seed=monitor.SEED):
            proof = questions.proof(rng, encoder, question, 0.5)
            lines.append(Line(encoder.prompt_tokens(question.facts), [proof]))
        lines.sort(key=lambda line: line.length)
        solved, _ = monitor.score(learner, monitor.as_groups(learner, lines, rows=4))
        return {"accuracy": entry["accuracy"] | {"prosqa": round(sum(solved) / len(solved), 4)}}


def recipe_for(task: Task, preset: str, settings: Settings, begun: Info | None) -> LanguageRecipe:
    choose("preset", preset, SCHEDULES)
    _check(settings)
    config = Config(task.name, 0, 0, 0, *graph_size(task, settings))
    recipe = LanguageRecipe(
        config=config,
        preset=preset,
        stages=full_size(SCHEDULES[preset], 0, config.nodes),
        cooldown=SCHEDULES[preset][1],
        learning_rate=8e-4,
        warmup=20,
        init=GPT2,
        mix=CHAINS,
        grow=settings.grow is not False,
        first_reach={"arms": 2},  # before tuning it follows one rule, and no more
        final_stages=(LAST_CHAINS,) if preset == "full" else (),
        group_tokens=GROUP_TOKENS,
        round_to=4,
        even_rows=True,
        format=settings.format,
    )
    if preset == "prosqa":
        recipe = replace(
            QuestionRecipe(**vars(recipe)),
            init="language-chains",
            mix=replace(CHAINS, families=QUESTIONS),
            first_reach={"arms": 6},
            final_stages=LAST_QUESTIONS,
            round_to=8,
        )
    return with_settings(recipe, settings, task.families)


def _check(settings: Settings) -> None:
    if fixed := sorted(settings.given().keys() & {*ARCHITECTURE, "sinusoids"}):
        raise ValueError(
            f"A pretrained model has its own {' and '.join(fixed)}. Leave that out, and name "
            "another model with `init`."
        )
    path = files.checkpoint_path(settings.init or "")
    if path.is_file() and checkpoints.read_stored(path, foreign=True).kind != "lora":
        raise ValueError(
            f"init is {settings.init}. Give a Hugging Face model, or an adapter that `train` "
            "wrote. To start from another adapter, first merge it into its model and save that."
        )
