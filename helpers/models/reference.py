"""Reading a model through TransformerLens. Every fast path must agree with this."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers.models.batches import CHUNK, Batch
from helpers.models.transformer import Logits, Resid

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge

Hook = tuple[str, Callable[..., Tensor | None]]
Seen = dict[str, Tensor]  # activations by hook name
Positions = Int[Tensor, "row *picks"]
LOGITS = "logits"  # read like a hook's name


class Chunk(NamedTuple):
    """Rows that are run together. Only the positions from `begin` on are computed and hooked."""

    rows: Int[Tensor, " row"]
    batch: Batch
    begin: int = 0

    @property
    def window(self) -> slice:
        return slice(self.begin, len(self.batch.index))

    def of(self, other: Batch) -> "Chunk":
        """The same rows and window, of a batch that lines up with this chunk's own."""
        part = other[self.rows]
        return self._replace(batch=part.trimmed() if len(part.index) > self.window.stop else part)


class Zero(NamedTuple):
    """A hook that treats every position alike, so that an answer can be written token by token."""

    mask: Tensor

    def __call__(self, activation: Tensor, hook: object = None) -> Tensor:
        return activation.masked_fill(self.mask.to(activation.device), 0)


def in_order(batch: Batch) -> Iterator[Chunk]:
    """Whole rows, as they come."""
    for rows in torch.arange(len(batch)).split(CHUNK):
        yield Chunk(rows, batch[rows])


def picked(x: Float[Tensor, "row pos *rest"], at: Positions) -> Tensor:
    """Each row at its own positions."""
    return x[torch.arange(len(x)).view(-1, *[1] * (at.ndim - 1)), at]


def best_tokens(logits: Float[Tensor, "batch vocab"]) -> Int[Tensor, " batch"]:
    if logits.isnan().any():  # or the first token would pass for the model's answer
        raise ValueError(
            "The model's logits are NaN. Check its weights and hooks, or load it again."
        )
    return logits.argmax(-1).cpu()


class Reference:
    def __init__(self, model: "TransformerBridge") -> None:
        self.model = model

    def plan(self, batch: Batch, first: Int[Tensor, " batch"]) -> Iterator[Chunk]:
        """A user's hook may change any position, so none is left out."""
        return in_order(batch)

    @property
    def device(self) -> torch.device:
        return next(torch.nn.Module.parameters(self.model)).device

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        inputs = {"input": batch.tokens, "position_ids": batch.position_ids}
        if not batch.readable.all():
            inputs["attention_mask"] = batch.readable.long()
        return {name: tensor.to(self.device) for name, tensor in inputs.items()}

    def logits(self, batch: Batch, hooks: Sequence[Hook] = ()) -> Logits:
        with self.model.hooks(fwd_hooks=list(hooks)):
            return self.model(**self.inputs(batch))

    def read(
        self,
        chunk: Chunk,
        names: Collection[str],
        hooks: Sequence[Hook] = (),
        resume: tuple[int, Resid] | None = None,
        at: Positions | None = None,
    ) -> Seen:
        """The activations at some hook names.

        Args:
            resume: A layer, and the stream that enters it.
            at: Where the logits are wanted: by default, at each row's last token.
        """
        seen: Seen = {}

        def keep(name: str) -> Hook:
            return name, lambda activation, hook: seen.update({name: activation})

        if resume:
            hooks = [(f"blocks.{resume[0]}.hook_resid_pre", lambda _, hook: resume[1]), *hooks]
        logits = self.logits(chunk.batch, [*hooks, *(keep(n) for n in names if n != LOGITS)])
        seen[LOGITS] = picked(logits, chunk.batch.last if at is None else at)
        for name in set(names) - seen.keys():
            raise ValueError(f"The model never calls {name!r}. See `planner.model.hook_dict`.")
        return seen

    def generate(
        self, batch: Batch, most: int, hooks: Sequence[Hook] = ()
    ) -> Int[Tensor, "row step"]:
        """Greedy answers of up to `most` tokens."""
        for _ in range(most):
            batch = batch.extended(best_tokens(self.logits(batch, hooks)[:, -1]))
            answers = batch.tokens[:, batch.answer + 1 :]
            if not batch.encoder.goes_on(answers).all(1).any():
                break
        return answers
