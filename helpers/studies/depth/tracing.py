"""Which edges of the path the query knows after each layer, found by patching.

The graphs are two equal arms from the start. To *cross* them at an edge is to swap its source with
its twin's: two tokens change, and the other first step becomes right. Tokens *know* the edge if
patching them from the uncrossed run brings back the old step. notebooks/language.py has the test.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from helpers.analysis import patching
from helpers.analysis.pairs import Pairs, line_up
from helpers.models.batches import Mask
from helpers.models.planner import Planner
from helpers.stats import Estimate, estimate
from helpers.tasks import forks
from helpers.tasks.problems import Problem, distances

QUERY, OTHER_EDGES = "query", "other edges"  # the tokens that are patched
ENDS = ("goal", "start")
DIRECTIONS = {("goal",): "backward", ("start",): "forward", ENDS: "both ways", (): "neither way"}
TOGETHER = 0.5  # an edge that arrives within so many layers of the last has no lead


@dataclass(frozen=True)
class Trace:
    """The logit differences that patches recover. Edge k back from the goal has index k - 1."""

    recovered: dict[str, Float[Tensor, "graph edge layer"]]  # by place, after each layer
    gap: Float[Tensor, "graph edge"]  # between the two unpatched runs

    @property
    def edges(self) -> range:
        """Those that can be crossed, counted back from the goal: all but the start's own."""
        return range(1, self.gap.shape[1] + 1)

    @property
    def layers(self) -> range:
        return range(self.recovered[QUERY].shape[2])

    def effects(self, place: str = QUERY) -> pd.DataFrame:
        """The effect of patching a place, by layer and crossed edge."""
        shares = self.recovered[place].sum(0) / self.gap.sum(0)[:, None]
        table = pd.DataFrame(shares.T.numpy(), self.layers, self.edges)
        return table.rename_axis(index="after layer", columns="edges back from the goal")

    def _waits(self) -> Float[Tensor, "graph edge"]:
        """For how many layers the query goes without knowing each edge.

        That is a ratio of means. It is spread over the graphs to first order, so that differences
        between edges can have intervals.
        """
        missing = (self.gap[..., None] - self.recovered[QUERY]).sum(-1)
        mean = missing.sum(0) / self.gap.sum(0)
        return mean + (missing - mean * self.gap) / self.gap.mean(0)

    def arrivals(self) -> dict[int, Estimate]:
        """The layer in which the query learns each edge, on average."""
        return dict(zip(self.edges, map(estimate, self._waits().T), strict=True))

    def delays(self) -> dict[int, Estimate]:
        """By how many layers each edge follows the next one toward the goal."""
        return dict(zip(self.edges[1:], map(estimate, self._waits().diff().T), strict=True))

    def lead(self, end: str) -> Estimate:
        """By how many layers the edge nearest an end arrives before the last edge to arrive."""
        waits = self._waits()
        return estimate(waits[:, waits.mean(0).argmax()] - waits[:, 0 if end == "goal" else -1])

    def direction(self) -> str:
        """A search starts from each end whose edge clearly leads."""
        return DIRECTIONS[tuple(end for end in ENDS if self.lead(end).low > TOGETHER)]

    def effect_on_other_edges(self) -> Estimate:
        """The largest effect, after any layer, of patching the edges that were not crossed."""
        by_layer = self.recovered[OTHER_EDGES].sum(1).T
        return max(estimate(recovered, per=self.gap.sum(1)) for recovered in by_layer)


def two_arms(planner: Planner, length: int, n: int, order: str = "shuffled") -> list[Problem]:
    """Held-out problems to trace, with a lookahead of `length`."""
    return planner.sample(partial(forks.star, arms=2, length=length), n, seed="trace", order=order)


def _other_edges(pairs: Pairs) -> Mask:
    """The tokens of all edges but the two that were crossed."""
    batch = pairs.clean
    changed = torch.zeros_like(batch.real)
    for row, (one, other) in enumerate(zip(batch.problems, pairs.corrupted.problems, strict=True)):
        crossed = [index for index, edge in enumerate(one.edges) if edge != other.edges[index]]
        changed[row] = torch.isin(batch.edge_index[row], torch.tensor(crossed))
    # A model may keep an edge on the token that follows it in the list, which tells nothing new.
    return batch.edges() & ~changed & ~changed.roll(1, 1)


def trace_search(planner: Planner, problems: Sequence[Problem]) -> Trace:
    """Cross two arms at each edge, and patch each place after each layer.

    Choose a length that the model solves: a guess has no search to trace.

    >>> planner = helpers.load("handbuilt")
    >>> trace = trace_search(planner, two_arms(planner, length=4, n=8))
    >>> [round(layer.value) for layer in trace.arrivals().values()]
    [1, 2, 3]
    """
    n, length = len(problems), len(problems[0].path) - 1
    if length < 2 or {(len(p.path) - 1, len(p.edges)) for p in problems} != {(length, 2 * length)}:
        raise ValueError("Give two arms of one length, 2 or more, as `two_arms` draws them.")
    crossed = [(p, cross(p, Random(0), k)) for p in problems for k in range(1, length)]
    return trace_pairs(planner, line_up(planner, crossed), n)


def trace_pairs(planner: Planner, pairs: Pairs, n: int) -> Trace:
    """The same on any `n` graphs. Each has a pair for each crossed edge, from the goal back."""
    masks = {QUERY: pairs.clean.query, OTHER_EDGES: _other_edges(pairs)}
    gap = pairs.gap  # first, since this run leaves the edge lists' keys and values for the sweep
    entering = patching.sweep(planner, pairs, [*masks.values()])

    # What leaves a layer enters the next. After the last, only the query is read.
    is_read = torch.tensor([place == QUERY for place in masks])
    after = torch.cat([entering[:, 1:], gap[:, None, None] * is_read], 1)
    after = (after * gap.sign()[:, None, None]).unflatten(0, (n, -1))  # as `Pairs.effect` does
    return Trace(dict(zip(masks, after.unbind(-1), strict=True)), gap.abs().view(n, -1))


def cross(problem: Problem, rng: Random, hops: int) -> Problem:
    """On two bare arms, swap the sources of the edge `hops` back and its twin on the other arm.

    >>> str(cross(Problem([(0, 1), (1, 2), (0, 3), (3, 4)], start=0, goal=2), Random(0), 1))
    '0>1,3>2,0>3,1>4|2:0'
    """
    top = next(child for child in problem.children[problem.start] if child != problem.path[1])
    ours, theirs = problem.path, [problem.start, *distances(problem.children, top)]
    sources = {ours[-hops]: theirs[-hops - 1], theirs[-hops]: ours[-hops - 1]}
    edges = [(sources.get(target, source), target) for source, target in problem.edges]
    return Problem(edges, problem.start, problem.goal)
