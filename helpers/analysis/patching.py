"""Patching maps: over the positions of one pair, or the roles of positions in a population."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from helpers.analysis.interventions import Edit, Site, intervene
from helpers.analysis.pairs import MIN_GAP, Pairs, Unusable, line_up
from helpers.models.batches import Batch, Mask
from helpers.models.planner import Planner, Posed
from helpers.models.transformer import causal
from helpers.tasks.problems import Path, Problem

Cells = Bool[Tensor, "batch cell pos"]  # each cell is a set of positions, patched together
Swept = Float[Tensor, "batch layer cell vocab"]
BAND = 8  # cells that begin within this many positions are run together


@dataclass(frozen=True)
class Patch:
    """The normalised logit difference at the fork: 0 is the corrupted run's, 1 the clean run's."""

    effect: Float[Tensor, "layer pos"]
    labels: list[str]
    clean: Problem
    corrupted: Problem
    path: Path  # shared by both, up to the fork
    site: str

    def _repr_png_(self) -> bytes:
        from helpers.drawing import plots

        return plots.patch_figure(self)._repr_png_()


def patch(
    planner: Planner,
    clean: Posed,
    corrupted: Posed,
    *,
    site: str = "resid_pre",
    head: int | None = None,
    reverse: bool = False,
) -> Patch:
    """Patch each layer and position of the clean run into the corrupted one, or the `reverse`."""
    pair = line_up(planner, [(clean, corrupted)])
    if pair.gap.abs() < MIN_GAP:
        raise Unusable("it has no logit gap", "The model answers both alike: try another pair.")
    cells = torch.eye(len(pair.clean.index), dtype=torch.bool)[None]
    effect = sweep(planner, pair, cells, site, head, reverse)[0] / pair.gap
    both = zip(pair.clean.labels(), pair.corrupted.labels(), strict=True)
    labels = [ours if ours == theirs else f"{ours} / {theirs}" for ours, theirs in both]
    problems = pair.clean.problems[0], pair.corrupted.problems[0]
    return Patch(effect, labels, *problems, pair.clean.paths[0], site)


def roles(pairs: Pairs, depth: int = 4) -> dict[str, Mask]:
    """Every position's role in the clean problem."""
    batch = pairs.clean
    named = {f"edge {k} back": batch.back(k) for k in range(depth, 0, -1)}
    named |= {
        "goal": batch.back(0),
        "colon": batch.at(batch.goal + 1),
        "fork": batch.at(batch.last),
    }
    return {"rest": batch.real & ~torch.stack(list(named.values())).any(0)} | named


@torch.no_grad()
def sweep(
    planner: Planner,
    pairs: Pairs,
    cells: Cells,
    site: str = "resid_pre",
    head: int | None = None,
    reverse: bool = False,
) -> Float[Tensor, "batch layer cell"]:
    """The logit difference recovered by each cell at each layer; divide by `pairs.gap`."""
    Site(site, 0, head=head).check(planner)
    fast = site == "resid_pre" and not planner.hooked
    recovered = torch.empty(len(pairs), planner.config.layers, cells.shape[1])
    by_length = pairs.clean.last.argsort(stable=True)  # so that little is padding
    for rows in by_length.split(32):
        part = pairs[rows.tolist()]
        source, base = (part.corrupted, part.clean) if reverse else (part.clean, part.corrupted)
        if fast:
            logits = _resid_sweep(planner, source, base, cells[rows])
        else:
            logits = _hooked_sweep(planner, source, base, cells[rows], site, head)
        recovered[rows] = part.recovered(logits)
    return recovered


def _hooked_sweep(
    planner: Planner, source: Batch, base: Batch, cells: Cells, name: str, head: int | None
) -> Swept:
    rows = [row for row in range(len(base)) for _ in range(cells.shape[1])]
    sites = [Site(name, layer, cells.flatten(0, 1), head) for layer in planner.net.active]
    logits = [intervene(planner, base[rows], [Edit(site, source[rows])]) for site in sites]
    return torch.stack(logits, 1).unflatten(0, cells.shape[:2]).transpose(1, 2)


def _resid_sweep(planner: Planner, source: Batch, base: Batch, cells: Cells) -> Swept:
    """Exactly `_hooked_sweep` for `resid_pre`, computing only what a patch can change.

    That excludes layers below the patch, positions before it, cells where the runs agree, and in
    the last layer everything but the fork.
    """
    net, end = planner.net, int(base.last.max()) + 1
    source, base, cells = source.trimmed(), base.trimmed(), cells[..., :end]
    donors, runs = [x for x, *_ in net.trace(source)], list(net.trace(base))
    visible, layers = causal(base.real), len(runs)
    unpatched = net.read_out(runs[-1][-1][torch.arange(len(base)), base.last])
    logits = unpatched[:, None, None].repeat(1, layers, cells.shape[1], 1)

    differs = torch.stack([(d != x).any(-1) for d, (x, *_) in zip(donors, runs, strict=True)], 1)
    changed = (differs & base.real[:, None])[:, :, None] & cells[:, None]
    live = changed.any(-1).nonzero()  # (row, layer, cell)
    first = changed[tuple(live.T)].int().argmax(-1)
    band = (end - 1 - first) // BAND
    for group in (g for b in band.unique() for g in (band == b).nonzero()[:, 0].split(192)):
        group = group[live[group, 1].argsort(stable=True)]
        (row, layer, cell), begin = live[group].T, int(first[group].min())
        x = torch.empty(0, end - begin, net.config.width)
        for index in range(int(layer[0]), layers):
            (resid, keys, values, *_), block = runs[index], net.active[index]
            new, window = row[layer == index], slice(begin, end)
            patched = cells[new, cell[layer == index], window, None]
            x = torch.cat([x, torch.where(patched, donors[index][new, window], resid[new, window])])
            own = row[: len(x)]
            q, k, v = block.project(x)
            k = torch.cat([keys[own, :, :begin], k], 2)
            v = torch.cat([values[own, :, :begin], v], 2)
            sees = visible[own, :, window, :end]
            if index == layers - 1:
                at = (base.last[own] - begin).view(-1, 1, 1, 1)
                x, q = x.take_along_dim(at[:, 0], 1), q.take_along_dim(at, 2)
                sees = sees.take_along_dim(at, 2)
            x, _ = block.finish(x, q, k, v, sees)
        logits[row, layer, cell] = net.read_out(x[:, 0])
    return logits
