"""Sites, edits, positions and cells from a user: refused unless they fit the model and batch."""

from collections.abc import Mapping, Sequence
from functools import wraps
from inspect import signature
from itertools import combinations
from typing import TYPE_CHECKING

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from helpers.analysis.metrics import METRICS, Fork, Metric
from helpers.analysis.sites import HEAD_SITES, SITES, Edit, Site, depth_read, entrance
from helpers.inputs.arguments import choose, read_mask
from helpers.interop import hook_checks
from helpers.models.batches import Batch, Mask
from helpers.models.planner import Planner

if TYPE_CHECKING:
    from helpers.analysis.pairs import Pairs

Cells = Bool[Tensor, "batch cell pos"]  # each cell is a set of positions, patched together


def check_site(site: Site, planner: Planner, batch: Batch | None = None) -> None:
    choose("site", site.name, SITES)
    choose("layer", site.layer, range(planner.config.layers))
    if planner.config.attn_only and site.name in ("mlp_out", "neurons"):
        raise ValueError(f"This model is attention-only, so it has no {site.name!r}.")
    if site.neuron is not None:
        choose("site for single neurons", site.name, ["neurons"])
        count = planner.config.d_mlp
        if not site.neuron or not all(0 <= n < count for n in site.neuron):  # type: ignore[union-attr]
            raise ValueError(f"neuron is {site.neuron}. Choose one or more from 0 to {count - 1}.")
    heads = planner.heads_at(site.hook)  # which also refuses a site that the model lacks
    if site.head is not None:
        choose("site for a single head", site.name, HEAD_SITES)
        choose("head", site.head, range(heads))
    if batch is not None and site.where is not None:
        rows, length = batch.real.shape
        allowed: list[tuple[int, ...]] = [(rows, length), (rows, length, 1)]
        allowed += [(rows, length, length)] * (site.name == "pattern")
        if site.where.shape not in allowed:
            raise ValueError(
                f"The site's mask, of shape {tuple(site.where.shape)}, does not line up with "
                f"the batch, of {(rows, length)}. Build it from the batch; only `pattern` "
                "takes a third axis, of keys."
            )


def check_edit(edit: Edit, planner: Planner, batch: Batch | None = None) -> None:
    for site in filter(None, (edit.site, edit.into)):
        check_site(site, planner, batch)
        if planner.is_foreign:
            hook_checks.check_edit(planner.model, site.hook)
    if not (into := edit.into):
        return
    choose("sender", edit.site.name, ("z", "attn_out", "mlp_out", "resid_pre"))
    choose("receiver", into.name, ("q", "k", "v", "mlp_out", "resid_post"))
    written = edit.site.layer + {"resid_pre": 0, "mlp_out": 1}.get(edit.site.name, 0.5)
    short_of_logits = into.name == "resid_post" and into.layer < planner.config.layers - 1
    if written > depth_read(into) or short_of_logits:
        raise ValueError("A direct path must end at a later head or MLP, or at the logits.")
    if planner.is_foreign:
        hook_checks.check_direct_path(planner.model, written, entrance(into), depth_read(into))


def check_edits(edits: Sequence[Edit], planner: Planner, batch: Batch | None = None) -> None:
    for edit in edits:
        check_edit(edit, planner, batch)
    for one, other in combinations({edit.into for edit in edits if edit.into}, 2):
        if one.hook == other.hook and (one.head == other.head or None in (one.head, other.head)):
            raise ValueError(
                "Direct paths into one place add up only if they share one `into` Site."
            )


def shaped(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A user's tensor, with as many axes as the activation has."""
    given = tuple(value.shape)
    if value.ndim in (1, 2):
        value = value.reshape(-1, *[1] * (len(shape) - 2), given[-1])
    fits = value.ndim == len(shape) and all(
        a in (1, b) for a, b in zip(value.shape, shape, strict=True)
    )
    if not fits or (len(given) > 1 and len(value) != shape[0]):
        raise ValueError(
            f"A value of shape {given} does not fit {shape[0]} rows of an activation of shape "
            f"{shape}. Give one vector, a vector for each row, or a whole activation."
        )
    return value


def read_positions(batch: Batch, at: slice | int | Tensor) -> Int[Tensor, "batch *picks"]:
    if isinstance(at, slice):
        return batch.index[at].expand(len(batch), -1)
    at = torch.as_tensor(at).cpu()
    at = at.expand(len(batch)) if at.ndim == 0 else at
    if at.dtype == torch.bool or len(at) != len(batch) or at.ndim > 2:
        raise ValueError(f"Give positions for each of the {len(batch)} rows, as in `batch.last`.")
    return batch.index[at]  # counts negative ones from the end


def read_cells(pairs: "Pairs", cells: Cells | Mapping[str, Mask] | Sequence[Mask]) -> Cells:
    rows, length = pairs.clean.real.shape
    named = isinstance(cells, Mapping | Sequence)
    if isinstance(cells, Mapping | Sequence):
        masks = cells.values() if isinstance(cells, Mapping) else cells
        cells = torch.stack([read_mask("A cell", mask) for mask in masks], 1)
    cells = read_mask("cells", cells)
    fits = cells.ndim == 3 and (len(cells), cells.shape[2]) == (rows, length)
    if fits and not named and cells.shape[1] == rows:  # roles show their axis by tiling each row
        tiles = [torch.equal(cells.sum(axis), pairs.clean.real.long()) for axis in (0, 1)]
        fits = tiles != [True, False]
    if not fits:
        raise ValueError(
            f"The cells have shape {tuple(cells.shape)}, and these pairs need ({rows}, cells, "
            f"{length}). Give the dict from `roles(pairs)`, or stack the masks on axis 1."
        )
    return cells


def read_metric(metric: str | Metric) -> Metric:
    """One of ours by its name, or a user's function, which is held to one number a row."""
    if not callable(metric):
        choose("metric", metric, METRICS)
        return METRICS[metric]
    if len(signature(metric).parameters) < 2:
        raise ValueError(
            "A metric takes (logits, fork), as those in `helpers.analysis.metrics` do."
        )

    @wraps(metric)
    def checked(logits: Tensor, fork: Fork) -> Tensor:
        scores = torch.as_tensor(metric(logits, fork))
        if scores.shape != (len(logits),):
            raise ValueError(
                f"The metric gave shape {tuple(scores.shape)} for {len(logits)} rows of logits. "
                "Have it give one number for each row, and not their mean."
            )
        return scores

    return checked
