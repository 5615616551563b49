"""Patching maps: over the positions of one pair, or the roles or heads of a population."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from helpers.analysis.engine import Engine, first_difference, first_true
from helpers.analysis.pairs import GAPS, MIN_GAP, NoGap, Pairs, line_up
from helpers.analysis.roles import edges_back, role_ids
from helpers.analysis.sites import HEAD_SITES, Edit, Site, as_mask
from helpers.arguments import Flag, MaybeWhole, checked, choose
from helpers.limits import require_memory
from helpers.models.batches import Mask
from helpers.models.planner import Planner, Posed
from helpers.models.reference import LOGITS, Chunk, Seen
from helpers.tasks.problems import Path, Problem

if TYPE_CHECKING:
    from helpers.drawing.canvas import Figure

Cells = Bool[Tensor, "batch cell pos"]  # each cell is a set of positions, patched together


@dataclass(frozen=True)
class Patch:
    """The normalised logit difference at the fork: 0 is the corrupted run's, 1 the clean run's."""

    effect: Float[Tensor, "layer pos"]
    labels: list[str]
    clean: Problem
    corrupted: Problem
    path: Path  # shared by both, up to the fork
    site: str

    def figure(self) -> "Figure":
        from helpers.drawing.results import patch_figure  # matplotlib takes a second

        return patch_figure(self)

    def _repr_png_(self) -> bytes:
        return self.figure()._repr_png_()


@dataclass(frozen=True)
class HeadMap:
    """Each head's effect, as a ratio of means over pairs: 0 is the corrupted run, 1 the clean."""

    table: pd.DataFrame  # by layer and head: the `effect`, and `low` and `high` of its 95% interval
    n: int
    site: str

    @property
    def effect(self) -> Float[Tensor, "layer head"]:
        return torch.tensor(self.table["effect"].unstack().to_numpy(), dtype=torch.float32)

    def figure(self) -> "Figure":
        from helpers.drawing.results import head_figure  # matplotlib takes a second

        return head_figure(self)

    def _repr_png_(self) -> bytes:
        return self.figure()._repr_png_()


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
    pair = line_up(planner, [(clean, corrupted)])
    cells = torch.eye(len(pair.clean.index), dtype=torch.bool)[None]
    recovered, pair = _sweep(planner, pair, cells, site, [head], reverse)
    if pair.gap.abs() < MIN_GAP:
        raise NoGap("The model answers both alike: try another pair.")
    effect = recovered[0, :, 0] / pair.gap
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
    heads = range(Site(site, 0).heads(planner))
    cell = _read_cells(pairs, [pairs.clean.real if where is None else where])
    recovered, pairs = _sweep(planner, pairs, cell, site, heads, reverse)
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
    names = "fork", "colon", "goal", *edges_back(depth), "rest"
    ids = role_ids([pairs.clean], names)
    return {name: (ids == names.index(name)) & pairs.clean.real for name in reversed(names)}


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
    recovered, pairs = _sweep(planner, pairs, _read_cells(pairs, cells), site, [head], reverse)
    recovered = recovered[:, :, 0].clone()
    GAPS[recovered] = pairs.gap
    return recovered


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
) -> tuple[Float[Tensor, "batch layer head cell"], Pairs]:
    """The logit differences that the patches recover, and the pairs on this model's scale."""
    layers = range(planner.config.layers)
    sites = [Site(name, layer, head=head) for layer in layers for head in heads]
    source, base = (pairs.corrupted, pairs.clean) if reverse else (pairs.clean, pairs.corrupted)
    engine = Engine(planner, base)
    engine.prepared([Edit(site, source) for site in sites])
    shape = len(pairs), len(sites), cells.shape[1]
    require_memory(4 * math.prod(shape), "This map", "Patch fewer pairs at a time.")
    differences, unpatched = torch.empty(shape), torch.empty(len(pairs), 2, len(planner.vocab))

    read = {LOGITS, *(site.hook for site in sites)}
    streams = {Site("resid_pre", layer).hook for layer in layers}
    first = torch.maximum(first_difference(source, base), first_true(cells.any(1)))
    for chunk in engine.chunks(first):
        donor, own = engine.run(chunk.of(source), read), engine.run(chunk, read | streams)
        both = torch.stack([donor[LOGITS], own[LOGITS]], 1).float().cpu()
        unpatched[chunk.rows] = both.flip(1) if reverse else both
        own_cells, steps = cells[chunk.rows, :, : chunk.window.stop], pairs.steps[chunk.rows]
        for index, site in enumerate(sites):
            logits = _patched(engine, chunk, site, own_cells, donor, own, steps)
            differences[chunk.rows, index] = logits[..., 0] - logits[..., 1]
    pairs = pairs.fixed(unpatched)
    return differences.unflatten(1, (len(layers), -1)) - pairs.floor[:, None, None, None], pairs


def _patched(
    engine: Engine,
    chunk: Chunk,
    site: Site,
    cells: Cells,
    donor: Seen,
    own: Seen,
    steps: Int[Tensor, "batch 2"],
) -> Float[Tensor, "batch cell 2"]:
    """One chunk's logits for the two steps, with each cell of a site patched in turn.

    Only what a patch can change is run again: not the layers below it, nor the positions before
    it, nor any cell in which the two runs already agree.
    """
    logits = own[LOGITS].float().cpu().gather(1, steps)[:, None].repeat(1, cells.shape[1], 1)
    differs = (donor[site.hook] != own[site.hook]).movedim(site.position_axis, 1)
    differs = differs.flatten(2).any(2).cpu() & chunk.batch.real[:, chunk.window]
    changed = cells[..., chunk.window] & differs[:, None]
    row, cell = changed.any(2).nonzero().T  # a job for each
    if not len(row):
        return logits

    def of_job(site: Site, whole: Tensor, job: Chunk) -> Tensor:
        window = slice(job.begin - chunk.begin, job.window.stop - chunk.begin)
        if site.name == "pattern":
            return whole[row[job.rows], :, window, : job.window.stop]
        return whole[row[job.rows], window]

    where, stream = replace(site, where=cells[row, cell]), Site("resid_pre", site.layer)
    edit = Edit(where, lambda old, job: of_job(site, donor[site.hook], job))
    for job in engine.reader.plan(chunk.batch[row], chunk.begin + first_true(changed[row, cell])):
        resume = site.layer, of_job(stream, own[stream.hook], job)
        patched = engine.run(job, [LOGITS], [edit], resume)[LOGITS].float().cpu()
        logits[row[job.rows], cell[job.rows]] = patched.gather(1, steps[row[job.rows]])
    return logits
