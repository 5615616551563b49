"""A recipe: all that decides what a run learns. Each task adds its batches and its measurement."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar, NamedTuple

import torch

from helpers.models.transformer import Config
from helpers.speed import acceleration
from helpers.storage.checkpoints import Info, Stored
from helpers.training.learner import Learner, SmallModel
from helpers.training.rows import Packed

Entry = dict[str, Any]  # of a training log, as docs/formats.md describes it


class Stage(NamedTuple):
    steps: int
    layers: tuple[int, ...]  # those in use
    nodes: int
    batch: int  # graphs a step, or groups of them
    rate: float = 1.0  # times the recipe's learning rate

    @property
    def work(self) -> int:
        """In proportion to the time that a step takes."""
        return max(1, len(self.layers)) * self.nodes * self.batch


@dataclass(frozen=True, kw_only=True)
class Recipe(ABC):
    config: Config
    preset: str
    stages: tuple[Stage, ...]
    cooldown: float  # the share of steps over which the rate falls to zero
    seed: int = 0
    learning_rate: float = 3e-3
    warmup: int = 100  # steps
    weight_decay: float = 0.01  # under Muon; AdamW always has 0.01
    optimiser: str = "muon"
    sinusoids: bool = True  # as the position embedding's first value
    init: str | None = None  # a checkpoint to train on from

    # Steps between measurements, and so between saves: few at first, while the circuit forms.
    LOG_EVERY: ClassVar[dict[int, int]] = {3000: 100, 9000: 250, 10**9: 500}  # by the last step

    @abstractmethod
    def batches(self, learner: Learner, first: int, log: list[Entry]) -> Iterator[list[Packed]]:
        """Each step's groups of rows. They depend on the step and the log alone, so runs resume."""

    @abstractmethod
    def measure(self, learner: Learner, stage: Stage, log: list[Entry]) -> Entry:
        """Scores on held-out problems, for the log."""

    def check_memory(self, device: torch.device) -> None:
        """Refuse a run that would not fit, before any file is made."""
        acceleration.check_memory(self.config, self.stages, device)

    def learner(self, state: Stored | None, device: torch.device, bf16: bool) -> Learner:
        """The model as it begins, or as it was in an unfinished run's `state`."""
        return SmallModel(self, state, device, bf16)

    def count(self, groups: Sequence[Packed]) -> dict[str, int]:
        """What the log keeps a total of."""
        return {"queries": sum(group.queries for group in groups)}

    @property
    def may_use_bf16(self) -> bool:
        return self.preset != "original"

    @property
    def has_one_shape(self) -> bool:
        """Whether a stage's batches are all of one shape, for which a step can be compiled."""
        return False

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    def stage(self, step: int) -> Stage:
        for stage in self.stages:
            if (step := step - stage.steps) < 0:
                return stage
        return self.stages[-1]

    def rate(self, step: int) -> float:
        warm = (step + 1) / max(1, self.warmup)
        return self.learning_rate * self.stage(step).rate * min(1, warm, self.cooled(step))

    def cooled(self, step: int) -> float:
        return (self.steps - step) / (self.cooldown * self.steps) if self.cooldown else 1

    def log_interval(self, step: int) -> int:
        usual = next(every for last, every in self.LOG_EVERY.items() if step <= last)
        return 4 if self.preset == "smoke" else usual

    def stored(self) -> Info:
        """As a checkpoint holds it: one level of plain data."""
        plain = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "config"}
        return dict(json.loads(json.dumps(self.config.stored() | plain, default=asdict)))

    def upgraded(self, stored: Info) -> Info:
        """A stored recipe, with the settings that its release had and did not write down."""
        return stored
