"""`patching.plain_sweep`, running again only what each patch can change."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.analysis.engine import Engine
from helpers.analysis.metrics import Fork, Metric
from helpers.analysis.pairs import Pairs
from helpers.analysis.sites import Edit, Site
from helpers.inputs.edits import Cells
from helpers.interop.reference import LOGITS, Chunk, Seen, in_order
from helpers.models.planner import Planner
from helpers.speed.fast import Fast
from helpers.speed.windows import first_difference, first_true


def quick_sweep(
    planner: Planner,
    pairs: Pairs,
    sites: Sequence[Site],
    cells: Cells,
    metric: Metric,
    reverse: bool,
) -> tuple[Float[Tensor, "batch site cell"], Pairs]:
    source, base = (pairs.corrupted, pairs.clean) if reverse else (pairs.clean, pairs.corrupted)
    engine = Engine(planner, base)
    scores = torch.empty(len(pairs), len(sites), cells.shape[1])
    unpatched = torch.empty(len(pairs), 2, len(planner.vocab))

    read = {LOGITS, *(site.hook for site in sites)}
    streams = {Site("resid_pre", site.layer).hook for site in sites}
    first = torch.maximum(first_difference(source, base), first_true(cells.any(1)))
    for chunk in engine.chunks(first):
        donor, own = engine.run(chunk.of(source), read), engine.run(chunk, read | streams)
        both = torch.stack([donor[LOGITS], own[LOGITS]], 1).float().cpu()
        unpatched[chunk.rows] = both.flip(1) if reverse else both
        own_cells = cells[chunk.rows, :, : chunk.window.stop]
        right, wrong = pairs.steps[chunk.rows].unbind(1)
        fork = Fork(right, wrong, unpatched[chunk.rows, 0])
        for index, site in enumerate(sites):
            scores[chunk.rows, index] = _patched(
                engine, chunk, site, own_cells, donor, own, metric, fork
            )
    return scores, pairs.fixed(unpatched)


def _patched(
    engine: Engine,
    chunk: Chunk,
    site: Site,
    cells: Cells,
    donor: Seen,
    own: Seen,
    metric: Metric,
    fork: Fork,
) -> Float[Tensor, "batch cell"]:
    """One chunk's scores, with each cell of a site patched in turn.

    Only what a patch can change is run again: not the layers below it, nor the positions before
    it, nor any cell in which the two runs already agree.
    """
    scores = metric(own[LOGITS].float().cpu(), fork).float()[:, None].repeat(1, cells.shape[1])
    differs = (donor[site.hook] != own[site.hook]).movedim(site.position_axis, 1)
    differs = differs.flatten(2).any(2).cpu() & chunk.batch.real[:, chunk.window]
    changed = cells[..., chunk.window] & differs[:, None]
    row, cell = changed.any(2).nonzero().T  # a job for each
    if not len(row):
        return scores

    def of_job(site: Site, whole: Tensor, job: Chunk) -> Tensor:
        window = slice(job.begin - chunk.begin, job.window.stop - chunk.begin)
        if site.name == "pattern":
            return whole[row[job.rows], :, window, : job.window.stop]
        return whole[row[job.rows], window]

    where, stream = replace(site, where=cells[row, cell]), Site("resid_pre", site.layer)
    edit = Edit(where, lambda old, job: of_job(site, donor[site.hook], job))
    jobs, first = chunk.batch[row], chunk.begin + first_true(changed[row, cell])
    for job in (
        engine.reader.plan(jobs, first) if isinstance(engine.reader, Fast) else in_order(jobs)
    ):
        resume = site.layer, of_job(stream, own[stream.hook], job)
        patched = engine.run(job, [LOGITS], [edit], resume)[LOGITS].float().cpu()
        rows = row[job.rows]
        scores[rows, cell[job.rows]] = metric(patched, Fork(*(x[rows] for x in fork))).float()
    return scores
