"""Reading a model, as it is or under edits. An `Edit` says where (a `Site`) and with what."""

import math
from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers.analysis.engine import Engine
from helpers.analysis.sites import Edit, Site
from helpers.inputs.arguments import Flag, checked
from helpers.inputs.edits import check_edit, check_site, read_positions
from helpers.inputs.limits import require_memory
from helpers.inputs.posed import SMALLER, check_memory
from helpers.interop.reference import LOGITS, Hook, Zero, picked
from helpers.models.batches import Batch
from helpers.models.planner import Planner

__all__ = ["Edit", "Site", "activations", "intervene", "switch_off"]


def activations(
    planner: Planner,
    batch: Batch,
    site: str = LOGITS,
    layers: int | Iterable[int] | None = None,
    *,
    at: slice | int | Int[Tensor, "batch *picks"] = slice(None),
    edits: Edit | Iterable[Edit] = (),
    grad: bool = False,
) -> Float[Tensor, "batch ..."]:
    """A site's activations under the edits, by row, layer and position, in fp32 on the CPU.

    A pattern's axes are row, layer, head, query and key. Padding reads as zero. Only the layers
    and positions that are needed are run, so the query's tokens alone are far quicker than all.

    Args:
        site: A `Site`'s name, or `logits`, which has no layers.
        layers: By default all. A single number gives no axis of layers.
        at: A slice of positions, or several for each row. One position, or one for each row,
            gives no axis of positions.

    >>> planner = helpers.load("scc")
    >>> batch = planner.encode("0>3,3>5|5:0")
    >>> activations(planner, batch, "pattern", at=slice(batch.answer, None)).shape
    torch.Size([1, 6, 4, 3, 11])
    """
    with torch.set_grad_enabled(grad):
        engine, positions = Engine(planner, batch), read_positions(batch, at)
        chosen = range(planner.config.layers) if layers is None else layers
        several = site != LOGITS and isinstance(chosen, Iterable)
        listed = chosen if isinstance(chosen, Iterable) else [chosen]
        sites = [] if site == LOGITS else [Site(site, layer) for layer in listed]
        if site != LOGITS and not sites:
            raise ValueError("layers is empty. Give one or more, or None for all.")
        for each in sites:
            check_site(each, planner, batch)
        if grad:
            check_memory(planner, batch, planner.config.layers, "A run with gradients")
        edits = engine.prepared([edits] if isinstance(edits, Edit) else list(edits))
        result = _gathered(engine, sites, positions.reshape(len(batch), -1), edits)
    if positions.ndim == 1:
        result = result[:, :, 0]
    elif site == "pattern":
        result = result.transpose(2, 3)
    return result if several else result[:, 0]


def _gathered(
    engine: Engine, sites: list[Site], positions: Int[Tensor, "batch picks"], edits: list[Edit]
) -> Float[Tensor, "batch site picks ..."]:
    """The logits, if there are no sites."""
    planner, batch, axis = engine.planner, engine.batch, sites[0].position_axis if sites else 1
    whole = sites[0].shape(planner, batch) if sites else (0, 0, len(planner.vocab))
    names = [site.hook for site in sites] or [LOGITS]
    shape = len(batch), len(names), positions.shape[1], *whole[1:axis], *whole[axis + 1 :]
    require_memory(4 * math.prod(shape), "These activations", f"Ask for fewer. {SMALLER}")
    result = torch.zeros(shape)
    for chunk in engine.chunks(positions.amin(1), edits):
        wanted = positions[chunk.rows]
        real = picked(batch.real[chunk.rows], wanted).view(*wanted.shape, *[1] * (len(shape) - 3))
        wanted = wanted.clamp(max=chunk.window.stop - 1)  # a chunk of short rows ends early
        seen = engine.run(chunk, names, edits, at=wanted)
        for index, name in enumerate(names):
            found = seen[name]
            found = picked(found.movedim(axis, 1), wanted - chunk.begin) if sites else found
            result[chunk.rows, index, ..., : found.shape[-1]] = found.float().cpu() * real
    return result


@checked
def intervene(
    planner: Planner, batch: Batch, edits: Edit | Iterable[Edit] = (), *, grad: Flag = False
) -> Float[Tensor, "batch vocab"]:
    """Each row's logits at its last token under the edits, in fp32 on the CPU.

    Args:
        grad: Let the result carry gradients, to the weights and to tensors in the edits.

    >>> planner = helpers.load("trees")
    >>> batch = planner.encode_prompts("0>3,3>5,0>2|5:0")
    >>> intervene(planner, batch, [Edit(Site("attn_out", 1, batch.path), "zero")]).shape
    torch.Size([1, 35])
    """
    planner.check_batch(batch)
    return activations(planner, batch, at=batch.last, edits=edits, grad=grad)


def switch_off(planner: Planner, sites: Sequence[Site]) -> list[Hook]:
    """Hooks for `Planner.solve` that zero whole heads or MLPs."""
    for site in sites:
        check_edit(Edit(site, "zero"), planner)
        if site.where is not None:
            raise ValueError("A generated path has no fixed positions: leave `where` out.")
    return [(site.hook, Zero(site.mask(planner))) for site in sites]
