"""The graphs model: one block, looped, in which only the token that chooses the step thinks.

For each node, that token holds a few *marks* between 0 and 1, and a *tally*, which is a running
sum of the marks. All nodes share the weights. In a loop, one attention head scores each edge by
the marks at its two ends, or else rests. A layer of clipped ReLUs then gives each node new marks,
from its old ones and the attention that its edges got. A last head picks the step by the tallies.

The weights start random. `expansion` writes the same model out as an ordinary transformer.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

OfNodes = Float[Tensor, "graph node"]
OfEdges = Float[Tensor, "graph edge"]
Marks = Float[Tensor, "graph node mark"]
MOST_LOOPS = 20_000
NEGLIGIBLE = 1e-30  # of attention: a CPU is very slow with numbers that are much smaller


class Graphs(NamedTuple):
    """Edge lists with numbered nodes, filled out to one size."""

    sources: Int[Tensor, "graph edge"]
    targets: Int[Tensor, "graph edge"]
    padding: OfEdges  # to add to scores: 0 on an edge, and minus infinity on a filler
    goals: OfNodes  # 1 at a goal

    @classmethod
    def of(
        cls, edges: Sequence[np.ndarray], goals: Sequence[int | list[int]], nodes: int
    ) -> "Graphs":
        """From each graph's (source, target) rows, and its goal or list of goals."""
        ends = np.full((2, len(edges), max(map(len, edges))), -1)
        is_goal = np.zeros((len(edges), nodes), np.float32)
        for row, (listed, goal) in enumerate(zip(edges, goals, strict=True)):
            ends[:, row, : len(listed)] = listed.T
            is_goal[row, goal] = 1
        padding = np.where(ends[0] < 0, -np.inf, 0).astype(np.float32)
        return cls(*map(torch.from_numpy, (*ends.clip(0), padding, is_goal)))


class State(NamedTuple):
    marks: Marks
    tally: OfNodes
    attention: OfEdges  # in the loop that led here


def scale(weight: Tensor) -> Tensor:
    """A factor that must grow by many powers of ten is learnt as its logarithm."""
    return (3 * weight).exp()


def attend(scores: Float[Tensor, "*batch edge"], rest: Tensor) -> Float[Tensor, "*batch key"]:
    """A softmax over the edges and one more key, last, at which a head can rest."""
    keys = torch.cat([scores, rest.expand(*scores.shape[:-1], 1)], -1)
    return F.threshold(keys.softmax(-1), NEGLIGIBLE, 0)


class Search(nn.Module):
    def __init__(self, marks: int) -> None:
        super().__init__()
        self.goal = nn.Parameter(torch.randn(marks))  # the first marks: this at the goal,
        self.blank = nn.Parameter(torch.zeros(marks))  # added to this everywhere

        self.query = nn.Parameter(torch.randn(marks, 2))  # for an edge's source, and its target
        self.rest = nn.Parameter(torch.zeros(()))
        self.sharpness = nn.Parameter(torch.zeros(()))

        self.keep = nn.Parameter(torch.eye(marks) + 0.1 * torch.randn(marks, marks))
        self.read = nn.Parameter(0.5 * torch.randn(2, marks))  # attention on edges out, and in
        self.gain = nn.Parameter(torch.zeros(marks))
        self.bias = nn.Parameter(torch.zeros(marks))
        self.count = nn.Parameter(0.3 * torch.randn(marks))

        self.last_sharpness = nn.Parameter(torch.zeros(()))
        self.last_rest = nn.Parameter(torch.zeros(()))
        self.own_edge = nn.Parameter(torch.tensor(0.5))
        self.confidence = nn.Parameter(torch.tensor(0.6))

    @classmethod
    def random(cls, marks: int, seed: int) -> Self:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return cls(marks).float()

    # The weights as they act, with their scales multiplied in.

    def head(self) -> tuple[Float[Tensor, "mark 2"], Float[Tensor, ""]]:
        """The loop's query, and its score for resting."""
        sharpness = scale(self.sharpness)
        return sharpness * self.query, sharpness * self.rest

    def mixing(self) -> Float[Tensor, "mark_and_2 mark"]:
        return torch.cat([self.keep, scale(self.gain) * self.read])

    # The forward pass.

    def clip(self, x: Marks) -> Marks:
        """The MLP's activation, which is `relu(x) - relu(x - 1)`."""
        return x.clamp(0, 1)

    def states(self, graphs: Graphs, thinning: Tensor | None = None) -> Iterator[State]:
        """Before the first loop, and then after each. Training scales attention by `thinning`."""
        sources, targets, padding, goals = graphs
        (query, rest), mixing, zeros = self.head(), self.mixing(), torch.zeros_like(goals)
        marks = self.clip(goals[..., None] * self.goal + self.blank)
        tally, attention = zeros, torch.zeros_like(padding)
        while True:
            yield State(marks, tally, attention)
            as_source, as_target = (marks @ query).unbind(-1)
            scores = as_source.gather(1, sources) + as_target.gather(1, targets) + padding
            attention = attend(scores, rest)[:, :-1]
            if thinning is not None:
                attention = attention * thinning
            read = [zeros.scatter_add(1, ends, attention)[..., None] for ends in (sources, targets)]
            tally = tally + marks @ self.count
            marks = self.clip(torch.cat([marks, *read], -1) @ mixing + self.bias)

    def until_settled(self, graphs: Graphs, most: int) -> Iterator[State]:
        """`states`, up to the first loop that changes no mark. No later one could change any."""
        before = None
        for state in islice(self.states(graphs), most + 1):
            yield state
            if before is not None and state.marks.equal(before):
                return
            before = state.marks

    def edge_scores(self, graphs: Graphs, tally: OfNodes) -> OfEdges:
        """The last head scores an edge by how much the tally rises along it."""
        rise = tally.gather(1, graphs.targets) - tally.gather(1, graphs.sources)
        return scale(self.last_sharpness) * rise + graphs.padding

    def logits(
        self,
        graphs: Graphs,
        scores: OfEdges,
        at: Int[Tensor, "graph question"],
        crowding: Tensor | float = 0,
    ) -> Float[Tensor, "graph question node_and_ending"]:
        """With the path `at` a node: of a step to each node, and of the ending.

        The last head adds a bonus to the edges out of that node. Each edge passes its attention to
        its target's logit, and resting ends the path. Training takes `crowding` off the bonus.
        """
        is_own = graphs.sources[:, None] == at[..., None]
        scores = scores[:, None] + (crowding - scale(self.own_edge)) * ~is_own
        attention = attend(scores, scale(self.last_sharpness) * self.last_rest)
        ending = graphs.goals.shape[1]
        named = F.pad(graphs.targets, (0, 1), value=ending)[:, None].expand_as(attention)
        logits = attention.new_zeros(*at.shape, ending + 1).scatter_add(-1, named, attention)
        return scale(self.confidence) * logits
