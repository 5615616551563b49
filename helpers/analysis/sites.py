"""Where in a model something is read or changed, and what is put there."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Bool
from torch import Tensor

from helpers.arguments import Flag, MaybeWhole, Whole, choose, read
from helpers.models import hook_checks
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.models.reference import Chunk

# `z` is one head's output before the output projection.
HEAD_SITES = ("q", "k", "v", "z", "pattern")
SITES = ("resid_pre", "resid_post", "attn_out", "mlp_out", *HEAD_SITES)
Compute = Callable[[Tensor, Chunk], Tensor]  # a chunk's new activation, from its old one


def as_mask(name: str, mask: object) -> Bool[Tensor, "..."]:
    tensor = torch.as_tensor(mask).cpu()
    if tensor.dtype != torch.bool:
        raise ValueError(
            f"{name} holds {tensor.dtype}. Give a mask of true and false, such as `batch.path` or "
            "`batch.at(position)`."
        )
    return tensor


@dataclass(frozen=True, eq=False)
class Site:
    """A place in the model.

    Args:
        name: `resid_pre`, `resid_post`, `attn_out` or `mlp_out`; or for one head or all, `q`, `k`,
            `v`, `z` or `pattern`.
        where: A mask of positions, or for `pattern` of (query, key) pairs. `None` is everywhere.
        head: With grouped queries, at `k` and `v` it counts the key-value heads.

    >>> Site("z", layer=1, head=0).hook
    'blocks.1.attn.hook_z'
    """

    name: str
    layer: int
    where: Bool[Tensor, "batch pos *key"] | None = None
    head: int | None = None

    def __post_init__(self) -> None:
        if type(self.layer) is not int:
            vars(self)["layer"] = read("layer", self.layer, Whole)
        if self.head is not None and type(self.head) is not int:
            vars(self)["head"] = read("head", self.head, MaybeWhole)
        if self.where is not None:
            vars(self)["where"] = as_mask("where", self.where)

    @property
    def hook(self) -> str:
        return f"blocks.{self.layer}.{'attn.' * (self.name in HEAD_SITES)}hook_{self.name}"

    @property
    def position_axis(self) -> int:
        return 2 if self.name == "pattern" else 1

    def heads(self, planner: Planner) -> int:
        """With grouped queries, `k` and `v` have fewer than the model."""
        if planner.is_foreign:
            return hook_checks.heads(planner.model, self.hook)
        return planner.config.heads

    def check(self, planner: Planner, batch: Batch | None = None) -> None:
        choose("site", self.name, SITES)
        choose("layer", self.layer, range(planner.config.layers))
        heads = self.heads(planner)  # which also refuses a site that the model lacks
        if self.head is not None:
            choose("site for a single head", self.name, HEAD_SITES)
            choose("head", self.head, range(heads))
        if batch is not None and self.where is not None:
            rows, length = batch.real.shape
            allowed: list[tuple[int, ...]] = [(rows, length), (rows, length, 1)]
            allowed += [(rows, length, length)] * (self.name == "pattern")
            if self.where.shape not in allowed:
                raise ValueError(
                    f"The site's mask, of shape {tuple(self.where.shape)}, does not line up with "
                    f"the batch, of {(rows, length)}. Build it from the batch; only `pattern` "
                    "takes a third axis, of keys."
                )

    def shape(self, planner: Planner, batch: Batch) -> tuple[int, ...]:
        """Of the whole activation."""
        config, (rows, length) = planner.config, batch.real.shape
        if self.name == "pattern":
            return rows, config.heads, length, length
        if self.name in HEAD_SITES:
            return rows, length, self.heads(planner), config.d_head
        return rows, length, config.width

    def positions(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        """Those that the site touches."""
        if self.where is None:
            return batch.real
        return self.where.any(2) if self.where.ndim == 3 else self.where

    def cut(self, whole: Tensor, chunk: Chunk) -> Tensor:
        """A chunk's part of a tensor in the activation's shape. Axes of size 1 stay as they are."""
        if self.name == "pattern":
            wanted = [slice(None), slice(None), chunk.window, slice(chunk.window.stop)]
        else:
            wanted = [slice(None), chunk.window]
        sizes = zip(wanted, whole.shape, strict=False)
        part = whole[tuple(index if size > 1 else slice(None) for index, size in sizes)]
        return part[chunk.rows] if len(part) > 1 else part

    def mask(self, planner: Planner, chunk: Chunk | None = None) -> Bool[Tensor, "..."]:
        """True on this site's entries, with the activation's axes: of a chunk, or of all rows."""
        mask = torch.ones(1, 1, dtype=torch.bool) if self.where is None else self.where
        mask = mask.reshape(*mask.shape[:2], -1)
        if self.name in HEAD_SITES:
            mask = mask[:, None] if self.name == "pattern" else mask[..., None]
        mask = mask if chunk is None else self.cut(mask, chunk)
        if self.head is None:
            return mask
        chosen = torch.arange(self.heads(planner)) == self.head
        return mask & chosen.view(-1, *[1] * self.position_axis)


@dataclass(frozen=True, eq=False)
class Edit:
    """Replace a site's activation, or `add` to it, with a value that is one of these:

    a Batch      its own activation there: patching
    "resample"   that of another row of the same length
    "mean"       the mean over the batch at each position
    "zero"       nothing; at `pattern` the rest is renormalised, which is a knockout
    a tensor     one vector, a vector for each row, or a whole activation
    a function   of the old activation and its `Chunk` of rows; patching maps and the finder use it

    With `into`, the change takes only the direct path to that later site: `q`, `k`, `v`, `mlp_out`
    (the MLP's input) or the last layer's `resid_post` (the logits).

    >>> Edit(Site("attn_out", layer=3), "mean").site.hook
    'blocks.3.hook_attn_out'
    """

    site: Site
    value: Batch | str | Tensor | Compute
    add: bool = False
    into: Site | None = None

    def __post_init__(self) -> None:
        if type(self.add) is not bool:
            vars(self)["add"] = read("add", self.add, Flag)
        if not isinstance(self.value, Batch | str | Tensor) and not callable(self.value):
            vars(self)["value"] = torch.as_tensor(self.value)

    def check(self, planner: Planner, batch: Batch | None = None) -> None:
        for site in filter(None, (self.site, self.into)):
            site.check(planner, batch)
            if planner.is_foreign:
                hook_checks.check_edit(planner.model, site.hook)
        if not (into := self.into):
            return
        choose("sender", self.site.name, ("z", "attn_out", "mlp_out", "resid_pre"))
        choose("receiver", into.name, ("q", "k", "v", "mlp_out", "resid_post"))
        written = self.site.layer + {"resid_pre": 0, "mlp_out": 1}.get(self.site.name, 0.5)
        short_of_logits = into.name == "resid_post" and into.layer < planner.config.layers - 1
        if written > depth_read(into) or short_of_logits:
            raise ValueError("A direct path must end at a later head or MLP, or at the logits.")
        if planner.is_foreign:
            hook_checks.check_direct_path(planner.model, written, entrance(into), depth_read(into))


def depth_read(into: Site) -> float:
    """Attention reads the stream at its layer's number, and the MLP half a layer later."""
    return into.layer + {"mlp_out": 0.5, "resid_post": 1}.get(into.name, 0)


def entrance(into: Site) -> str:
    """The hook at the input of the norm through which a site reads the stream."""
    norm = f"blocks.{into.layer}.{'ln2' if into.name == 'mlp_out' else 'ln1'}"
    return "ln_final.hook_in" if into.name == "resid_post" else f"{norm}.hook_in"
