"""How far a search has got after each layer, from which end, and on which tokens.

The graphs are two equal chains from the start. To *cross* them at an edge is to swap its source
with its twin's: two tokens change, and the other first step becomes right. Wherever a patch undoes
that, the model holds *news* of the edge. notebooks/depth.py explains the criteria.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers.analysis import patching
from helpers.analysis.pairs import line_up
from helpers.analysis.search import cross
from helpers.models.batches import Batch, Mask
from helpers.models.english import English
from helpers.models.planner import Planner
from helpers.stats import UNDEFINED, Estimate, estimate
from helpers.tasks import forks, words
from helpers.tasks.problems import Problem, distances

QUERY, OTHER_EDGES = "query", "other edges"
ENDS = ("goal", "start")
DIRECTIONS = {("goal",): "backward", ("start",): "forward", ENDS: "both ways", (): "neither way"}
SPANS = {"1": (1, 1), "2 or 3": (2, 3), "4 or more": (4, torch.inf)}  # in edges along the chains
JUMP = 1.5  # edges gained at one end in one layer: half way between one step and two
RELAYED = 0.25  # the share of the news that other edges' tokens must hold
TOGETHER = 0.5  # news that comes within so many layers of the last counts as coming last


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
        """The share of each edge's news that a place holds after each layer."""
        shares = self.recovered[place].sum(0) / self.gap.sum(0)[:, None]
        table = pd.DataFrame(shares.T.numpy(), self.layers, self.edges)
        return table.rename_axis(index="after layer", columns="edges back from the goal")

    def share(self, place: str, layer: int) -> Estimate:
        """The same, over all the edges."""
        return estimate(self.recovered[place][:, :, layer].sum(1), per=self.gap.sum(1))

    def _waits(self) -> Float[Tensor, "graph edge"]:
        """For how many layers the query goes without an edge's news.

        That is a ratio of means. It is spread over the graphs to first order, so that differences
        between edges can have intervals.
        """
        missing = (self.gap[..., None] - self.recovered[QUERY]).sum(-1)
        mean = missing.sum(0) / self.gap.sum(0)
        return mean + (missing - mean * self.gap) / self.gap.mean(0)

    def arrivals(self) -> dict[int, Estimate]:
        """The layer that brings each edge's news to the query, on average."""
        return dict(zip(self.edges, map(estimate, self._waits().T), strict=True))

    def delays(self) -> dict[int, Estimate]:
        """By how many layers each edge's news follows that of the next edge toward the goal."""
        return dict(zip(self.edges[1:], map(estimate, self._waits().diff().T), strict=True))

    def last_to_arrive(self) -> range:
        """The stretch of edges whose news is the last to reach the query: where the ends meet."""
        waits = self._waits().mean(0).nan_to_num()
        late = (waits >= waits.max() - TOGETHER).nonzero()
        return self.edges[int(late.min()) : int(late.max()) + 1]

    def lead(self, end: str) -> Estimate:
        """By how many layers the news of the edge nearest an end comes before the last news."""
        waits = self._waits()
        return estimate(waits[:, waits.mean(0).argmax()] - waits[:, 0 if end == "goal" else -1])

    def ends(self) -> tuple[str, ...]:
        """The ends from which the query's search starts: those whose news clearly leads."""
        return tuple(end for end in ENDS if self.lead(end).low > TOGETHER)

    def direction(self) -> str:
        return DIRECTIONS[self.ends()]

    def _sides(self) -> dict[str, slice]:
        """Each end's edges. If the last news is of one end only, all are the other end's."""
        late = self.last_to_arrive()
        at_goal, at_start = self.edges[0] in late, self.edges[-1] in late
        if at_goal != at_start or len(self.edges) == 1:
            return {"goal" if at_start else "start": slice(None)}
        middle = late[(len(late) - 1) // 2]
        return {"goal": slice(middle), "start": slice(middle, None)}

    def _in_edges(self, recovered: Float[Tensor, "graph edge"], side: slice) -> Estimate:
        return estimate(recovered[:, side].sum(1), per=self.gap[:, side].mean(1))

    def reach(self, place: str = QUERY) -> dict[str, dict[int, Estimate]]:
        """How many edges' news a place holds after each layer, on each side of the meeting."""
        held = self.recovered[place]
        return {
            end: {layer: self._in_edges(held[..., layer], side) for layer in self.layers}
            for end, side in self._sides().items()
        }

    def gains(self) -> dict[tuple[str, int], Estimate]:
        """How many edges each layer adds to the query's reach, by end and layer."""
        held = self.recovered[QUERY]
        added = held.diff(prepend=torch.zeros_like(held[..., :1]))
        return {
            (end, layer): self._in_edges(added[..., layer], side)
            for end, side in self._sides().items()
            for layer in self.layers
        }

    def largest_gain(self) -> Estimate:
        return max(self.gains().values())

    def most_relayed(self) -> Estimate:
        """The largest share of the news that other edges' tokens hold after any layer."""
        return max((self.share(OTHER_EDGES, layer) for layer in self.layers), default=UNDEFINED)

    def growth(self) -> str:
        """How the reach grows: by "steps", by "merging", or "unclear" if the two signs differ."""
        gain, relayed = self.largest_gain(), self.most_relayed()
        if gain.low > JUMP and relayed.low > RELAYED:
            return "merging"
        return "steps" if gain.high < JUMP and relayed.high < RELAYED else "unclear"


def _places(batch: Batch, length: int, crossed: Int[Tensor, " batch"]) -> dict[str, Mask]:
    """Groups of tokens. An edge and its twin on the other chain are always in the same group."""
    depths = {problem: distances(problem.children, problem.start) for problem in {*batch.problems}}
    back = batch.per_edge(lambda problem, edge: length - depths[problem][edge[0]])
    changed = back == crossed[:, None]
    # A model may keep an edge on the token that follows it in the list, which is no relay.
    others = batch.edges() & ~changed & ~changed.roll(1, 1)
    places = {
        QUERY: batch.query,
        "goal and colon": batch.query & ~batch.path,
        "fork": batch.path,
        OTHER_EDGES: others,
        "last edges": others & (back == 1),
        "first edges": others & (back == length),
    }
    for end, away in zip(ENDS, (crossed[:, None] - back, back - crossed[:, None]), strict=True):
        for span, (least, most) in SPANS.items():
            places[f"{span} toward the {end}"] = others & (away >= least) & (away <= most)
    return places


def chains(planner: Planner, length: int, n: int, order: str = "shuffled") -> list[Problem]:
    """Held-out pairs of chains, each of `length` edges.

    In English, the nouns are those of one token that take "a", so that any two can be swapped.
    """
    draw = partial(forks.star, arms=2, length=length)
    problems = planner.sample(draw, n, seed="trace", order=order)
    if not isinstance(planner.encoder, English):
        return problems
    short = [noun for noun in words.nouns("unseen") if len(planner.encoder.step_tokens(noun)) == 1]
    nouns, rng = [noun for noun in short if noun[0] not in "aeiou"], Random(0)
    return [
        Problem(*words.in_words(rng, (list(p.edges), p.start, p.goal), nouns)) for p in problems
    ]


def trace(planner: Planner, problems: Sequence[Problem], only: Sequence[str] = ()) -> Trace:
    """Cross pairs of chains of one length at each edge, and patch each place after each layer.

    Choose a length that the model solves: a guess has no search to trace. To save time, `only`
    names the places: `QUERY` tells the direction, and with `OTHER_EDGES` also the growth.

    >>> planner = helpers.load("handbuilt")
    >>> result = trace(planner, chains(planner, length=4, n=8))
    >>> [round(edges.value) for edges in result.reach()["goal"].values()]
    [0, 1, 2, 3, 3, 3]
    >>> result.direction(), result.growth()
    ('backward', 'steps')
    """
    n, length = len(problems), len(problems[0].path) - 1
    if length < 2 or {(len(p.path) - 1, len(p.edges)) for p in problems} != {(length, 2 * length)}:
        raise ValueError("Give pairs of chains of one length, 2 or more, as `chains` draws them.")
    edges = range(1, length)
    pairs = line_up(planner, [(p, cross(p, Random(0), k)) for p in problems for k in edges])
    places = _places(pairs.clean, length, torch.tensor(edges).repeat(n))
    places = {place: places[place] for place in only or places}
    entering = patching.sweep(planner, pairs, places)

    # What leaves a layer enters the next. After the last, only the fork is read.
    is_read = torch.tensor([place in (QUERY, "fork") for place in places])
    after = torch.cat([entering[:, 1:], pairs.gap[:, None, None] * is_read], 1)
    after = (after * pairs.gap.sign()[:, None, None]).unflatten(0, (n, -1))  # as `Pairs.effect`
    return Trace(dict(zip(places, after.unbind(-1), strict=True)), pairs.gap.abs().view(n, -1))
