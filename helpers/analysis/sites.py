"""Where in a model something is read or changed, and what is put there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool
from torch import Tensor

from helpers.inputs.arguments import Flag, MaybeWhole, Whole, read, read_mask, read_wholes
from helpers.interop.reference import Chunk
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.models.transformer import MIDDLE, NEURONS
from helpers.tasks.problems import Node

# `z` is one head's output before the output projection.
HEAD_SITES = ("q", "k", "v", "z", "pattern")
SITES = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "neurons", *HEAD_SITES)
Compute = Callable[[Tensor, Chunk], Tensor]  # a chunk's new activation, from its old one


@dataclass(frozen=True, eq=False)
class Site:
    """A place in the model.

    Args:
        name: The stream at `resid_pre`, `resid_mid` or `resid_post`; `attn_out`, `mlp_out` or an
            MLP's `neurons`; or for one head or all, `q`, `k`, `v`, `z` or `pattern`.
        where: A mask of positions, or for `pattern` of (query, key) pairs. `None` is everywhere.
        head: With grouped queries, at `k` and `v` it counts the key-value heads.
        neuron: At `neurons`, one of them or several. `None` is all.

    >>> Site("z", layer=1, head=0).hook
    'blocks.1.attn.hook_z'
    """

    name: str
    layer: int
    where: Bool[Tensor, "batch pos *key"] | None = None
    head: int | None = None
    neuron: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if type(self.layer) is not int:
            vars(self)["layer"] = read("layer", self.layer, Whole)
        if self.head is not None and type(self.head) is not int:
            vars(self)["head"] = read("head", self.head, MaybeWhole)
        if self.neuron is not None:
            vars(self)["neuron"] = read_wholes("neuron", self.neuron)
        if self.where is not None:
            vars(self)["where"] = read_mask("where", self.where)

    @property
    def hook(self) -> str:
        usual = f"attn.hook_{self.name}" if self.name in HEAD_SITES else f"hook_{self.name}"
        special = {"resid_mid": MIDDLE, "neurons": NEURONS}
        return f"blocks.{self.layer}.{special.get(self.name, usual)}"

    @property
    def position_axis(self) -> int:
        return 2 if self.name == "pattern" else 1

    def shape(self, planner: Planner, batch: Batch) -> tuple[int, ...]:
        """Of the whole activation."""
        config, (rows, length) = planner.config, batch.real.shape
        if self.name == "pattern":
            return rows, config.heads, length, length
        if self.name in HEAD_SITES:
            return rows, length, planner.heads_at(self.hook), config.d_head
        return rows, length, config.d_mlp if self.name == "neurons" else config.width

    def positions(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        """Those that the site touches."""
        if self.where is None:
            return batch.real
        return self.where.any(2) if self.where.ndim == 3 else self.where

    def mask(self, planner: Planner, chunk: Chunk | None = None) -> Bool[Tensor, "..."]:
        """True on this site's entries, with the activation's axes: of a chunk, or of all rows."""
        mask = torch.ones(1, 1, dtype=torch.bool) if self.where is None else self.where
        mask = mask.reshape(*mask.shape[:2], -1)
        if self.name in HEAD_SITES:
            mask = mask[:, None] if self.name == "pattern" else mask[..., None]
        mask = mask if chunk is None else chunk.cut(mask, self.name == "pattern")
        if self.neuron is not None:
            return mask & torch.isin(torch.arange(planner.config.d_mlp), torch.tensor(self.neuron))
        if self.head is None:
            return mask
        chosen = torch.arange(planner.heads_at(self.hook)) == self.head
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


@dataclass(frozen=True, eq=False)
class Aim(Edit):
    """An edit that gives problems new goals, against which `solve` then judges their answers."""

    goals: Sequence[Sequence[Node]] = ()  # for each problem


def depth_read(into: Site) -> float:
    """Attention reads the stream at its layer's number, and the MLP half a layer later."""
    return into.layer + {"mlp_out": 0.5, "resid_post": 1}.get(into.name, 0)


def entrance(into: Site) -> str:
    """The hook at the input of the norm through which a site reads the stream."""
    norm = f"blocks.{into.layer}.{'ln2' if into.name == 'mlp_out' else 'ln1'}"
    return "ln_final.hook_in" if into.name == "resid_post" else f"{norm}.hook_in"
