"""The small models' side of the training loop: their weights, batches and measurements."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.data import DataLoader

from helpers import files
from helpers.limits import require_memory
from helpers.models import checkpoints
from helpers.models.checkpoints import Info
from helpers.models.transformer import Transformer
from helpers.tasks.curriculum import Reach
from helpers.training import monitor
from helpers.training.acceleration import Backprop
from helpers.training.packing import Packed, pack
from helpers.training.recipes import Recipe, Stage
from helpers.training.tied import Tied
from helpers.training.widening import widened

WORTH_COMPILING = 4e6  # of a stage's work; less would not repay the wait
TIED = "tied."  # prefix of the tied weights in a state, where they lie beside the optimiser's


def check_memory(recipe: Recipe, device: torch.device) -> None:
    weights = sum(weight.numel() for weight in Transformer.outline(recipe.config).parameters())
    rows = 6 if recipe.has_curriculum else max(stage.batch for stage in recipe.stages)
    tokens = recipe.config.positions + 2 * recipe.nodes
    activations = rows * tokens * recipe.layers * (20 * recipe.width + 2 * recipe.heads * tokens)
    # A weight is held with its gradient and momentum, and twice more while the state is written.
    size = 4 * (7 * weights + activations * (device.type == "cpu"))
    what = f"Training {weights / 1e6:,.0f} million weights"
    require_memory(size, what, "Lower width, layers, heads or nodes.")


def _fresh(recipe: Recipe) -> Transformer | Tied:
    if recipe.tied:
        return Tied.random(recipe.config, recipe.seed)
    if recipe.init:
        source, info = checkpoints.read_model(files.checkpoint_path(recipe.init))
        return widened(source, info["vocab"], recipe.config)
    return Transformer.random(recipe.config, recipe.seed, recipe.sinusoids, recipe.stage(0).layers)


def _resumed(recipe: Recipe, state: Path) -> Transformer | Tied:
    net, _, extras = checkpoints.read(state)
    if not recipe.tied:
        return net
    tied = Tied.random(recipe.config, recipe.seed)
    tied.load_state_dict({name: extras[TIED + name] for name in tied.state_dict()})
    return tied


class Small:
    """What the training loop needs of one of our own transformers: see `loop.Learner`."""

    def __init__(
        self, recipe: Recipe, state: Path | None, device: torch.device, bf16: bool
    ) -> None:
        self.recipe, self.device, self.bf16 = recipe, device, bf16
        self.net = (_resumed(recipe, state) if state else _fresh(recipe)).to(device)
        muon = recipe.optimiser == "muon"
        # A tied model's other matrices, which act on a few channels, are too small for Muon.
        self.matrices: list[Tensor] = [
            weight
            for name, weight in self.net.blocks.named_parameters()
            if muon and weight.ndim == 2 and (name.endswith("plain") or not recipe.tied)
        ]
        others = (w for w in self.net.parameters() if not any(w is m for m in self.matrices))
        self.rest: list[Tensor] = list(others)

    def __str__(self) -> str:
        return str(self._backprop)

    def batches(self, steps: range, reach: Callable[[], Reach]) -> Iterator[list[Packed]]:
        if self.device.type != "cuda" or self.recipe.has_curriculum or self.recipe.own_family:
            return (pack(self.recipe, step, reach()) for step in steps)
        # A GPU outruns one core's sampling.
        loader: DataLoader[int] = DataLoader(
            steps,  # type: ignore[arg-type]
            batch_size=None,
            collate_fn=partial(pack, self.recipe),
            num_workers=torch.get_num_threads(),
        )
        return iter(loader)

    def begin(self, stage: Stage, example: Sequence[Packed]) -> None:
        if isinstance(self.net, Transformer):
            self.net.in_use = stage.layers
        long = stage.steps * stage.work > WORTH_COMPILING or self.device.type == "cuda"
        speed_up = long and self.recipe.preset != "original" and not self.recipe.has_curriculum
        self._backprop = Backprop(self.net, self.bf16, example, speed_up)

    def backprop(self, groups: Sequence[Packed]) -> Float[Tensor, ""]:
        return self._backprop(groups).clone()

    def _ordinary(self) -> Transformer:
        if isinstance(self.net, Transformer):
            return self.net
        return deepcopy(self.net).cpu().untied().to(self.device)

    def measure(self, stage: Stage, reach: Reach) -> monitor.Entry:
        net = self._ordinary()
        entry = monitor.measure(net, self.recipe, stage)
        if self.recipe.has_curriculum:
            entry |= monitor.examine(net, self.recipe, reach, 2 * entry["n"])
        return entry

    def save(self, path: Path, notes: Info, optimiser: Mapping[str, Tensor] | None) -> None:
        net = self._ordinary()
        net.in_use = self.recipe.stage(notes["step"] - 1).layers
        if optimiser is not None and self.recipe.tied:
            optimiser = {**optimiser, **self.net.state_dict(prefix=TIED)}
        checkpoints.save(path, net, notes, optimiser)
