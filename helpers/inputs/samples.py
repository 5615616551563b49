"""The arguments of a sample."""

from collections.abc import Collection
from typing import Annotated

from pydantic import Field

from helpers.inputs.arguments import (
    Number,
    Whole,
    read_wholes,
)
from helpers.inputs.limits import require_memory

MAX_PROBLEMS = 1_000_000
Lengths = Collection[int] | int | None
Seed = Annotated[
    Whole | Number | str | None, Field(union_mode="left_to_right", description="a whole number")
]


def check_count(n: int, edges: int) -> None:
    if n > MAX_PROBLEMS:
        raise ValueError(f"n is {n:,}, and the limit is {MAX_PROBLEMS:,}. Ask for several seeds.")
    require_memory(n * 200 * edges, f"{n:,} problems", "Ask for fewer at a time.")


def read_lengths(lengths: Lengths) -> Collection[int] | None:
    if lengths is None or isinstance(lengths, range):
        return lengths
    return set(read_wholes("lengths", lengths))
