"""A user's own rows of tokens and targets: read, checked, and split from those held out."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch

NO_TARGET = -100  # as in torch's `cross_entropy`
FIRST = 256  # rows, by which a function is known
PATIENCE = 40  # rows drawn for each one wanted, before it gives up
Source = Callable[[Random], Any] | Iterable[Any]


class Row(NamedTuple):
    tokens: list[int]
    targets: list[int]

    @property
    def is_held_out(self) -> bool:
        return zlib.crc32(repr(self.tokens).encode()) % 8 == 0


def _rows(given: Any) -> list[Row]:
    """From `(tokens, targets)` of one row, or of several of one length; or from a list of those."""
    if isinstance(given, list) and given and all(isinstance(row, tuple) for row in given):
        return [row for pair in given for row in _rows(pair)]
    try:
        tokens, targets = (np.atleast_2d(torch.as_tensor(part).cpu().numpy()) for part in given)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"rows gave {str(given)[:60]}. Give (tokens, targets): two lists or tensors of ids."
        ) from None
    are_ids = tokens.dtype.kind in "iu" and targets.dtype.kind in "iu"
    if not (are_ids and tokens.ndim == 2 and tokens.shape == targets.shape):
        raise ValueError(
            f"rows gave tokens of shape {tokens.shape} ({tokens.dtype}) and targets of shape "
            f"{targets.shape} ({targets.dtype}). Give whole numbers, and a target for each token: "
            f"the next token, or {NO_TARGET} for no loss."
        )
    return [Row(*pair) for pair in zip(tokens.tolist(), targets.tolist(), strict=True)]


def _is_one_pair(source: Any) -> bool:
    """A DataLoader gives its batch as a list of two tensors."""
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    return isinstance(source, tuple) or hasattr(source[0], "shape")


class RowSource:
    """Its `checksum` tells a run whether it is resumed on the same rows."""

    def __init__(self, source: Source, vocab: int, context: int | None, most: int) -> None:
        self.vocab, self.function = vocab, source if callable(source) else None
        if callable(source):
            first, again = ([*islice(self._stream(Random(0)), FIRST)] for _ in range(2))
            if first != again:
                raise ValueError(
                    "rows does not depend on its seed alone, which resuming needs. Draw only from "
                    "the `rng` that it is handed, or from torch's own generator."
                )
        else:
            items = [source] if _is_one_pair(source) else source
            limit = most if isinstance(source, Iterator) else None  # it may have no end
            first = sorted(islice(chain.from_iterable(map(_rows, items)), limit))  # in any order
            self.split = {
                side: [r for r in first if r.is_held_out == side] for side in (True, False)
            }
        self.context = context or max((len(row.tokens) for row in first), default=0)
        self.checksum = f"{zlib.crc32(repr([*map(self._checked, first)]).encode()):08x}"
        if all(row.is_held_out for row in first):
            raise ValueError(
                "rows has too few different rows: one in eight is held out. Give more."
            )
        if all(y in (x, NO_TARGET) for row in first for x, y in zip(*row, strict=True)):
            raise ValueError(
                "The targets are the tokens themselves, which a model would only copy. Give the "
                "token that follows each: `tokens[:-1], tokens[1:]`."
            )

    def _stream(self, rng: Random) -> Iterator[Row]:
        assert self.function
        while True:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(rng.getrandbits(63))
                given = self.function(rng)
            yield from _rows(given)

    def _checked(self, row: Row) -> Row:
        targets = [target for target in row.targets if target != NO_TARGET]
        if not targets:
            raise ValueError(f"The row {row.tokens[:20]} has no target, so it teaches nothing.")
        if strays := [token for token in (*row.tokens, *targets) if not 0 <= token < self.vocab]:
            raise ValueError(f"rows gave the id {strays[0]}, and vocab has 0 to {self.vocab - 1}.")
        if len(row.tokens) > self.context:
            raise ValueError(
                f"rows gave a row of {len(row.tokens)} tokens, and context is {self.context}. Give "
                "the longest row's length as `context`."
            )
        return row

    def draw(self, rng: Random, n: int, held_out: bool) -> list[Row]:
        """Up to `n` rows from one side of the split."""
        if not self.function:
            rows = self.split[held_out]
            return rng.sample(rows, min(n, len(rows)))
        drawn = islice(self._stream(rng), PATIENCE * max(n, FIRST))
        return [*islice((self._checked(r) for r in drawn if r.is_held_out == held_out), n)]
