"""Reading a model through TransformerLens. Every fast path must agree with this."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers.interop.middle import for_transformer_lens
from helpers.interop.precision import FiniteScores
from helpers.models.batches import CHUNK, Batch
from helpers.models.encoders import Ids, Mask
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

    def cut(self, whole: Tensor, is_pattern: bool = False) -> Tensor:
        """Its part of a tensor in an activation's shape. Axes of size 1 stay as they are."""
        wanted = [slice(None), self.window]
        if is_pattern:
            wanted = [slice(None), slice(None), self.window, slice(self.window.stop)]
        sizes = zip(wanted, whole.shape, strict=False)
        part = whole[tuple(index if size > 1 else slice(None) for index, size in sizes)]
        return part[self.rows] if len(part) > 1 else part

    def of(self, other: Batch) -> "Chunk":
        """The same rows and window, of a batch that lines up with this chunk's own."""
        part = other[self.rows]
        return self._replace(batch=part.trimmed() if len(part.index) > self.window.stop else part)


StepHooks = Callable[[Chunk], Sequence[Hook]]  # for the rows and positions that one step runs


@dataclass(frozen=True, eq=False)
class Zero:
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


def best_tokens(logits: Float[Tensor, "*batch vocab"]) -> Int[Tensor, " *batch"]:
    if logits.isnan().any():  # or the first token would pass for the model's answer
        raise ValueError(
            "The model's logits are NaN. Check its weights and hooks, or load it again."
        )
    return logits.argmax(-1).cpu()


class Reference:
    def __init__(self, model: "TransformerBridge") -> None:
        self.model = model

    @property
    def device(self) -> torch.device:
        return next(torch.nn.Module.parameters(self.model)).device

    def inputs(self, tokens: Ids, position_ids: Ids, readable: Mask) -> dict[str, Tensor]:
        inputs = {"input": tokens, "position_ids": position_ids}
        if not readable.all():
            inputs["attention_mask"] = readable.long()
        return {name: tensor.to(self.device) for name, tensor in inputs.items()}

    def finite_scores(self) -> AbstractContextManager:
        in_fp64 = next(torch.nn.Module.parameters(self.model)).dtype == torch.float64
        return FiniteScores() if in_fp64 else nullcontext()

    def forward(self, tokens: Ids, position_ids: Ids, readable: Mask) -> Logits:
        with self.finite_scores():
            return self.model(**self.inputs(tokens, position_ids, readable))

    def logits(self, batch: Batch, hooks: Sequence[Hook] = ()) -> Logits:
        with self.model.hooks(fwd_hooks=for_transformer_lens(hooks)):
            return self.forward(batch.tokens, batch.position_ids, batch.readable)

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
        self, batch: Batch, most: int, hooks: StepHooks = lambda chunk: ()
    ) -> Int[Tensor, "row step"]:
        """Greedy answers of up to `most` tokens."""
        answers = torch.zeros(len(batch), most, dtype=torch.long)
        rows = torch.arange(len(batch))  # those that are still writing
        for step in range(most):
            tokens = best_tokens(self.logits(batch, hooks(Chunk(rows, batch)))[:, -1])
            answers[rows, step] = tokens
            going = batch.encoder.goes_on(tokens)
            if not going.any():
                break
            batch, rows = batch.extended(tokens)[going], rows[going]
        return answers
