"""A model in training, as the loop sees it, and our own transformers as the first such."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor, nn

from helpers import files
from helpers.limits import require_memory
from helpers.models import checkpoints
from helpers.models.checkpoints import Info, Stored
from helpers.models.encoders import Encoder
from helpers.models.looped import Graphs, Looped, read_rows
from helpers.models.transformer import Block, Transformer
from helpers.tasks.catalogue import GRAPHS
from helpers.training.acceleration import Backprop, cuda_graph, place_name, side_by_side
from helpers.training.packing import Packed, SlotLogits
from helpers.training.presets import LOOPED, Stage
from helpers.training.recipes import Recipe, read_init
from helpers.training.widening import widened

WORTH_COMPILING = 4e6  # of a stage's work; less would not repay the wait


class Learner(ABC):
    """A model and its encoder. As text, it says how it is run."""

    def __init__(
        self, recipe: Recipe, net: nn.Module, encoder: Encoder, device: torch.device, bf16: bool
    ) -> None:
        self.recipe, self.encoder, self.device, self.bf16 = recipe, encoder, device, bf16
        self.mode = "eager"
        self._pool: ThreadPoolExecutor | None = None  # to run a step's groups side by side
        trained = {name: w for name, w in net.to(device).named_parameters() if w.requires_grad}
        muon = [name for name in trained if recipe.optimiser == "muon" and self._for_muon(name)]
        self.weights = list(trained.values())
        self.matrices: list[Tensor] = [trained[name] for name in muon]
        self.rest: list[Tensor] = [w for name, w in trained.items() if name not in muon]

    def __str__(self) -> str:
        return f"{self.mode} {'bf16' if self.bf16 else 'fp32'} on {place_name(self.device)}"

    @abstractmethod
    def _for_muon(self, name: str) -> bool:
        """Whether Muon trains this weight. AdamW trains the rest."""

    @abstractmethod
    def logits(self, group: Packed) -> SlotLogits:
        """For a group that is on the device."""

    @abstractmethod
    def save(self, path: Path, notes: Info, optimiser: Mapping[str, Tensor] | None) -> None: ...

    def begin(self, stage: Stage, example: Sequence[Packed]) -> None:  # noqa: B027
        """Get ready for a stage, whose batches are like the example."""

    def transformer(self) -> Transformer | None:
        """The model as one of ours, whose attention the monitor reads."""
        return None

    def backprop(self, groups: Sequence[Packed]) -> Float[Tensor, ""]:
        """Set the weights' gradients, and give the loss."""
        groups = [group.to(self.device) for group in groups]
        total_weight = sum(group.weights.sum() for group in groups)

        def of_group(group: Packed) -> tuple[Tensor, tuple[Tensor | None, ...]]:
            loss = group.loss(self.logits(group)) / total_weight
            return loss.detach(), torch.autograd.grad(loss, self.weights, allow_unused=True)

        spread = partial(side_by_side, self._pool) if self._pool and len(groups) > 1 else map
        losses, gradients = zip(*spread(of_group, groups), strict=True)
        for weight, parts in zip(self.weights, zip(*gradients, strict=True), strict=True):
            weight.grad = None if parts[0] is None else reduce(torch.add, parts)
        nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
        return torch.stack(losses).sum()


class SmallModel(Learner):
    """One of our transformers, all of whose weights are trained."""

    def __init__(
        self, recipe: Recipe, state: Stored | None, device: torch.device, bf16: bool
    ) -> None:
        self.net = self._make(recipe, state)
        super().__init__(recipe, self.net, recipe.config.encoder, device, bf16)
        self._forward: Callable[..., Tensor] = self.net
        self._replay: Backprop | None = None
        if device.type == "cpu":  # one for the whole run, since a thread keeps its kernels
            self._pool = ThreadPoolExecutor(torch.get_num_threads())

    def _make(self, recipe: Recipe, state: Stored | None) -> Transformer:
        if state:
            return Transformer.holding(recipe.config, state.weights)
        if recipe.init:
            start = checkpoints.read_stored(files.checkpoint_path(recipe.init))
            return widened(start.model(), start.info["vocab"], recipe.config)
        first_layers = recipe.stage(0).layers
        return Transformer.random(recipe.config, recipe.seed, recipe.sinusoids, first_layers)

    def _for_muon(self, name: str) -> bool:
        return name.startswith("blocks.") and self.net.get_parameter(name).ndim == 2

    def transformer(self) -> Transformer:
        return self.net

    def logits(self, group: Packed) -> SlotLogits:
        """Without gradients, which is how the model will be used, they are eager and in fp32."""
        training = torch.is_grad_enabled()
        forward, bf16 = self._forward if training else self.net, self.bf16 and training
        with torch.autocast(self.device.type, torch.bfloat16, bf16, cache_enabled=False):
            logits = forward(group.tokens, group.position_ids, group.visible(), group.skip)
        places = (group.columns - group.skip)[..., None].expand(-1, -1, logits.shape[-1])
        return logits.gather(1, places)

    def begin(self, stage: Stage, example: Sequence[Packed]) -> None:
        self.transformer().in_use = stage.layers
        self.mode, self._forward, self._replay = "eager", self.net, None
        if self.recipe.has_curriculum or self.recipe.preset == "original":
            return  # its shapes vary, or it is to run as the authors' did
        if self.device.type == "cuda":
            self.mode, self._replay = "CUDA graph", cuda_graph(self.backprop, example, self.net)
        elif self.device.type == "cpu" and stage.steps * stage.work > WORTH_COMPILING:
            self._compile(example)

    def _compile(self, example: Sequence[Packed]) -> None:
        """One block serves every layer, so it compiles in a fraction of the whole model's time."""
        try:
            self._forward = partial(self.net, run=torch.compile(Block.forward, dynamic=False))
            self.backprop(example)
            self.mode = "compiled"
        except Exception as error:  # a missing compiler surfaces as many kinds of error
            self._forward = self.net
            print(f"Compilation failed ({type(error).__name__}); falling back to {self}.")

    def backprop(self, groups: Sequence[Packed]) -> Float[Tensor, ""]:
        return self._replay(groups) if self._replay else super().backprop(groups)

    def save(self, path: Path, notes: Info, optimiser: Mapping[str, Tensor] | None) -> None:
        checkpoints.save(path, self.transformer(), notes, optimiser)


class LoopedModel(Learner):
    """The looped model, which is trained and saved with its weights tied."""

    def __init__(
        self, recipe: Recipe, state: Stored | None, device: torch.device, bf16: bool
    ) -> None:
        self.net = Looped.random(recipe.design, recipe.seed)
        if start := state or read_init(recipe.task, recipe.init):
            self.net.load_state_dict(start.weights)
        super().__init__(recipe, self.net, recipe.config.encoder, device, bf16)
        if device.type == "cpu":
            self._pool = ThreadPoolExecutor(torch.get_num_threads())

    def _for_muon(self, name: str) -> bool:
        """Its other matrices, which act on a few channels, are too small for Muon."""
        return name.endswith(".plain")

    def graphs(self, group: Packed) -> Graphs:
        rows = group.tokens, group.position_ids, group.columns
        return read_rows(*rows, self.recipe.config.encoder)

    def logits(self, group: Packed) -> SlotLogits:
        return self.net(self.graphs(group), self.recipe.nodes, group.loops, group.sharpness)

    def save(self, path: Path, notes: Info, optimiser: Mapping[str, Tensor] | None) -> None:
        size = self.recipe.nodes, self.recipe.edges
        if size >= (LOOPED["nodes"], LOOPED["edges"]):  # too large to expand unasked
            size = GRAPHS.nodes, GRAPHS.edges
        checkpoints.save_looped(path, self.net, *size, notes, optimiser)


def check_memory(recipe: Recipe, device: torch.device) -> None:
    """Refuse a small model that would not fit. A pretrained one has no layers in its recipe."""
    if not recipe.layers:
        return
    with torch.device("meta"):
        net = Looped(recipe.design) if recipe.looped else Transformer(recipe.config)
    weights = sum(weight.numel() for weight in net.parameters())
    rows = 6 if recipe.has_curriculum else max(stage.batch for stage in recipe.stages)
    tokens, width = recipe.config.positions + 2 * recipe.nodes, recipe.width
    if recipe.looped:  # it has a position for each edge and question, and a number for each label
        rows, tokens = 2, recipe.edges + recipe.nodes
        width += recipe.design.stream.channels * recipe.nodes
    activations = rows * tokens * recipe.layers * (20 * width + 2 * recipe.heads * tokens)
    # A weight is held with its gradient and momentum, and twice more while the state is written.
    size = 4 * (7 * weights + activations)
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
    what = f"Training {weights / 1e6:,.0f} million weights"
    require_memory(size, what, "Lower width, layers, heads or nodes.", free)
