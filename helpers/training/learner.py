"""A model in training: its logits for some rows, and the gradient of their loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, reduce
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor, nn

from helpers.interop.widening import from_init
from helpers.models.encoders import Encoder
from helpers.models.transformer import Transformer
from helpers.speed import acceleration
from helpers.speed.onednn import quicken
from helpers.storage import checkpoints
from helpers.storage.checkpoints import Info, Stored
from helpers.training.rows import Packed, SlotLogits

if TYPE_CHECKING:
    from helpers.training.recipe import Recipe, Stage


class Learner(ABC):
    """As text, it says how it is run."""

    def __init__(self, recipe: "Recipe", net: nn.Module, device: torch.device, bf16: bool) -> None:
        self.recipe = recipe
        self.device = device
        self.bf16 = bf16
        self.mode = "eager"
        self.each_group: Callable[..., Iterable] = map  # or a quicker way to run a step's groups
        trained = {name: w for name, w in net.to(device).named_parameters() if w.requires_grad}
        muon = [name for name in trained if recipe.optimiser == "muon" and self._for_muon(name)]
        self.weights = list(trained.values())
        self.matrices: list[Tensor] = [trained[name] for name in muon]
        self.rest: list[Tensor] = [w for name, w in trained.items() if name not in muon]

    def __str__(self) -> str:
        precision = "bf16" if self.bf16 else "fp32"
        return f"{self.mode} {precision} on {acceleration.place_name(self.device)}"

    @cached_property
    def encoder(self) -> Encoder:
        return self.recipe.config.encoder

    @abstractmethod
    def _for_muon(self, name: str) -> bool:
        """Whether Muon trains this weight. AdamW trains the rest."""

    def logits(self, group: Packed) -> SlotLogits:
        """For a group that is on the device. A learner with a `backprop` of its own needs none."""
        raise NotImplementedError

    @abstractmethod
    def save(self, path: Path, notes: Info, optimiser: Mapping[str, Tensor] | None) -> None: ...

    def begin(self, stage: "Stage", example: Sequence[Packed]) -> None:  # noqa: B027
        """Get ready for a stage, whose batches are like the example."""

    def transformer(self) -> Transformer | None:
        """The model, if the monitor can read its attention."""
        return None

    def backprop(self, groups: Sequence[Packed]) -> Float[Tensor, ""]:
        """Set the weights' gradients, and give the loss."""
        groups = [group.to(self.device) for group in groups]
        total_weight = sum(group.weights.sum() for group in groups)

        def of_group(group: Packed) -> tuple[Tensor, tuple[Tensor | None, ...]]:
            loss = group.loss(self.logits(group)) / total_weight
            return loss.detach(), torch.autograd.grad(loss, self.weights, allow_unused=True)

        losses, gradients = zip(*self.each_group(of_group, groups), strict=True)
        for weight, parts in zip(self.weights, zip(*gradients, strict=True), strict=True):
            weight.grad = None if parts[0] is None else reduce(torch.add, parts)
        nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
        return torch.stack(losses).sum()


class SmallModel(Learner):
    """One of our transformers, all of whose weights are trained."""

    def __init__(
        self, recipe: "Recipe", state: Stored | None, device: torch.device, bf16: bool
    ) -> None:
        config = recipe.config
        if state:
            net = Transformer.holding(config, state.weights)
        elif recipe.init:
            net = from_init(recipe.init, config)
        else:
            net = Transformer.random(config, recipe.seed, recipe.sinusoids, recipe.stage(0).layers)
        self.net = quicken(net)
        super().__init__(recipe, net, device, bf16)
        self.each_group = acceleration.side_by_side(device)
        self.vocab: list[str] | None = None  # if it is not the encoder's
        # `begin` may put quicker ones in their place.
        self.forward: Callable[..., Tensor] = net
        self.replay: acceleration.Backprop | None = None

    def _for_muon(self, name: str) -> bool:
        return name.startswith("blocks.") and self.net.get_parameter(name).ndim == 2

    def transformer(self) -> Transformer:
        return self.net

    def logits(self, group: Packed) -> SlotLogits:
        """Without gradients, which is how the model will be used, they are eager and in fp32."""
        training = torch.is_grad_enabled()
        forward = self.forward if training else self.net
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16 and training, False):
            logits = forward(group.tokens, group.position_ids, group.visible(), group.skip)
        places = (group.columns - group.skip)[..., None].expand(-1, -1, logits.shape[-1])
        return logits.gather(1, places)

    def begin(self, stage: "Stage", example: Sequence[Packed]) -> None:
        self.net.in_use = stage.layers
        self.mode, self.forward, self.replay = "eager", self.net, None
        if self.recipe.has_one_shape:
            acceleration.specialise(self, stage, example)

    def backprop(self, groups: Sequence[Packed]) -> Float[Tensor, ""]:
        return self.replay(groups) if self.replay else super().backprop(groups)

    def save(self, path: Path, notes: Info, optimiser: Mapping[str, Tensor] | None) -> None:
        checkpoints.save(path, self.net, notes, optimiser, self.vocab)
