"""Patching maps: over the positions of one pair, or the roles or heads of a population."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from helpers.analysis.engine import Engine
from helpers.analysis.metrics import Metric, Recovered, Scale, name_of
from helpers.analysis.pairs import MIN_GAP, Pairs, line_up
from helpers.analysis.roles import edges_back, role_mask
from helpers.analysis.sites import HEAD_SITES, Edit, Site
from helpers.inputs.arguments import Flag, MaybeWhole, Number, checked, choose
from helpers.inputs.edits import Cells, read_cells, read_metric
from helpers.inputs.limits import require_memory
from helpers.inputs.posed import Posed
from helpers.interop.reference import LOGITS, Reference, in_order
from helpers.models.batches import Mask
from helpers.models.planner import Planner
from helpers.speed.sweeps import quick_sweep
from helpers.tasks.problems import Path, Problem

if TYPE_CHECKING:
    from helpers.drawing.canvas import Figure


@dataclass(frozen=True)
class Patch:
    """The effect of each patch at the fork: 0 is the corrupted run's score, 1 the clean run's."""

    effect: Float[Tensor, "layer pos"]
    labels: list[str]
    clean: Problem
    corrupted: Problem
    path: Path  # shared by both, up to the fork
    site: str
    metric: str
    gap: float  # between the two runs' logit differences; for a population, its mean size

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
    metric: str
    gap: float  # between the two runs' logit differences; for a population, its mean size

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
    neuron: int | Sequence[int] | None = None,
    reverse: Flag = False,
    metric: str | Metric = "logit_diff",
    min_gap: Number = MIN_GAP,
) -> Patch:
    """Patch each layer and position of the clean run into the corrupted one.

    Args:
        site, head, neuron: What is patched: see `Site`.
        reverse: Patch the corrupted run into the clean one. The scale stays the same.
        metric: A name in `metrics.METRICS`, or a function like those.
        min_gap: If the two runs' logit differences are closer than this, the map is refused.

    >>> result = patch(helpers.load("trees"), "0>1,1>2,0>3|2:0", "0>1,1>2,0>3|3:0")
    >>> result.labels[-3], round(float(result.effect[0, -3]), 2)
    ('2 / 3', 1.0)
    """
    pair = line_up(planner, [(clean, corrupted)])
    cells = torch.eye(len(pair.clean.index), dtype=torch.bool)[None]
    recovered = _recovered(
        planner, pair, [Site(site, 0, None, head, neuron)], cells, metric, reverse
    )
    metric, pair = recovered.scale
    gap = pair.mean_gap(min_gap)
    effect = recovered.as_subclass(Tensor)[0, :, 0] / pair.gap_in(metric)
    both = zip(pair.clean.labels(), pair.corrupted.labels(), strict=True)
    labels = [ours if ours == theirs else f"{ours} / {theirs}" for ours, theirs in both]
    problems = pair.clean.problems[0], pair.corrupted.problems[0]
    return Patch(effect, labels, *problems, pair.clean.paths[0], site, name_of(metric), gap)


@checked
def patch_heads(
    planner: Planner,
    pairs: Pairs,
    *,
    where: Mask | None = None,
    site: str = "z",
    reverse: Flag = False,
    metric: str | Metric = "logit_diff",
    min_gap: Number = MIN_GAP,
) -> HeadMap:
    """Patch each head of each layer from the clean runs into the corrupted ones.

    Args:
        pairs: From `pairs.population`.
        where: The positions to patch, such as `pairs.clean.path`. By default, all of them.
        site: The head's output, `z`; or its `q`, `k`, `v` or `pattern`.
        reverse: Patch the corrupted runs into the clean ones. The scale stays the same.
        metric, min_gap: As for `patch`.

    >>> from helpers.analysis.pairs import change_goal, population
    >>> planner = helpers.load("scc")
    >>> patch_heads(planner, population(planner, change_goal, "scc", 20)).effect.shape
    torch.Size([6, 4])
    """
    choose("site", site, HEAD_SITES)
    heads = range(planner.heads_at(Site(site, 0).hook))
    cell = read_cells(pairs, [pairs.clean.real if where is None else where])
    places = [Site(site, 0, head=head) for head in heads]
    recovered = _recovered(planner, pairs, places, cell, metric, reverse)
    metric, pairs = recovered.scale
    index = pd.MultiIndex.from_product(
        [range(planner.config.layers), heads], names=["layer", "head"]
    )
    effects = [pairs.effect(column, min_gap)[:3] for column in recovered.flatten(1).T]
    table = pd.DataFrame(effects, index, ["effect", "low", "high"])
    return HeadMap(table, len(pairs), site, name_of(metric), pairs.mean_gap(min_gap))


def roles(pairs: Pairs, depth: int = 4) -> dict[str, Mask]:
    """Every position's role in the clean problem, with edges up to `depth` back from the goal.

    >>> from helpers.analysis.pairs import line_up
    >>> pair = line_up(helpers.load("trees"), [("0>1,0>2|1:0", "0>1,0>2|2:0")])
    >>> list(roles(pair, depth=1))
    ['rest', 'edge 1 back', 'goal', 'colon', 'fork']
    """
    names = "fork", "colon", "goal", *edges_back(depth), "rest"
    ids = torch.stack([role_mask(pairs.clean, name) for name in names]).int().argmax(0)  # the first
    return {name: (ids == names.index(name)) & pairs.clean.real for name in reversed(names)}


@checked
def sweep(
    planner: Planner,
    pairs: Pairs,
    cells: Cells | Mapping[str, Mask] | Sequence[Mask],
    site: str = "resid_pre",
    head: MaybeWhole = None,
    reverse: Flag = False,
    *,
    neuron: int | Sequence[int] | None = None,
    metric: str | Metric = "logit_diff",
) -> Float[Tensor, "batch layer cell"]:
    """The metric recovered by each cell at each layer. `pairs.effect` scales a column.

    A cell is a mask of positions that are patched together. Give a dict of them, as `roles` does,
    or a list, or a tensor in which they are stacked on axis 1.

    >>> from helpers.analysis.pairs import line_up
    >>> planner = helpers.load("trees")
    >>> pair = line_up(planner, [("0>1,0>2|1:0", "0>1,0>2|2:0")])
    >>> sweep(planner, pair, roles(pair)).shape
    torch.Size([1, 6, 8])
    """
    place = Site(site, 0, None, head, neuron)
    return _recovered(planner, pairs, [place], read_cells(pairs, cells), metric, reverse)[:, :, 0]


def plain_sweep(
    planner: Planner,
    pairs: Pairs,
    sites: Sequence[Site],
    cells: Cells,
    metric: Metric,
    reverse: bool,
) -> tuple[Float[Tensor, "batch site cell"], Pairs]:
    """Activation patching, one run for each site and cell. It gives the scores, and their scale."""
    source, base = (pairs.corrupted, pairs.clean) if reverse else (pairs.clean, pairs.corrupted)
    model, pairs = Reference(planner.model), pairs.scored_by(planner).fixed()
    scores = torch.empty(len(pairs), len(sites), cells.shape[1])
    for chunk in in_order(base):
        cache = model.read(chunk.of(source), [site.hook for site in sites])
        for (index, site), cell in product(enumerate(sites), range(cells.shape[1])):
            mask = replace(site, where=cells[chunk.rows, cell]).mask(planner).to(model.device)

            def copy(
                old: Tensor, hook: object, new: Tensor = cache[site.hook], at: Tensor = mask
            ) -> Tensor:
                return torch.where(at, new, old)

            logits = model.read(chunk, [LOGITS], [(site.hook, copy)])[LOGITS].float().cpu()
            scores[chunk.rows, index, cell] = metric(logits, pairs[chunk.rows].fork())
    return scores, pairs


@torch.no_grad()
def _recovered(
    planner: Planner,
    pairs: Pairs,
    places: Sequence[Site],
    cells: Cells,
    metric: str | Metric,
    reverse: bool,
) -> Recovered:
    """The metric above the corrupted run's, by pair, layer, place and cell."""
    layers, metric = range(planner.config.layers), read_metric(metric)
    sites = [replace(place, layer=layer) for layer in layers for place in places]
    Engine(planner, pairs.corrupted).prepared([Edit(site, pairs.clean) for site in sites])
    size = 4 * len(pairs) * len(sites) * cells.shape[1]
    require_memory(size, "This map", "Patch fewer pairs at a time.")

    run = quick_sweep if planner.fast else plain_sweep
    scores, pairs = run(planner, pairs, sites, cells, metric, reverse)
    floor = metric(pairs.logits[:, 1], pairs.fork()).float()
    recovered = (
        (scores - floor[:, None, None]).unflatten(1, (len(layers), -1)).as_subclass(Recovered)
    )
    recovered.scale = Scale(metric, pairs)
    return recovered
