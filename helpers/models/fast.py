"""The fast paths: what `Reference` gives, computing only what can have changed.

No token of the edge list sees the query. So the list's keys and values are computed once and kept,
and an edit to the query reruns a few tokens instead of the whole prompt. `Planner.reader` is the
one switch, and chooses this only while the model is the plain one.
"""

import math
import re
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers.limits import free_memory, keep_freed_memory
from helpers.models import checkpoints
from helpers.models.batches import Batch
from helpers.models.reference import LAST, LOGITS, Chunk, Hook, best_tokens
from helpers.models.transformer import Resid, Transformer, as_bias, causal

KEPT_BYTES = 500e6  # of edge lists' keys and values, between calls and over all models
TOKENS, ROWS = 4800, 128  # at most so many are run at once, to stay in the CPU's cache
OVERHEAD = 200  # one more chunk costs about as much as so many tokens of padding
BAND = 8  # rows whose first wanted positions are this close are run together
KEYS_AND_VALUES = ("attn.hook_k", "attn.hook_v")
TAPS = re.compile(
    r"blocks\.(\d+)\.(hook_(resid_pre|resid_post|attn_out|mlp_out)"
    r"|attn\.hook_([qkvz]|pattern)|ln[12]\.hook_in)"
)
FINAL_NORM = "ln_final.hook_in"
Past = Float[Tensor, "layers_times_2 *batch head pos d_head"]  # each layer's keys, then its values

_kept: OrderedDict[tuple[str, bytes], Past] = OrderedDict()  # the least recently used come first


def knows(name: str, layers: int) -> bool:
    """Whether the fast path has this hook."""
    tap = TAPS.fullmatch(name)
    return int(tap[1]) < layers if tap else name in (LOGITS, LAST, FINAL_NORM)


def forget() -> None:
    """Free the keys and values that are kept between calls."""
    _kept.clear()


def _sizes(lengths: list[int]) -> list[int]:
    """How to cut rows of rising length into chunks, each of which is padded to its longest."""
    sizes, tokens = [0], 0
    for length in lengths:
        padded = (sizes[-1] + 1) * length
        if sizes[-1] and (sizes[-1] == ROWS or padded > min(TOKENS, tokens + length + OVERHEAD)):
            sizes.append(0)
            tokens = 0
        sizes[-1] += 1
        tokens += length
    return sizes


class Fast:
    """It serves one call, on about `rows` rows, during which the weights do not change."""

    def __init__(self, net: Transformer, rows: int) -> None:
        self.net, self.rows, self.layers = net, rows, net.config.layers
        keep_freed_memory()
        self.scratch = torch.empty(0)
        self.own: OrderedDict[tuple[str, bytes], Past] = OrderedDict()

    @cached_property
    def weights(self) -> str:
        return checkpoints.digest(self.net.state_dict(), self.net.config.heads)

    @cached_property
    def allowance(self) -> float:
        return min(KEPT_BYTES, free_memory() / 4)

    def plan(self, batch: Batch, first: Int[Tensor, " batch"]) -> Iterator[Chunk]:
        """Chunks of like rows, with little padding, that begin at or before each row's `first`."""
        first = first.clamp(max=batch.goal)
        bands = (batch.goal - first + BAND - 1) // BAND
        for band in bands.unique():
            rows = (bands == band).nonzero()[:, 0]
            rows = rows[batch.last[rows].argsort(stable=True)]
            begin = int(first[rows].min())
            for part in rows.split(_sizes((batch.last[rows] + 1 - begin).tolist())):
                yield Chunk(part, batch[part].trimmed(), begin)

    def read(
        self,
        chunk: Chunk,
        names: Collection[str],
        hooks: Sequence[Hook] = (),
        resume: tuple[int, Resid] | None = None,
    ) -> dict[str, Tensor]:
        """The activations at some hook names. `resume` gives the stream that enters a layer."""
        past = self._edge_lists(chunk.batch, resume[0] if resume else 0) if chunk.begin else None
        return self._run(chunk.batch, chunk.window, past, names, hooks, resume)

    def _run(
        self,
        batch: Batch,
        window: slice,
        past: Past | None,
        names: Collection[str],
        hooks: Sequence[Hook] = (),
        resume: tuple[int, Resid] | None = None,
    ) -> dict[str, Tensor]:
        """Run the positions in `window`. `past` has earlier keys and values, and takes theirs."""
        first, x = resume or (
            0,
            self.net.read_in(batch.tokens[:, window], batch.position_ids[:, window]),
        )
        readable = batch.readable[:, : window.stop]
        bias, padded = as_bias(causal(readable, window.start)), not readable[:, window].all()
        seen: dict[str, Tensor] = {}
        changes = defaultdict(list)
        for name, change in hooks:
            changes[name].append(change)

        def visit(name: str, activation: Tensor) -> Tensor:
            for change in changes[name]:
                changed = change(activation, None)
                activation = activation if changed is None else changed
            if name in names:
                seen[name] = activation
            return activation

        def tap(name: str, activation: Tensor) -> Tensor:
            if padded and name == "attn.hook_pattern":  # in TransformerLens, padding reads nothing
                activation = (
                    activation * readable[:, None, window.stop - activation.shape[2] :, None]
                )
            activation = visit(f"blocks.{layer}.{name}", activation)
            if past is None or name not in KEYS_AND_VALUES:
                return activation
            known = past[2 * layer + KEYS_AND_VALUES.index(name), :, :, : window.stop].transpose(
                1, 2
            )
            if torch.is_grad_enabled():  # autograd must not see a later layer write to `past`
                return torch.cat([known[:, : window.start], activation], 1)
            known[:, window] = activation
            return known

        skip = self._unread(batch, window, [*names, *changes])
        depth = max(int(m[1]) + 1 if (m := TAPS.fullmatch(n)) else self.layers for n in names)
        for layer in range(first, depth):
            x = self.net.blocks[layer](x, bias, skip if layer == self.layers - 1 else 0, tap)
        if depth == self.layers and x.shape[1]:
            x = visit(FINAL_NORM, x)
            if LOGITS in names:
                seen[LOGITS] = self.net.read_out(x)
            if LAST in names:
                last = batch.last - window.start - skip
                seen[LAST] = self.net.read_out(x[torch.arange(len(x)), last])
        return seen

    def _unread(self, batch: Batch, window: slice, names: Collection[str]) -> int:
        """How many of the window's positions the last layer's output can leave out."""
        top = f"blocks.{self.layers - 1}."
        inputs = [top + name for name in ("hook_resid_pre", "ln1.hook_in", *KEYS_AND_VALUES)]
        if any(n in (LOGITS, FINAL_NORM) or n.startswith(top) and n not in inputs for n in names):
            return 0
        return min(int(batch.last.min()), window.stop) - window.start

    def _room(self, rows: int, positions: int) -> Past:
        """Each use overwrites the last. Fresh memory of this size would cost more than the run."""
        config = self.net.config
        shape = 2 * self.layers, rows, config.heads, positions, config.d_head
        if len(self.scratch) < math.prod(shape):
            self.scratch = torch.empty(2 * math.prod(shape))  # pages cost nothing until used
        return self.scratch[: math.prod(shape)].view(shape)

    def _edge_lists(self, batch: Batch, first_layer: int) -> Past:
        """The lists' keys and values, with room for the query's. Each list is run only once."""
        listed = slice(0, batch.goal)
        described = torch.stack([batch.tokens, batch.position_ids, batch.real], 1)[..., listed]
        each = self._room(1, batch.goal).nbytes
        # A batch too large to keep would only push others out, so it gets a small store.
        # A large model gets one too, since proving its weights unchanged would take longer.
        fits = self.rows * each <= self.allowance and self.net.config.tokens is None
        keys = [(self.weights if fits else "", row.tobytes()) for row in described.int().numpy()]
        store, room = (_kept, self.allowance) if fits else (self.own, 2 * ROWS * each)

        missing = list({key: row for row, key in enumerate(keys) if key not in store}.values())
        top_values, at_once = f"blocks.{self.layers - 1}.attn.hook_v", TOKENS // batch.goal + 1
        for first in range(0, len(missing), at_once):
            rows = missing[first : first + at_once]
            new = self._room(len(rows), batch.goal)
            with torch.no_grad():
                self._run(batch[rows], listed, new, [top_values])
            store.update({keys[row]: new[:, index].clone() for index, row in enumerate(rows)})

        past, needed = self._room(len(batch), len(batch.index)), slice(2 * first_layer, None)
        for key, place in zip(keys, past[needed, :, :, listed].unbind(1), strict=True):
            place.copy_(store[key][needed])
            store.move_to_end(key)
        excess = sum(kept.nbytes for kept in store.values()) - room if missing else 0
        while excess > 0:
            excess -= store.popitem(last=False)[1].nbytes
        return past

    def generate(self, batch: Batch, most: int) -> Int[Tensor, "row step"]:
        """Greedy answers of up to `most` tokens."""
        return torch.cat([self._generate(part, most) for _, part in batch.chunks(ROWS)])

    def _generate(self, batch: Batch, most: int) -> Int[Tensor, "row step"]:
        answers = torch.zeros(len(batch), most, dtype=torch.long)
        rows, window = torch.arange(len(batch)), slice(0, len(batch.index))
        past, going = self._room(len(batch), window.stop + most), torch.ones_like(rows).bool()
        for step in range(most):
            answers[rows, step] = tokens = best_tokens(self._run(batch, window, past, [LAST])[LAST])
            going &= batch.encoder.goes_on(tokens)
            if not going.any():
                break
            batch, window = batch.extended(tokens), slice(window.stop, window.stop + 1)
            if going.sum() <= len(going) // 2:  # dropping finished rows takes a copy, so it waits
                batch, rows, past, going = batch[going], rows[going], past[:, going], going[going]
        return answers
