"""One model in two forms: in TransformerLens, and our own quicker one while the two agree."""

from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from helpers import files, registry
from helpers.interop import hook_checks, logit_check
from helpers.interop.reference import Reference
from helpers.models.transformer import Config, Transformer, causal
from helpers.speed import fast
from helpers.speed.onednn import quicken
from helpers.storage import checkpoints, sealed
from helpers.storage.checkpoints import Info
from helpers.storage.sealed import checksum

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge

Reader = Reference | fast.Fast


def has_global_hook() -> bool:
    """torch has a function for this, but 2.6 does not."""
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return any(getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds)


class Model:
    """`model` is the only truth: however it is changed, every method and measurement follows it.

    Set `fast` to False to send all work through `model`, even while a fast path would be exact.
    """

    is_foreign = False  # whether `model` was built by someone else, so that its hooks are checked

    def __init__(
        self, net: Transformer | Config, info: Info | None = None, path: Path | None = None
    ) -> None:
        """Given a `Config` alone, a subclass makes `_net` when that is first needed."""
        if isinstance(net, Transformer):
            self._net = quicken(net.eval())
        self.config = net.config if isinstance(net, Transformer) else net
        self.info = info or {}
        self.path = path
        self.fast = True
        self._model: TransformerBridge | None = None
        self._as_loaded = self._digests()

    if not TYPE_CHECKING:  # or every misspelt name would pass for a member

        def __getattr__(self, name: str) -> Any:
            """For a member that only another kind of model has, the error says which kind."""
            if not hasattr(type(self), name) and (why := self._why_without(name)):
                raise AttributeError(why)
            return object.__getattribute__(self, name)  # to raise the usual error

    def _why_without(self, name: str) -> str | None:
        from helpers.models.planner import Planner

        if name in registry.MEMBERS:
            return f"{self!r} has no `{name}`, which is only for {registry.MEMBERS[name]}."
        of_a_planner = name == "encoder" or hasattr(Planner, name)
        if of_a_planner and not isinstance(self, Planner):
            return (
                f"This needs a planner, and a model from `helpers.fit` knows nothing of graphs, so "
                f"it has no `{name}`. Run its `.model`, with TransformerLens's hooks. For a "
                "planner, use `helpers.train` or `helpers.load('trees')`."
            )
        return None

    @property
    def _own_encoder(self) -> Any:
        """A planner has one."""
        return vars(self).get("encoder")

    def __repr__(self) -> str:
        shown = ("task", "layers", "heads", "width", "nodes", "edges", "attn_only", "norm")
        stored = self.config.stored()
        if not self._own_encoder:
            del stored["nodes"], stored["edges"]
        sizes = [f"{name}={stored[name]!r}" for name in shown if name in stored]
        return f"{'Planner' if self._own_encoder else 'Model'}({', '.join(sizes)})"

    @property
    def vocab(self) -> list[str]:
        return self.info["vocab"]

    @property
    def model(self) -> "TransformerBridge":
        """The model in TransformerLens. It takes text or bare tokens, at any graph size."""
        if self._model is None:
            from helpers.interop import bridge

            self._model = bridge.build(self._net, self._own_encoder, self.vocab)
            bridge.share_weights(self._model, self._net)
        return self._model

    @model.setter
    def model(self, model: "TransformerBridge") -> None:
        from helpers.interop import bridge

        if not isinstance(model, bridge.TransformerBridge):
            raise ValueError(f"Give a TransformerBridge, not a {type(model).__name__}.")
        if not bridge.reads_alike(model, self.config, len(self.vocab), self._own_encoder):
            raise ValueError(
                "That model has other tokens or positions than this planner's prompts. Make a "
                "planner of its own, with `helpers.load(model, vocab=..., task=...)`."
            )
        if model is not self._model:
            if is_foreign := not isinstance(model, bridge.Bridge):
                bridge.check_padding(model.eval())
            self.is_foreign = is_foreign
            self.config, self._model = bridge.resized(self.config, model), model
            self._net = quicken(Transformer.outline(self.config).eval())

    def weights(self) -> dict[str, Tensor]:
        """The model's present weights, by TransformerLens's names. They are not copies."""
        return dict((self._net if self._model is None else self._model).state_dict())

    def checksum(self) -> str:
        """Of the present weights."""
        if self._model is None:
            return checksum(self._net.parameters())
        from helpers.interop import bridge

        shared = bridge.share_weights(self._model, self._net)
        return checksum(self._net.parameters() if shared else bridge.tensors(self._model).values())

    @property
    def is_plain(self) -> bool:
        """Whether `model` provably computes what our own forward pass does, in fp32 on the CPU."""
        if has_global_hook():
            return False
        if self._model is not None:
            from helpers.interop import bridge

            unchanged = bridge.is_as_built(self._model)
            if not (unchanged and bridge.share_weights(self._model, self._net)):
                return False
        return all(w.is_cpu and w.dtype == torch.float32 for w in self._net.parameters())

    @property
    def is_edited(self) -> bool:
        """Whether its weights or parts are no longer those that its recipe and log describe."""
        if self._as_loaded is None or not self.is_plain:
            return True
        return self._as_loaded[0] != self._weights_digest()

    @property
    def is_as_stored(self) -> bool:
        """Whether this is still the model that was loaded, and its file still holds it."""
        return self.is_plain and self._as_loaded is not None and self._as_loaded == self._digests()

    def _digests(self) -> tuple[str, str | None] | None:
        if not self.info or not (weights := self._weights_digest()):
            return None
        has_file = self.path is not None and self.path.is_file()
        return weights, files.sha256(self.path) if self.path and has_file else None

    def _weights_digest(self) -> str | None:
        return None if self._net.embed.weight.is_meta else self.checksum()

    def reader(self, rows: int) -> Reader:
        """What one call, on so many rows, reads the model through.

        With gradients on it is the reference, so that they reach the model's own weights.
        """
        usual_mode = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        if self.fast and usual_mode and self.is_plain:
            return fast.Fast(self._net, rows)
        return Reference(self.model)

    @property
    def has_hooks(self) -> bool:
        from helpers.interop import bridge

        return bridge.has_hooks(self.model)

    def heads_at(self, hook: str) -> int:
        """With grouped queries, keys and values have fewer. A hook that it lacks is refused."""
        return hook_checks.heads(self.model, hook) if self.is_foreign else self.config.heads

    # Files and copies.

    def save(self, path: files.Location) -> None:
        """Write the model, as it is now, to a checkpoint that `helpers.load` opens.

        >>> helpers.load("trees").save("results/mine.safetensors")
        """
        target = files.checkpoint_path(path)
        files.protect_shipped(target)
        # An edited model no longer has the recipe or the curves of the run that it came from.
        self._write(target, {} if self.is_edited else self.info)

    def _write(self, path: Path, notes: Info) -> None:
        checkpoints.save(path, self._plain_copy(), notes, vocab=self.vocab)

    @torch.no_grad()
    def _plain_copy(self) -> Transformer:
        """The weights in fp32, checked to be all that there is to the model."""
        present = self.weights()
        weights = {name: w.float().cpu().clone() for name, w in present.items()}
        sealed.check_finite(weights)
        try:
            copy = Transformer.holding(self.config, weights)
        except ValueError as error:
            raise ValueError(f"This model is not of our architecture: {error}.") from None
        if not self.is_plain:
            rows = self._example()
            ours = Reference(self.model).forward(**rows).float().cpu()[rows["readable"]]
            theirs = copy(rows["tokens"], rows["position_ids"], causal(rows["readable"]))
            theirs = theirs[rows["readable"]]
            rounding = 0.1 if present["embed.weight"].element_size() < 4 else 1e-3
            if self.has_hooks or (ours - theirs).norm() > rounding * theirs.norm():
                raise ValueError(
                    "The model has hooks or changed parts, and a file holds only weights. Remove "
                    "them (`planner.model.reset_hooks()`), or make the change in the weights."
                )
        return quicken(copy.eval())

    def _example(self) -> dict[str, Tensor]:
        """Rows on which to compare two models."""
        tokens = logit_check.prompt(len(self.vocab), self.config.positions)
        positions = torch.arange(tokens.shape[1])[None]
        return {"tokens": tokens, "position_ids": positions, "readable": positions >= 0}

    def __getstate__(self) -> dict[str, object]:
        """Our own architecture is stored as its weights, and `model` is built again from them."""
        if self.is_foreign:
            from helpers.interop import bridge

            return vars(self) | {"_model": bridge.Pickled(self.model)}
        return vars(self) | {"_net": self._plain_copy(), "_model": None}

    def __copy__(self) -> Self:
        _ = self.model  # built first, or each would build a model of its own
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(deepcopy(vars(self), memo))
        return copy
