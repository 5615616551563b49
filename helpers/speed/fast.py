"""The fast paths: what `Reference` gives, computing only what can have changed.

No token of the edge list sees the query. So the list's keys and values are computed once and kept,
and an edit to the query reruns a few tokens instead of the whole prompt. `Planner.reader` is the
one switch, and chooses this only while the model is the plain one.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from helpers.inputs.limits import free_memory
from helpers.interop.reference import (
    LOGITS,
    Chunk,
    Hook,
    Positions,
    Seen,
    StepHooks,
    best_tokens,
    picked,
)
from helpers.models.batches import Batch
from helpers.models.transformer import FINAL_NORM, NEURONS, PATTERN, Resid, Transformer, causal
from helpers.storage.sealed import checksum

KEPT_BYTES = 1.5e9  # of edge lists' keys and values, between calls and over all models
TOKENS, ROWS = 4800, 128  # at most so many are run at once, to stay in the CPU's cache
OVERHEAD = 200  # one more chunk costs about as much as so many tokens of padding
BAND = 4  # rows whose first wanted positions are this close count as alike
KEYS_AND_VALUES = ("attn.hook_k", "attn.hook_v")
Past = Float[Tensor, "layers_times_2 *batch head pos d_head"]  # each layer's keys, then its values
Key = tuple[str, bytes]  # the model, and the edge list

_kept: OrderedDict[Key, Past] = OrderedDict()  # the least recently used come first


class _AllRead(Exception):
    """Ends a forward pass as soon as all that was asked for has been seen."""


def forget() -> None:
    """Free the keys and values that are kept between calls."""
    _kept.clear()


def _sizes(windows: list[tuple[int, int]]) -> list[int]:
    """How to cut rows into chunks, each of which runs every position that one of its rows needs."""
    sizes, needed, (begin, end) = [0], 0, windows[0]
    for first, stop in windows:
        begin, end = min(begin, first), max(end, stop)
        padded, needed = (sizes[-1] + 1) * (end - begin), needed + stop - first
        if sizes[-1] and (sizes[-1] == ROWS or padded > min(TOKENS, needed + OVERHEAD)):
            sizes.append(0)
            needed, begin, end = stop - first, first, stop
        sizes[-1] += 1
    return sizes


class Fast:
    """It serves one call, on about `rows` rows, during which the weights do not change."""

    def __init__(self, net: Transformer, rows: int) -> None:
        self.net, self.rows, self.layers = net, rows, net.config.layers
        self.scratch = torch.empty(0)
        self.in_scratch: tuple[object, range] = None, range(0)  # whose past it holds, by layer
        self.own: OrderedDict[Key, Past] = OrderedDict()
        self.past_index = {
            f"blocks.{layer}.{name}": 2 * layer + kind
            for layer in range(self.layers)
            for kind, name in enumerate(KEYS_AND_VALUES)
        }

    @cached_property
    def weights(self) -> str:
        return f"{checksum(self.net.parameters())} {self.net.config.stored()}"

    @cached_property
    def allowance(self) -> float:
        return min(KEPT_BYTES, free_memory() / 4)

    def has_run(self, batch: Batch) -> Bool[Tensor, " batch"]:
        """Whether each row's edge list is kept, so that the row can start anywhere for nothing."""
        return torch.tensor(
            [len(_kept.get(key, ())) == 2 * self.layers for key in self._keys(batch)]
        )

    def plan(self, batch: Batch, first: Int[Tensor, " batch"]) -> Iterator[Chunk]:
        """Chunks of like rows, with little padding, that begin at or before each row's `first`."""
        first = first.clamp(max=batch.list_end)
        band = (batch.list_end - first + BAND - 1) // BAND
        rows = (band * len(batch.index) + batch.last).argsort(stable=True)
        windows = torch.stack([first, batch.last + 1], 1)[rows]
        for part in rows.split(_sizes(windows.tolist())):
            yield Chunk(part, batch[part].trimmed(), int(first[part].min()))

    def read(
        self,
        chunk: Chunk,
        names: Collection[str],
        hooks: Sequence[Hook] = (),
        resume: tuple[int, Resid] | None = None,
        at: Positions | None = None,
    ) -> Seen:
        """As `Reference.read`, for the positions in the chunk's window."""
        batch, past = chunk.batch, None
        untouched = LOGITS in names and not (chunk.begin or hooks or resume)
        if chunk.begin:
            past = self._edge_lists(chunk, range(resume[0] if resume else 0, self._depth(names)))
        elif untouched:  # this run gives the lists' keys and values for nothing
            past = self._room(len(batch), len(batch.index))
        seen = self._run(batch, chunk.window, past, names, hooks, resume, at)
        if untouched and past is not None:
            self._keep(self._keys(batch), past[:, :, :, : batch.list_end])
        return seen

    def _run(
        self,
        batch: Batch,
        window: slice,
        past: Past | None,
        names: Collection[str],
        hooks: Sequence[Hook] = (),
        resume: tuple[int, Resid] | None = None,
        at: Positions | None = None,
    ) -> Seen:
        """Run the positions in `window`. `past` has earlier keys and values, and takes theirs."""
        readable, at = batch.readable[:, : window.stop], batch.last if at is None else at
        padded, names, changes = not readable[:, window].all(), set(names), defaultdict(list)
        for name, change in hooks:
            changes[name].append(change)
        skip = int(at.min()) - window.start if self._only_logits([*names, *changes]) else 0
        seen: Seen = {}

        def tap(name: str, activation: Tensor) -> Tensor:
            if padded and name.endswith("hook_pattern"):  # as in TransformerLens, padding
                activation = activation * readable[:, None, -activation.shape[2] :, None]
            if padded and name.endswith("hook_z"):  # reads nothing
                activation = activation * readable[:, -activation.shape[1] :, None, None]
            for change in changes.get(name, ()):
                changed = change(activation, None)
                activation = activation if changed is None else changed
            if name in names:
                seen[name] = activation
            if past is not None and name in self.past_index:
                activation = _after_past(past[self.past_index[name]], activation, window)
            if len(seen) == len(names):
                raise _AllRead
            if name == FINAL_NORM:
                return picked(activation, at - window.start - skip)
            return activation

        inputs = batch.tokens[:, window], batch.position_ids[:, window]
        visible, wanted = causal(readable, window.start), {*names, *changes}
        unseen = {
            layer: [name for name in (PATTERN, NEURONS) if f"blocks.{layer}.{name}" not in wanted]
            for layer in range(self.layers)
        }
        with suppress(_AllRead):
            seen[LOGITS] = self.net(*inputs, visible, skip, tap=tap, resume=resume, unseen=unseen)
        return seen

    def _depth(self, names: Collection[str]) -> int:
        """How many layers it takes to reach these hooks."""
        return max(
            int(n.split(".")[1]) + 1 if n.startswith("blocks") else self.layers for n in names
        )

    def _only_logits(self, names: Collection[str]) -> bool:
        """Whether the last layer need be finished only where the logits are read."""
        top = f"blocks.{self.layers - 1}."
        inputs = [top + name for name in ("hook_resid_pre", "ln1.hook_in", *KEYS_AND_VALUES)]
        return not any(n == FINAL_NORM or n.startswith(top) and n not in inputs for n in names)

    def _room(self, rows: int, positions: int) -> Past:
        """Each use overwrites the last. Fresh memory of this size would cost more than the run."""
        config = self.net.config
        shape = 2 * self.layers, rows, config.heads, positions, config.d_head
        self.in_scratch = None, range(0)
        if len(self.scratch) < math.prod(shape):
            self.scratch = torch.empty(2 * math.prod(shape))  # pages cost nothing until used
        return self.scratch[: math.prod(shape)].view(shape)

    def _keys(self, batch: Batch) -> list[Key]:
        described = torch.stack([batch.tokens, batch.position_ids, batch.real], 1)
        lists = described[..., : batch.list_end].int().numpy()
        return [(self.weights, row.tobytes()) for row in lists]

    def _store(self, positions: int) -> tuple[OrderedDict[Key, Past], float]:
        """With its size. A batch too large to keep would push others out, so it has its own."""
        each = 4 * 2 * self.layers * self.net.config.heads * self.net.config.d_head * positions
        fits = self.rows * each <= self.allowance
        return (_kept, self.allowance) if fits else (self.own, min(2 * ROWS * each, self.allowance))

    def _keep(self, keys: list[Key], lists: Past) -> None:
        store, room = self._store(lists.shape[3])
        for row, key in enumerate(keys):
            kept = store.pop(key, lists[:0])
            store[key] = kept if len(kept) >= len(lists) else lists[:, row].clone()
        excess = sum(kept.nbytes for kept in store.values()) - room
        while excess > 0:
            excess -= store.popitem(last=False)[1].nbytes

    def _edge_lists(self, chunk: Chunk, layers: range) -> Past:
        """The keys and values before the window, with room for its own. Each list is run once."""
        batch, listed, keys = chunk.batch, slice(0, chunk.batch.list_end), self._keys(chunk.batch)
        whose, (held, held_layers) = (keys, chunk.window), self.in_scratch
        if held == whose and set(layers) <= set(held_layers):  # a run writes only in its window
            past, self.in_scratch = self._room(len(batch), len(batch.index)), (held, held_layers)
            return past

        store, _ = self._store(listed.stop)
        found = {key: store[key] for key in keys if len(store.get(key, ())) >= 2 * layers.stop}
        for key in found:
            store.move_to_end(key)
        missing = list({key: row for row, key in enumerate(keys) if key not in found}.values())
        # A list is first run only as deep as is needed. If that proves too little, it is run whole.
        depth = self.layers if any(keys[row] in store for row in missing) else layers.stop
        top_values, at_once = f"blocks.{depth - 1}.attn.hook_v", TOKENS // listed.stop + 1
        for first in range(0, len(missing), at_once):
            rows = missing[first : first + at_once]
            new = self._room(len(rows), listed.stop)[: 2 * depth]
            with torch.no_grad():
                self._run(batch[rows], listed, new, [top_values])
            self._keep([keys[row] for row in rows], new)
            for index, key in enumerate(keys[row] for row in rows):
                found[key] = store[key] if key in store else new[:, index].clone()

        past, needed = (
            self._room(len(batch), len(batch.index)),
            slice(2 * layers.start, 2 * layers.stop),
        )
        for key, place in zip(keys, past[needed, :, :, : chunk.begin].unbind(1), strict=True):
            place.copy_(found[key][needed, :, : chunk.begin])
        self.in_scratch = whose, layers
        return past

    def generate(
        self, batch: Batch, most: int, hooks: StepHooks = lambda chunk: ()
    ) -> Int[Tensor, "row step"]:
        """Greedy answers of up to `most` tokens."""
        parts = (Chunk(rows, batch[rows]) for rows in torch.arange(len(batch)).split(ROWS))
        return torch.cat([self._generate(part, most, hooks) for part in parts])

    def _generate(self, part: Chunk, most: int, hooks: StepHooks) -> Int[Tensor, "row step"]:
        batch = part.batch
        answers = torch.zeros(len(batch), most, dtype=torch.long)
        rows, window = torch.arange(len(batch)), slice(0, len(batch.index))
        past, going = self._room(len(batch), window.stop + most), torch.ones_like(rows).bool()
        for step in range(most):
            now = hooks(Chunk(part.rows[rows], batch, window.start))
            tokens = best_tokens(self._run(batch, window, past, [LOGITS], now)[LOGITS])
            answers[rows, step] = tokens
            going &= batch.encoder.goes_on(tokens)
            if not going.any():
                break
            batch, window = batch.extended(tokens), slice(window.stop, window.stop + 1)
            if going.sum() <= len(going) // 2:  # dropping finished rows takes a copy, so it waits
                batch, rows, past, going = batch[going], rows[going], past[:, going], going[going]
        return answers


def _after_past(past: Tensor, new: Tensor, window: slice) -> Tensor:
    """The keys or values of every position up to the window's end."""
    known = past[:, :, : window.stop].transpose(1, 2)
    if torch.is_grad_enabled():  # autograd must not see a later layer write to `past`
        return torch.cat([known[:, : window.start], new], 1)
    known[:, window] = new
    return known
