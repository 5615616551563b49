"""One engine for patching and ablating, built on TransformerLens hooks.

An `Edit` says where (a `Site`) and with what. `intervene` runs a batch with any number of edits,
a chunk of rows at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from random import Random
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from helpers.models.batches import Batch
from helpers.models.planner import Hook, Planner
from helpers.tasks.families import choose

# `z` is one head's output before the output projection.
HEAD_SITES = ("q", "k", "v", "z", "pattern")
SITES = ("resid_pre", "resid_post", "attn_out", "mlp_out", *HEAD_SITES)


@dataclass(frozen=True, eq=False)
class Site:
    """`where` marks positions, or for `pattern` (query, key) pairs; `None` means everywhere."""

    name: str
    layer: int
    where: Bool[Tensor, "batch pos *key"] | None = None
    head: int | None = None

    @property
    def hook(self) -> str:
        return f"blocks.{self.layer}.{'attn.' * (self.name in HEAD_SITES)}hook_{self.name}"

    def check(self, planner: Planner) -> None:
        choose("site", self.name, SITES)
        choose("layer", self.layer, range(planner.config.layers))
        if self.head is not None:
            choose("site for a single head", self.name, HEAD_SITES)
            choose("head", self.head, range(planner.config.heads))

    def mask(self, rows: slice, like: Tensor) -> Bool[Tensor, "..."]:
        """True on this site's entries of an activation."""
        mask = torch.ones(1, 1, dtype=torch.bool) if self.where is None else self.where[rows]
        if self.name == "pattern":
            mask, head_axis = mask.reshape(len(mask), 1, mask.shape[1], -1), 1
        else:
            mask, head_axis = mask.reshape(*mask.shape, *[1] * (like.ndim - 2)), 2
        if self.head is not None:
            chosen = torch.arange(like.shape[head_axis]) == self.head
            mask = mask & chosen.view(-1, *[1] * (3 - head_axis))
        return mask


@dataclass(frozen=True, eq=False)
class Edit:
    """Replace a site's activation, or add to it, with a value that is one of these:

    a Batch      its own activation there: patching
    "resample"   that of another row of the same length
    "mean"       the mean over the batch at each position
    "zero"       nothing; at `pattern` the rest is renormalised, which is a knockout
    a tensor     one vector, a vector for each row, or a whole activation

    With `into`, the change takes only the direct path to that later site: `q`, `k`, `v`, `mlp_out`
    (the MLP's input) or the last layer's `resid_post` (the logits).
    """

    site: Site
    value: Batch | str | Tensor
    add: bool = False
    into: Site | None = None


def record(planner: Planner, batch: Batch, names: Sequence[str], hooks: Sequence[Hook] = ()) -> Any:
    """The activations at some hook names, and `logits`."""
    seen: dict[str, Tensor] = {}

    def keep(name: str) -> Hook:
        return name, lambda activation, hook: seen.__setitem__(name, activation)

    seen["logits"] = planner.run(batch, [*hooks, *(keep(n) for n in names if n != "logits")])
    return seen


def _mean(planner: Planner, batch: Batch, site: Site) -> Tensor:
    total = 0
    for rows, part in batch.chunks():
        activation = record(planner, part, [site.hook])[site.hook]
        real = Site(site.name, site.layer, batch.real).mask(rows, activation)
        total += (activation * real).sum(0, keepdim=True)
    count = Site(site.name, site.layer, batch.real).mask(slice(None), activation).sum(0)
    return (total / count.clamp(min=1)).expand(len(batch), *activation.shape[1:])


def resampled(batch: Batch) -> Batch:
    """Each row swapped for another of the same length."""
    groups, order = defaultdict(list), list(range(len(batch)))
    for row in Random(0).sample(order, len(order)):
        groups[batch.real[row].numpy().tobytes()].append(row)
    for rows in groups.values():
        if len(rows) == 1:
            raise ValueError(
                f"Row {rows[0]} has no other row of its length to be resampled from. "
                "Give more problems of one length, or a Batch to patch from."
            )
        for row, donor in zip(rows, rows[1:] + rows[:1], strict=True):
            order[row] = donor
    return batch[order]


def _resolve(planner: Planner, batch: Batch, edit: Edit) -> Batch | Tensor:
    edit.site.check(planner)
    if edit.site.where is not None and edit.site.where.shape[:2] != batch.real.shape:
        raise ValueError(
            "The site's mask does not line up with the batch. Build it from the batch."
        )
    if isinstance(edit.value, Batch) and not torch.equal(edit.value.real, batch.real):
        raise ValueError("The two batches do not line up: give rows of the same lengths.")
    if isinstance(edit.value, Batch):
        return edit.value
    if isinstance(edit.value, Tensor):
        value, axes = edit.value, 4 if edit.site.name in HEAD_SITES else 3
        value = value.expand(len(batch), -1) if value.ndim == 1 else value
        if value.ndim not in (2, axes) or len(value) != len(batch):
            raise ValueError(
                f"A value of shape {tuple(edit.value.shape)} does not fit {len(batch)} rows. "
                "Give one vector, a vector for each row, or a whole activation."
            )
        return value.reshape(len(batch), *[1] * (axes - 2), -1) if value.ndim == 2 else value
    choose("ablation", edit.value, ("resample", "mean", "zero"))
    if edit.value == "mean":
        return _mean(planner, batch, edit.site)
    return resampled(batch) if edit.value == "resample" else torch.zeros(()).expand(len(batch))


def _hooks(
    planner: Planner, edit: Edit, value: Tensor, rows: slice, sent: dict[Site, Tensor]
) -> list[Hook]:
    """`sent` gathers the changes that direct paths carry to each receiver."""
    site, into = edit.site, edit.into

    def replace(old: Tensor, hook: Any = None) -> Tensor:
        new = value.reshape(*value.shape, *[1] * (old.ndim - value.ndim))
        new = torch.where(site.mask(rows, old), old + new if edit.add else new, old)
        return new / new.sum(-1, keepdim=True).clamp(min=1e-37) if site.name == "pattern" else new

    if into is None:
        return [(site.hook, replace)]

    into.check(planner)
    choose("sender", site.name, ("z", "attn_out", "mlp_out", "resid_pre"))
    choose("receiver", into.name, ("q", "k", "v", "mlp_out", "resid_post"))
    written = site.layer + {"resid_pre": 0, "mlp_out": 1}.get(site.name, 0.5)
    read = into.layer + {"mlp_out": 0.5, "resid_post": 1}.get(into.name, 0)
    if written > read or (into.name == "resid_post" and read < planner.config.layers):
        raise ValueError("A direct path must end at a later head or MLP, or at the logits.")
    blocks, held = planner.net.active, {}

    def send(old: Tensor, hook: Any) -> None:
        held["change"] = replace(old) - old
        if site.name == "z":
            out = blocks[site.layer].attn["o"].get_parameter("weight")
            held["change"] = held["change"].flatten(2) @ out.T
        sent[into] = sent.get(into, 0) + held["change"]

    def add(old: Tensor, hook: Any) -> Tensor:
        return old + held["change"] * into.mask(rows, old)

    def keep(resid: Tensor, hook: Any) -> None:
        held["resid"] = resid

    def project(old: Tensor, hook: Any) -> Tensor:
        new = blocks[into.layer].project(held["resid"] + sent[into])["qkv".index(into.name)]
        return torch.where(into.mask(rows, old), new.transpose(1, 2), old)

    if into.name in "qkv":
        return [(site.hook, send), (f"blocks.{into.layer}.ln1.hook_in", keep), (into.hook, project)]
    norm = f"blocks.{into.layer}.ln2" if into.name == "mlp_out" else "ln_final"
    return [(site.hook, send), (f"{norm}.hook_in", add)]


def switch_off(planner: Planner, sites: Sequence[Site]) -> list[Hook]:
    """Hooks for `Planner.solve` that zero whole heads or MLPs."""
    for site in sites:
        site.check(planner)
    zero, rows = torch.zeros(()), slice(None)
    return [hook for site in sites for hook in _hooks(planner, Edit(site, "zero"), zero, rows, {})]


@torch.no_grad()
def intervene(
    planner: Planner,
    batch: Batch,
    edits: Sequence[Edit] = (),
    read: str = "logits",
    keep: Callable[[Tensor, slice], Tensor] | None = None,
) -> Float[Tensor, "batch ..."]:
    """Each row's logits at its last token under the edits.

    To get something else, name a hook to `read`, and say what to `keep` of a chunk of rows.
    """
    values = [_resolve(planner, batch, edit) for edit in edits]
    receivers = [(r.hook, r.head) for r in {edit.into for edit in edits} if r]
    if any(a == b and (h == g or None in (h, g)) for (a, h), (b, g) in combinations(receivers, 2)):
        raise ValueError("Direct paths into one place add up only if they share one `into` Site.")
    results = []
    for rows, part in batch.chunks():
        hooks, runs, sent = [], {}, dict[Site, Tensor]()
        for edit, value in zip(edits, values, strict=True):
            if isinstance(value, Batch) and id(value) not in runs:
                names = [e.site.hook for e, v in zip(edits, values, strict=True) if v is value]
                runs[id(value)] = record(planner, value[rows], names)
            new = runs[id(value)][edit.site.hook] if isinstance(value, Batch) else value[rows]
            hooks += _hooks(planner, edit, new, rows, sent)
        seen = record(planner, part, [read], hooks)[read]
        results.append(keep(seen, rows) if keep else seen[torch.arange(len(part)), part.last])
    return torch.cat(results)
