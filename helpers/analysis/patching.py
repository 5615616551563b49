"""Patching maps: over the positions of one pair, or the roles or heads of a population."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from helpers.analysis.interventions import first_difference, first_true, plan, same_rows, writer
from helpers.analysis.pairs import MIN_GAP, NoGap, Pairs, unscored
from helpers.analysis.sites import HEAD_SITES, Site, as_mask
from helpers.arguments import Flag, MaybeWhole, checked, choose
from helpers.display import DrawsItself
from helpers.limits import require_memory
from helpers.models.batches import Batch, Mask
from helpers.models.planner import Planner, Posed, Reader
from helpers.models.reference import LAST, Chunk
from helpers.tasks.problems import Path, Problem

Cells = Bool[Tensor, "batch cell pos"]  # each cell is a set of positions, patched together


@dataclass(frozen=True)
class Patch(DrawsItself):
    """The normalised logit difference at the fork: 0 is the corrupted run's, 1 the clean run's."""

    effect: Float[Tensor, "layer pos"]
    labels: list[str]
    clean: Problem
    corrupted: Problem
    path: Path  # shared by both, up to the fork
    site: str


@dataclass(frozen=True)
class HeadMap(DrawsItself):
    """Each head's effect, as a ratio of means over pairs: 0 is the corrupted run, 1 the clean."""

    table: pd.DataFrame  # by layer and head: the `effect`, and `low` and `high` of its 95% interval
    n: int
    site: str

    @property
    def effect(self) -> Float[Tensor, "layer head"]:
        return torch.tensor(self.table["effect"].unstack().to_numpy(), dtype=torch.float32)


@checked
def patch(
    planner: Planner,
    clean: Posed,
    corrupted: Posed,
    *,
    site: str = "resid_pre",
    head: MaybeWhole = None,
    reverse: Flag = False,
) -> Patch:
    """Patch each layer and position of the clean run into the corrupted one.

    Args:
        site, head: What is patched: see `Site`.
        reverse: Patch the corrupted run into the clean one. The scale stays the same.

    >>> result = patch(helpers.load("trees"), "0>1,1>2,0>3|2:0", "0>1,1>2,0>3|3:0")
    >>> result.labels[-3], round(float(result.effect[0, -3]), 2)
    ('2 / 3', 1.0)
    """
    pair = unscored(planner, [(clean, corrupted)])
    cells = torch.eye(len(pair.clean.index), dtype=torch.bool)[None]
    differences, pair = _sweep(planner, pair, cells, site, [head] * cells.shape[1], reverse)
    if pair.gap.abs() < MIN_GAP:
        raise NoGap("The model answers both alike: try another pair.")
    effect = (differences[0] - pair.floor) / pair.gap
    both = zip(pair.clean.labels(), pair.corrupted.labels(), strict=True)
    labels = [ours if ours == theirs else f"{ours} / {theirs}" for ours, theirs in both]
    problems = pair.clean.problems[0], pair.corrupted.problems[0]
    return Patch(effect, labels, *problems, pair.clean.paths[0], site)


@checked
def patch_heads(
    planner: Planner,
    pairs: Pairs,
    *,
    where: Mask | None = None,
    site: str = "z",
    reverse: Flag = False,
) -> HeadMap:
    """Patch each head of each layer from the clean runs into the corrupted ones.

    Args:
        pairs: From `pairs.population`.
        where: The positions to patch, such as `pairs.clean.path`. By default, all of them.
        site: The head's output, `z`; or its `q`, `k`, `v` or `pattern`.
        reverse: Patch the corrupted runs into the clean ones. The scale stays the same.

    >>> from helpers.analysis.pairs import change_goal, population
    >>> planner = helpers.load("scc")
    >>> patch_heads(planner, population(planner, change_goal, "scc", 20)).effect.shape
    torch.Size([6, 4])
    """
    choose("site", site, HEAD_SITES)
    heads = range(planner.config.heads)
    cell = _read_cells(pairs, [pairs.clean.real if where is None else where])
    differences, pairs = _sweep(
        planner, pairs, cell.expand(-1, len(heads), -1), site, heads, reverse
    )
    recovered = differences - pairs.floor[:, None, None]
    index = pd.MultiIndex.from_product(
        [range(planner.config.layers), heads], names=["layer", "head"]
    )
    effects = [pairs.effect(column)[:3] for column in recovered.flatten(1).T]
    return HeadMap(pd.DataFrame(effects, index, ["effect", "low", "high"]), len(pairs), site)


def roles(pairs: Pairs, depth: int = 4) -> dict[str, Mask]:
    """Every position's role in the clean problem, with edges up to `depth` back from the goal.

    >>> from helpers.analysis.pairs import line_up
    >>> pair = line_up(helpers.load("trees"), [("0>1,0>2|1:0", "0>1,0>2|2:0")])
    >>> list(roles(pair, depth=1))
    ['rest', 'edge 1 back', 'goal', 'colon', 'fork']
    """
    batch = pairs.clean
    named = {f"edge {k} back": batch.back(k) for k in range(depth, 0, -1)}
    named |= {"goal": batch.back(0), "colon": batch.colon, "fork": batch.at(batch.last)}
    return {"rest": batch.real & ~torch.stack(list(named.values())).any(0)} | named


@checked
def sweep(
    planner: Planner,
    pairs: Pairs,
    cells: Cells | Mapping[str, Mask] | Sequence[Mask],
    site: str = "resid_pre",
    head: MaybeWhole = None,
    reverse: Flag = False,
) -> Float[Tensor, "batch layer cell"]:
    """The logit difference recovered by each cell at each layer. `pairs.effect` scales a column.

    A cell is a mask of positions that are patched together. Give a dict of them, as `roles` does,
    or a list, or a tensor in which they are stacked on axis 1.

    >>> from helpers.analysis.pairs import line_up
    >>> planner = helpers.load("trees")
    >>> pair = line_up(planner, [("0>1,0>2|1:0", "0>1,0>2|2:0")])
    >>> sweep(planner, pair, roles(pair)).shape
    torch.Size([1, 6, 8])
    """
    cells = _read_cells(pairs, cells)
    differences, pairs = _sweep(planner, pairs, cells, site, [head] * cells.shape[1], reverse)
    return differences - pairs.floor[:, None, None]


def _read_cells(pairs: Pairs, cells: Cells | Mapping[str, Mask] | Sequence[Mask]) -> Cells:
    rows, length = pairs.clean.real.shape
    named = isinstance(cells, Mapping | Sequence)
    if isinstance(cells, Mapping | Sequence):
        masks = cells.values() if isinstance(cells, Mapping) else cells
        cells = torch.stack([as_mask("A cell", mask) for mask in masks], 1)
    cells = as_mask("cells", cells)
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


@torch.no_grad()
def _sweep(
    planner: Planner,
    pairs: Pairs,
    cells: Cells,
    name: str,
    heads: Sequence[int | None],
    reverse: bool,
) -> tuple[Float[Tensor, "batch layer cell"], Pairs]:
    """The patched logit differences, and the pairs as this model scores them.

    Each cell has its own head, or `None` for all of them.
    """
    for head in heads:
        Site(name, 0, head=head).check(planner)
    planner.check_batch(pairs.clean)
    source, base = (pairs.corrupted, pairs.clean) if reverse else (pairs.clean, pairs.corrupted)
    shape = len(pairs), planner.config.layers, cells.shape[1]
    require_memory(4 * cells[..., 0].numel() * shape[1], "This map", "Patch fewer pairs at a time.")
    differences, unpatched = torch.empty(shape), torch.empty_like(pairs.logits)
    reader = planner.reader(len(pairs))
    all_heads = torch.ones(planner.config.heads, dtype=torch.bool)
    chosen = torch.stack(
        [all_heads if h is None else torch.arange(len(all_heads)) == h for h in heads]
    )
    first = torch.maximum(first_difference(source, base), first_true(cells.any(1)))
    for chunk in plan(reader, base, first):
        own_cells = cells[chunk.rows, :, : chunk.window.stop]
        donor, steps = same_rows(source, chunk), pairs.steps[chunk.rows]
        logits, plain = _patched(planner, reader, chunk, donor, name, own_cells, chosen, steps)
        differences[chunk.rows] = logits[..., 0] - logits[..., 1]
        unpatched[chunk.rows] = plain.flip(1) if reverse else plain
    return differences, replace(pairs, logits=unpatched)


def _patched(
    planner: Planner,
    reader: Reader,
    base: Chunk,
    source: Chunk,
    name: str,
    cells: Cells,
    heads: Bool[Tensor, "cell head"],
    steps: Int[Tensor, "batch 2"],
) -> tuple[Float[Tensor, "batch layer cell 2"], Float[Tensor, "batch source_and_base vocab"]]:
    """One chunk's logits for the two steps under each patch, and all of its logits unpatched.

    Only what a patch can change is run again: not the layers below it, nor the positions before
    it, nor any cell in which the two runs already agree.
    """
    sites = [Site(name, layer) for layer in range(planner.config.layers)]
    streams = [Site("resid_pre", site.layer).hook for site in sites]
    donor = reader.read(source, [*(site.hook for site in sites), LAST])
    own = reader.read(base, [*(site.hook for site in sites), *streams, LAST])
    unpatched = own[LAST].float().cpu().gather(1, steps)
    logits = unpatched[:, None, None].repeat(1, len(sites), cells.shape[1], 1)
    pos_axis = 2 if name == "pattern" else 1

    for site, stream in zip(sites, streams, strict=True):
        differs = (donor[site.hook] != own[site.hook]).movedim(pos_axis, 1).flatten(2).any(2).cpu()
        changed = cells[..., base.begin :] & (differs & base.batch.real[:, base.begin :])[:, None]
        row, cell = changed.any(2).nonzero().T
        if not len(row):
            continue
        jobs: Batch = base.batch[row]
        for job in reader.plan(jobs, base.begin + first_true(changed[row, cell])):
            rows, its_cell = row[job.rows], cell[job.rows]
            window = slice(job.begin - base.begin, job.window.stop - base.begin)
            mask = replace(site, where=cells[rows, its_cell, job.window]).mask(1)
            if name == "pattern":
                mask = mask & heads[its_cell, :, None, None]
                value = donor[site.hook][rows, :, window, : job.window.stop]
            else:
                mask = mask & heads[its_cell, None, :, None] if name in HEAD_SITES else mask
                value = donor[site.hook][rows, window]
            hooks = [(site.hook, writer(site, mask, value))]
            seen = reader.read(job, [LAST], hooks, resume=(site.layer, own[stream][rows, window]))
            logits[rows, site.layer, its_cell] = seen[LAST].float().cpu().gather(1, steps[rows])
    return logits, torch.stack([donor[LAST], own[LAST]], 1).float().cpu()
