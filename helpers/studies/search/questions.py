"""What the graphs model is asked in training: next steps in small random graphs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from random import Random
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from helpers.studies.depth.two_way import both_ways
from helpers.studies.search.model import Graphs
from helpers.tasks.problems import Shape, distances, parents_of

NO_ROUTE = 10**9  # the distance of a node that cannot reach the goal


def tangle(rng: Random, nodes: int, reach: int, span: int, extra: float, two_way: bool) -> Shape:
    """A tree that leads to node 0, and `extra` more edges a node.

    The tree's edges skip at most `reach` nodes, so a small one makes it deep. The others skip at
    most `span`, in either direction.
    """
    edges = {(node, rng.randrange(max(0, node - reach), node)) for node in range(1, nodes)}
    for _ in range(int(extra * nodes) + 1):
        source = rng.randrange(nodes)
        edges.add((source, (source + rng.randint(-span, span)) % nodes))
    if two_way:
        edges |= {(target, source) for source, target in edges}
    return sorted((a, b) for a, b in edges if a != b), nodes - 1, 0


def any_tangle(rng: Random, most_nodes: int, most_edges: int | None = None) -> Shape:
    """Deep or shallow, sparse or dense, one-way or two-way. Not every node need reach the goal."""
    nodes, two_way = rng.randint(6, most_nodes), rng.random() < 0.5
    reach, span = rng.choice([1, 2, 3, nodes]), rng.choice([2, 4, nodes])
    edges, _, goal = tangle(rng, nodes, reach, span, rng.choice([0.05, 0.2, 0.5, 1.5]), two_way)
    if two_way or rng.random() < 0.5:
        goal = rng.randrange(nodes)
    if most_edges and len(edges) > most_edges:
        edges = rng.sample(edges, most_edges)
        goal = rng.choice(edges)[1]
    return edges, goal, goal


def crowd(width: int, rungs: int = 10) -> Shape:
    """A frontier of about `width` edges, in which one node has a single edge and the rest many.

    A ladder leads away from that node and from one of the rest. If either is found late, the
    rungs, which bring a path no closer, look like right steps.
    """
    near = range(1, 1 + max(2, round((width / 20) ** 0.5)))
    far = range(near.stop, near.stop + max(1, width // len(near)))
    thin = range(far.stop, far.stop + rungs)
    thick = [far[0], *range(thin.stop, thin.stop + rungs - 1)]
    edges = [*product(near, [0]), *product(far, near), (thin[0], near[0])]
    edges += [
        *pairwise(thin[::-1]),
        *pairwise(thick[::-1]),
        *both_ways(zip(thin, thick, strict=True)),
    ]
    return edges, thin[-1], 0


def exam_graphs(nodes: int) -> dict[str, Shape]:
    """Four large graphs, by which the best try is chosen. No gradient comes from them."""
    rng = Random("exam")
    links = [*((0, leaf) for leaf in range(12, nodes)), *pairwise(range(12))]  # a star with a tail
    return {
        "long": tangle(rng, nodes // 10, reach=2, span=2, extra=0.2, two_way=True),
        "wide": tangle(rng, nodes, reach=nodes, span=nodes, extra=9, two_way=False),
        "crowd": crowd(10 * nodes),
        "hub": (both_ways(links), 0, 11),
    }


@dataclass(frozen=True)
class Questions:
    graphs: Graphs
    at: Int[Tensor, "graph question"]  # the node that the path has reached
    answers: Float[Tensor, "graph question node_and_ending"]  # equal shares of all the right ones

    def loss(self, logits: Tensor) -> Float[Tensor, ""]:
        """Next-token cross-entropy, less what ties make unavoidable.

        The rest of the vocabulary, which is bare labels and two marks, has logits of 0.
        """
        named = logits.shape[-1]
        log_probs = F.pad(logits, (0, named + 1)).log_softmax(-1)[..., :named]
        return F.kl_div(log_probs, self.answers, reduction="sum") / self.at.numel()

    def is_right(self, logits: Tensor) -> Tensor:
        """A right answer must lead clearly, so that no tie is won by luck."""
        right, wrong = logits * (self.answers > 0), logits * (self.answers == 0)
        return right.amax(-1) > 1.1 * wrong.amax(-1)


class Pool(NamedTuple):
    """Graphs to ask about, with each node's distance to the goal."""

    graphs: Graphs
    distance: Int[Tensor, "graph node"]

    @classmethod
    def of(cls, shapes: Sequence[Shape]) -> "Pool":
        edges: list[np.ndarray] = [np.array(listed) for listed, _, _ in shapes]
        nodes = 1 + max(listed.max() for listed in edges)
        distance = np.full((len(shapes), nodes), NO_ROUTE)
        for row, (listed, _, goal) in enumerate(shapes):
            found = distances(parents_of(listed), goal)
            distance[row, list(found)] = list(found.values())
        graphs = Graphs.of(edges, [goal for _, _, goal in shapes], nodes)
        return cls(graphs, torch.from_numpy(distance))

    def some(self, rows: Tensor) -> "Pool":
        return Pool(Graphs(*(part[rows] for part in self.graphs)), self.distance[rows])

    @property
    def depth(self) -> int:
        return int(self.distance[self.distance < NO_ROUTE].max())

    def questions(self, n: int, farthest: int, generator: torch.Generator) -> Questions:
        """At `n` nodes of each graph. Rare distances are favoured, since those are the far ones."""
        (sources, targets, padding, _), distance = self.graphs, self.distance
        level = distance.clamp(max=farthest + 1)
        chance = level.flatten().bincount()[level] ** -0.5 * (level <= farthest)
        at = chance.multinomial(n, replacement=True, generator=generator)

        is_closer = (distance.gather(1, targets) < distance.gather(1, sources)) & (padding == 0)
        is_right = is_closer[:, None] & (sources[:, None] == at[..., None])
        steps = torch.zeros(*at.shape, distance.shape[1], dtype=torch.float32)
        steps.scatter_add_(-1, targets[:, None].expand_as(is_right), is_right.float())
        answers = torch.cat([steps, distance.gather(1, at)[..., None] == 0], -1)
        return Questions(self.graphs, at, answers / answers.sum(-1, keepdim=True))
