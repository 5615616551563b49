"""Tests of the paper's backward search: layer 0 reads the goal, and layer k the edge k steps back.

Each question is asked twice. Do the heads attend there? And is what they read enough for the model?
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from random import Random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from helpers.analysis.interventions import Edit, Site, intervene
from helpers.analysis.measurements import TARGETS, patterns
from helpers.analysis.pairs import Pairs, population
from helpers.models.batches import Batch, Mask
from helpers.models.planner import Planner
from helpers.stats import Check, estimate
from helpers.tasks.changes import Unusable, change_edge, change_goal, fork
from helpers.tasks.problems import Problem

MOST = 250  # graphs for a test here, since a knockout reruns whole prompts
NEAR = 3  # a search that goes two edges back decides a fork this far from the goal
PathAttention = Float[Tensor, "batch layer head step key"]


class Readers(NamedTuple):
    """The heads of one layer that a claim names."""

    layer: int
    heads: list[int]
    shift: int  # they look for an edge so many tokens after its own


def _later(mask: Mask, shift: int) -> Mask:
    return F.pad(mask, (shift, 0))[:, : mask.shape[1]]


def _long_paths(
    planner: Planner, n: int, shortest: int = 4, seed: int = 0
) -> tuple[Batch, PathAttention]:
    family, lengths = planner.task.main_family, range(shortest, 64)
    batch = planner.encode(planner.sample(family, min(n, MOST), lengths=lengths, seed=seed))
    return batch, patterns(planner, batch, slice(batch.start, None))


def _attention_back(
    batch: Batch, attention: PathAttention, layer: int, back: int, shift: int
) -> Float[Tensor, "batch head"]:
    """To the edge `back` steps from the goal, from the path positions that have yet to walk it."""
    keys = _later(batch.back(back), shift) & ~batch.query if back else batch.back(0)
    queries = (batch.path & (batch.index <= batch.last[:, None] - back))[:, batch.start :]
    weights = queries / queries.sum(1, keepdim=True)
    return torch.einsum("bhqk,bq,bk->bh", attention[:, layer], weights, keys.float())


def find_readers(planner: Planner, n: int, layers: Sequence[int]) -> list[Readers]:
    """In layer k, the heads that give the target k back half as much attention as the best one.

    A model may keep an edge on the tokens of the next one in the list, so those are tried too.
    The graphs have seed 1, and the tests' have seed 0.

    >>> find_readers(helpers.load("handbuilt"), 8, [1])
    [Readers(layer=1, heads=[0], shift=0)]
    """
    batch, attention = _long_paths(planner, n, seed=1)
    shifts = range(int((batch.edge_index == 0).sum(1).max()) + 1)
    found = []
    for k in layers:
        means = [_attention_back(batch, attention, k, k, shift).mean(0) for shift in shifts]
        most = max(by_head.max() for by_head in means)
        shift = next(shift for shift in shifts if means[shift].max() >= 0.9 * most)
        heads = (means[shift] >= means[shift].max() / 2).nonzero()[:, 0].tolist()
        found.append(Readers(k, heads, shift))
    return found


def heads_attend(planner: Planner, n: int, layers: Sequence[int]) -> list[Check]:
    """For each layer k, does its best head attend from the path to the target k back?

    >>> heads_attend(helpers.load("handbuilt"), 8, [1])[0].measured.low > 0.9
    True
    """
    batch, attention = _long_paths(planner, n)
    checks = []
    for k, _, shift in find_readers(planner, n, layers):
        by_head = _attention_back(batch, attention, k, k, shift)
        best = estimate(by_head[:, by_head.mean(0).argmax()])
        checks.append(Check(f"layer {k}'s attention to the {TARGETS[k]}", best, 0.5))
    return checks


def _change_nearby(clean: Problem, rng: Random, back: int) -> Problem:
    """Change the goal or an edge, so that the pair is fair to any model that has the search."""
    corrupted = change_edge(clean, rng, hops=back) if back else change_goal(clean, rng)
    node = fork(clean, corrupted)[0][-1]
    if max(clean.distance[node], corrupted.distance[node]) > NEAR:
        raise Unusable("its fork is far from the goal", "Try another problem.")
    # The changed token may be where the edge before it is kept, and hiding it would hide both.
    place = clean.edges.index(tuple(clean.path[-back - 1 :][:2])) if back else len(clean.edges)
    if place and clean.edges[place - 1] in {*pairwise(clean.path), *pairwise(corrupted.path)}:
        raise Unusable("its change follows an edge of the path", "Try another problem.")
    return corrupted


def hide_change(planner: Planner, pairs: Pairs, readers: Readers) -> list[Edit]:
    """Knockouts after which only `readers` can carry the changed goal or edge to another token.

    >>> from helpers.analysis.pairs import line_up
    >>> planner = helpers.load("handbuilt")
    >>> pair = line_up(planner, [("0>1,0>2|1:0", "0>1,0>2|2:0")])
    >>> [edit.site.layer for edit in hide_change(planner, pair, Readers(0, [0], 0))]
    [1, 2, 3, 4, 5]
    """
    batch = pairs.clean
    changed = batch.tokens != pairs.corrupted.tokens  # one token in each row
    edge = batch.edge_index[changed][:, None]
    own = torch.where(edge >= 0, batch.edge_index == edge, changed)
    kept = own | (_later(own, readers.shift) & ~batch.colon & ~batch.path)
    edits = []
    for layer in range(planner.config.layers):
        keys = kept if layer else own  # no other token has read anything before layer 0
        hidden = ~kept[:, :, None] & keys[:, None, :]
        others = [head for head in range(planner.config.heads) if head not in readers.heads]
        for head in others if layer == readers.layer else [None]:
            edits.append(Edit(Site("pattern", layer, hidden, head), "zero"))
    return edits


def _both_right(planner: Planner, pairs: Pairs, readers: Readers) -> Bool[Tensor, " batch"]:
    edits = hide_change(planner, pairs, readers)
    answers = [intervene(planner, run, edits).argmax(-1) for run in (pairs.clean, pairs.corrupted)]
    return (torch.stack(answers, 1) == pairs.steps).all(1)


def _enough(planner: Planner, pairs: Pairs, readers: Readers, back: int) -> Check:
    """The control lets no head read the change. Anything above 0 there would be a leak."""
    measured = _both_right(planner, pairs, readers)
    control = _both_right(planner, pairs[: max(8, len(pairs) // 4)], readers._replace(heads=[]))
    name = f"both right if only layer {readers.layer} reads the {TARGETS[back]} (control: none may)"
    return Check(name, estimate(measured), 0.8, control=estimate(control))


def heads_suffice(planner: Planner, n: int, layers: Sequence[int]) -> list[Check]:
    """Are both problems of a pair answered rightly, if only layer k's heads may read the change?

    >>> heads_suffice(helpers.load("handbuilt"), 8, [1])[0].measured.value
    1.0
    """
    checks = []
    for readers in find_readers(planner, n, layers):
        change, family = partial(_change_nearby, back=readers.layer), planner.task.main_family
        pairs = population(planner, change, family, min(n, MOST), lengths=range(2, 6))
        checks.append(_enough(planner, pairs, readers, readers.layer))
    return checks


def layer_3_attends_to_several(planner: Planner, n: int) -> list[Check]:
    """On each graph, the second most attention that the edges 3, 4 and 5 back get in layer 3.

    >>> layer_3_attends_to_several(helpers.load("handbuilt"), 8)[0].measured.high < 0.1
    True
    """
    (readers,) = find_readers(planner, n, [3])
    batch, attention = _long_paths(planner, n, shortest=6)  # so none of them leaves the start
    edges = [_later(batch.back(k), readers.shift) & ~batch.query for k in (3, 4, 5)]
    from_start = attention[:, 3, :, 0] @ torch.stack(edges, -1).float()
    second = from_start.median(-1).values
    best = estimate(second[:, second.mean(0).argmax()])
    return [Check("layer 3's attention to a second of the edges 3 to 5 back", best, 0.25)]


def layer_3_suffices_for_several(planner: Planner, n: int, pairs: dict[int, Pairs]) -> list[Check]:
    """`heads_suffice` for layer 3, on the edge that it does second best.

    Args:
        pairs: By k, pairs in which the edge k steps back is changed.

    >>> planner, pairs = helpers.load("trees"), {}
    >>> for k in (3, 4):
    ...     pairs[k] = population(planner, partial(change_edge, hops=k), "deep", 8)
    >>> layer_3_suffices_for_several(planner, 8, pairs)[0].measured.n
    8
    """
    (readers,) = find_readers(planner, n, [3])
    readers = readers._replace(heads=list(range(planner.config.heads)))
    checks = [_enough(planner, changed[:MOST], readers, k) for k, changed in pairs.items()]
    return [sorted(checks, key=lambda check: check.measured.value)[-2]]
