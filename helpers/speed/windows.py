"""Which positions must be run. Attention is causal, so nothing before a change can differ."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Int
from torch import Tensor

from helpers.analysis.sites import Edit
from helpers.interop.model import Reader
from helpers.interop.reference import Chunk, in_order
from helpers.models.batches import Batch
from helpers.speed.fast import Fast


def first_true(mask: Tensor) -> Int[Tensor, " *rows"]:
    """Along the last axis; its length where there is none."""
    return torch.where(mask.any(-1), mask.int().argmax(-1), mask.shape[-1])


def first_difference(one: Batch, other: Batch) -> Int[Tensor, " batch"]:
    """Before it, each row of the two has the same activations, since attention is causal."""
    return first_true((one.tokens != other.tokens) | (one.position_ids != other.position_ids))


def plan(
    reader: Reader, batch: Batch, first: Int[Tensor, " batch"], edits: Sequence[Edit] = ()
) -> Iterator[Chunk]:
    """The rows, to be run from `first` on, or from as early as the edits can change them."""
    # A user's hook may change any position. A pattern that they write may look ahead, at padding.
    given = (edit.value for edit in edits if edit.site.name == "pattern")
    if not isinstance(reader, Fast) or any(isinstance(x, Tensor) and x.any() for x in given):
        return in_order(batch)
    first = torch.stack([first, *(_first_change(batch, edit) for edit in edits)]).amin(0)
    # To start within an edge list, the whole list must be run first, unless it has been.
    late = first >= batch.list_end
    if first[~late].any():
        late |= reader.has_run(batch)
    return reader.plan(batch, first * late)


def _first_change(batch: Batch, edit: Edit) -> Int[Tensor, " batch"]:
    first, donor = first_true(edit.site.positions(batch)), edit.value
    if isinstance(donor, Batch) and donor.list_end != batch.list_end:
        return torch.zeros_like(first)  # its edge list ends elsewhere, so it is run whole
    if isinstance(donor, Batch) and not edit.add:
        return torch.maximum(first, first_difference(batch, donor))
    return first
