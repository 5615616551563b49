"""The recipe of the task `graphs`. docs/training.md gives the reasons."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from random import Random

import torch
from torch import Tensor

from helpers.inputs.arguments import choose
from helpers.inputs.formats import EDGE_LIST
from helpers.inputs.recipes import graph_size, model_config, read_init, with_settings
from helpers.inputs.settings import Settings
from helpers.models.encoders import Encoder
from helpers.models.transformer import Config
from helpers.speed import acceleration
from helpers.storage.checkpoints import Info, Stored
from helpers.studies.depth import curriculum
from helpers.studies.depth.curriculum import Reach
from helpers.studies.depth.queries import hard_forks
from helpers.studies.depth.recipe import CurriculumRecipe, FinalStage, full_size
from helpers.studies.looped.model import MAX_LOOPS, Design, Graphs, Looped, read_rows
from helpers.studies.looped.stored import read_looped, save_looped
from helpers.studies.looped.task import GRAPHS
from helpers.tasks.catalogue import Task
from helpers.training.batches import Mix
from helpers.training.learner import Learner
from helpers.training.presets import ORIGINAL, SMOKE, Schedule
from helpers.training.rows import Packed, SlotLogits

# The looped model's own sizes. Its `width` is the plain part of the stream.
LOOPED = {"layers": 18, "heads": 6, "width": 32, "nodes": 128, "edges": 256}
# `full` has room for its last stages' largest graphs, and more loops, for goals beyond training.
FULL_LOOPED = LOOPED | {"layers": 22, "nodes": 208, "edges": 416}
SCHEDULES: dict[str, Schedule] = {
    "smoke": SMOKE,
    "quick": ([(700, 4, 0.8), (100, 4, 0.6)], 0.125),
    "full": ([(700, 4, 0.8), (5000, 8, 0.6), (700, 6, 0.3), (400, 6, 0.15), (100, 6, 0.03)], 0.6),
    "original": ORIGINAL,
}
MIX = Mix(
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
    orders={"shuffled": 0.6, "backward": 0.14, "forward": 0.14, "by source": 0.12},
    queries=hard_forks,
    plain_weight=0.15,
)
GROUP_TOKENS = 640
FIRST_RATE, LATER_RATE = 5e-3, 1e-3  # the first would undo what a trained looped model has learnt
JOINING = 600  # steps
ARMS = ("two arms", "stars")
# By kind of graph, the range of a factor on the loop's attention scores. See `blurred`.
BLUR = dict.fromkeys(ARMS, (0.35, 0.9)) | {"large": (0.7, 1), "corridors": (0.7, 1)}
# In a final stage, these get the most loops, and are sharpened too.
SHARPENED = (*BLUR, "crowded", "throng")
SPARE_LOOPS = {"arms": 0, "rivals": 4, "corridors": 4}  # in exams, beyond what doubling needs


@dataclass(frozen=True)
class LoopedStage(FinalStage):
    all_loops: tuple[str, ...] = ()  # kinds of graph that always get the most loops


FINAL_STAGES = (
    LoopedStage({"crowded": 0.45}),
    LoopedStage({"crowded": 0.1, "throng": 0.2, "hubs": 0.12}),
    # New loops make a path stop short of its goal, most of all in a `dag`.
    LoopedStage({"throng": 0.15, "hubs": 0.08, "dag": 0.4}, all_loops=("dag",)),
)


@dataclass(frozen=True)
class LoopedRows(Packed):
    loops: int | None = None  # if not the model's usual number
    sharpness: float = 1  # what its loop's attention scores are multiplied by


class LoopedModel(Learner):
    """The looped model, which is trained and saved with its weights tied."""

    recipe: "LoopedRecipe"

    def __init__(self, recipe: "LoopedRecipe", state: Stored | None, device: torch.device) -> None:
        self.net = Looped.random(recipe.design, recipe.seed)
        if start := state or read_init(recipe.init):
            self.net.load_state_dict(start.weights)
        super().__init__(recipe, self.net, device, bf16=False)
        self.each_group = acceleration.side_by_side(device)

    def _for_muon(self, name: str) -> bool:
        """Its other matrices, which act on a few channels, are too small for Muon."""
        return name.endswith(".plain")

    def graphs(self, group: Packed) -> Graphs:
        return read_rows(
            group.tokens, group.position_ids, group.columns, self.recipe.config.encoder
        )

    def logits(self, group: Packed) -> SlotLogits:
        how = (group.loops, group.sharpness) if isinstance(group, LoopedRows) else ()
        return self.net(self.graphs(group), self.recipe.config.nodes, *how)

    def save(self, path: Path, notes: Info, optimiser: Mapping[str, Tensor] | None) -> None:
        size = self.recipe.config.nodes, self.recipe.config.edges
        if size >= (LOOPED["nodes"], LOOPED["edges"]):  # too large to expand unasked
            size = GRAPHS.nodes, GRAPHS.edges
        save_looped(path, self.net, *size, notes, optimiser)


@dataclass(frozen=True, kw_only=True)
class LoopedRecipe(CurriculumRecipe):
    looped: bool = True

    @property
    def design(self) -> Design:
        """Its first and last blocks are two of its `layers`."""
        return Design(self.config.width, self.config.heads, self.config.layers - 2)

    @property
    def may_use_bf16(self) -> bool:
        return False

    def check_memory(self, device: torch.device) -> None:
        config, design = self.config, self.design
        with torch.device("meta"):
            weights = sum(weight.numel() for weight in Looped(design).parameters())
        # It has a position for each edge and question, and a number for each label.
        tokens = config.edges + config.nodes
        width = config.width + design.stream.channels * config.nodes
        per_token = config.layers * (20 * width + 2 * config.heads * tokens)
        acceleration.require_room(weights, 2 * tokens * per_token, device)

    def learner(self, state: Stored | None, device: torch.device, bf16: bool) -> Learner:
        return LoopedModel(self, state, device)

    def joined(self, step: int) -> float:
        """How far other graphs have joined the arms, on which the loop first learns to double.

        Were they to join at once, it would lose that.
        """
        if not (self.grow and self.stages[1:]):
            return 1
        return min(1, max(0, step - self.stages[0].steps) / JOINING)

    def blurred(self, step: int) -> float:
        """How far the loop's attention is blurred, which begins in the second half of a long run.

        A long list spreads attention thin, and a search that is not used to that fades out.
        """
        begins = max(self.main_steps // 2, self.stages[0].steps + JOINING)
        return min(1, max(0, step - begins) / JOINING)

    def most_loops(self, step: int) -> int:
        """Loops beyond the usual number are slow, so they wait for the last final stage, if any."""
        is_last = self.final_at(step) == len(self.final_stages)
        return (self.config.layers if is_last else min(LOOPED["layers"], self.config.layers)) - 2

    def shares(self, step: int) -> dict[str, float]:
        joined = self.joined(step)
        shares = {n: s * (1 if n in ARMS else joined) for n, s in super().shares(step).items()}
        return {name: share for name, share in shares.items() if share} or self.mix.families

    def _loops(self, rng: Random, step: int, name: str, farthest: int) -> int:
        """On arms, often barely enough for doubling, so that slower searches fail. Else, spares."""
        doubling, joined = farthest.bit_length(), self.joined(step)
        if name in ARMS and rng.random() >= joined / 2:
            # Other graphs wear the doubling down, so the arms get stricter as those join.
            return max(1, doubling + rng.randint(-1, 2 - round(2 * joined)))
        return self.most_loops(step) if rng.random() < 0.2 else doubling + rng.randint(2, 6)

    def group(self, rng: Random, encoder: Encoder, step: int, reach: Reach, name: str) -> Packed:
        lines = self.lines(rng, encoder, step, reach, name)
        farthest = max(query.distance for line in lines for query in line.queries)
        most, final = self.most_loops(step), self.final_at(step)
        loops, sharpness = min(most, self._loops(rng, step, name, farthest)), 1.0
        if final and name in SHARPENED:
            sharpness = 2 ** rng.uniform(-1.2, 0.8)
            loops = loops if name in ARMS and rng.random() < 0.5 else most
        elif final and name in self.final_stages[final - 1].all_loops:  # type: ignore[attr-defined]
            loops = most
        elif name in BLUR and (blurred := self.blurred(step)):
            sharpness -= blurred * (1 - rng.uniform(*BLUR[name]))
        return LoopedRows(**vars(self.stacked(encoder, lines)), loops=loops, sharpness=sharpness)

    def for_exam(self, group: Packed, name: str, length: int) -> Packed:
        loops = min(length.bit_length() + SPARE_LOOPS[name], self.design.loops)
        return LoopedRows(**vars(group), loops=loops)


def recipe_for(task: Task, preset: str, settings: Settings, begun: Info | None) -> CurriculumRecipe:
    """For the looped model; or for an ordinary one, if it is `init` or the looped cannot serve."""
    choose("preset", preset, SCHEDULES)
    start = read_init(settings.init)
    if begun:
        looped = begun["recipe"].get("looped", False)
    elif settings.init:
        looped = bool(start and start.kind == "looped")
    else:  # only in the paper's format does the looped model know a token's role
        looped = preset != "original" and settings.format in (None, EDGE_LIST)
        looped &= not settings.attn_only and settings.norm is not False
    if looped:
        config = _looped_size(preset, settings, start, begun)
    else:
        config = model_config(task, settings, begun, width=192)
    grow = begun["recipe"]["grow"] if begun else preset != "original" and _grows(settings, start)

    recipe = (LoopedRecipe if looped else CurriculumRecipe)(
        config=config,
        preset=preset,
        stages=full_size(SCHEDULES[preset], config.layers, config.nodes),
        cooldown=SCHEDULES[preset][1],
        learning_rate=LATER_RATE if looped and settings.init else FIRST_RATE,
        warmup=50,
        weight_decay=0.02,
        mix=MIX,
        grow=grow if settings.grow is None else settings.grow,
        first_reach={"arms": 3, "rivals": 2, "corridors": 4},
        final_stages=FINAL_STAGES if preset == "full" else (),
        group_tokens=GROUP_TOKENS,
        round_to=1 if looped else 16,
    )
    if begun and begun["recipe"]["learning_rate"] == FIRST_RATE:  # as it was by default, then
        recipe = replace(recipe, learning_rate=FIRST_RATE)
    return with_settings(recipe, settings, [*task.families, *["maze"] * looped])


def _looped_size(
    preset: str, settings: Settings, start: Stored | None, begun: Info | None
) -> Config:
    """Its weights do not depend on the nodes and edges, nor on the number of layers."""
    if settings.format not in (None, EDGE_LIST) or settings.attn_only or settings.norm is False:
        raise ValueError("init is a looped model. Leave out format, attn_only and norm.")
    if settings.sinusoids is False:
        raise ValueError("The looped model has no position embedding. Leave out sinusoids.")
    usual, given = dict(FULL_LOOPED if preset == "full" else LOOPED), settings.given()
    if begun:
        usual |= {name: begun["recipe"][name] for name in ("layers", "heads", "width")}
    elif start:
        plain, heads, loops = astuple(read_looped(start).design)
        usual |= {"layers": loops + 2, "heads": heads, "width": plain}
        if (settings.heads or heads, settings.width or plain) != (heads, plain):
            raise ValueError(f"init has {heads} heads and a width of {plain}. Leave those out.")
    if given.keys() & {"nodes", "edges", "family"}:  # then they are as for any other model
        usual["nodes"], usual["edges"] = graph_size(GRAPHS, settings)
    sizes = {name: getattr(settings, name) or value for name, value in usual.items()}
    if not 2 <= sizes["layers"] <= MAX_LOOPS + 2:
        raise ValueError(
            f"layers is {settings.layers}. The looped model has a first block, a last block and up "
            f"to {MAX_LOOPS} loops between them, so choose from 2 to {MAX_LOOPS + 2}."
        )
    return Config(GRAPHS.name, **sizes)  # type: ignore[arg-type]


def _grows(settings: Settings, start: Stored | None) -> bool:
    """One family alone would never pass the exams on stars, and `start` may have passed them."""
    log = start.info["log"] if start else []
    reach = log[-1].get("reach", {}) if log else {}
    longest = curriculum.longest(GRAPHS.nodes, GRAPHS.edges)
    passed = all(reach.get(name, 0) >= longest[name] for name in ("arms", "rivals"))
    return settings.family is None and not passed
