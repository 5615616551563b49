"""Families of random graphs. Each draws a shape on the nodes 0..n-1; labels are added later."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from random import Random

from helpers import registry
from helpers.inputs.graphs import MAX_EDGES, MAX_NODES
from helpers.tasks.forks import star
from helpers.tasks.problems import Edge, Shape


def uniform(rng: Random, nodes: int, edges: int) -> Shape:
    """A uniformly random rooted tree: the first visits of a random walk (Aldous-Broder)."""
    tree: list[Edge] = []
    here = 0
    for new in range(1, nodes):
        while (step := int(rng.random() * nodes)) < new:
            here = step
        tree.append((here, new))
        here = new
    inner = {source for source, _ in tree}
    return tree, 0, rng.choice([node for node in range(nodes) if node not in inner])


def _two_chains(rng: Random, nodes: int, path: int, decoy: int, bare_ends: set[int]) -> Shape:
    """A path and a decoy from the root, with the other nodes hung on to make a binary tree."""
    used = path + decoy + 1
    tree = [*pairwise(range(path + 1)), *pairwise([0, *range(path + 1, used)])]
    room = {node: 2 for node in range(used) if node not in bare_ends}
    for source, _ in tree:
        room[source] -= 1
    for new in range(used, nodes):
        parent = rng.choice([node for node, free in room.items() if free])
        tree.append((parent, new))
        room[parent] -= 1
        room[new] = 2
    return tree, 0, path


def deep(rng: Random, nodes: int, edges: int) -> Shape:
    path = rng.randint(1, nodes - 1)
    spare = nodes - 1 - path
    return _two_chains(rng, nodes, path, rng.randint(1, spare) if spare else 0, {path})


def twin(rng: Random, nodes: int, edges: int) -> Shape:
    if nodes < 5:  # no room for two equal chains
        return deep(rng, nodes, edges)
    longest = (nodes - 1) // 2
    length = rng.randint(max(2, longest - 2), longest)
    return _two_chains(rng, nodes, length, length, {length, 2 * length})


def chains(rng: Random, nodes: int, edges: int) -> Shape:
    """Two equal chains and nothing else, of any length from 2 that fits in so many nodes."""
    if nodes < 5:
        return deep(rng, nodes, edges)
    return star(rng, arms=2, length=rng.randint(2, (nodes - 1) // 2))


def hard(rng: Random, nodes: int, edges: int) -> Shape:
    """The `deep` trees that are learnt last: a far goal, and a decoy as long as can be."""
    path = rng.randint(nodes // 2, nodes * 11 // 16)
    return _two_chains(rng, nodes, path, nodes - 1 - path, {path})


def scc(rng: Random, nodes: int, edges: int) -> Shape:
    """A strongly connected graph: a cycle, then ears through new nodes, then random edges."""
    ears = rng.randint(0, min(6, edges - nodes, nodes - 2))
    cuts = [*sorted(rng.sample(range(2, nodes), ears)), nodes]
    graph = dict.fromkeys(pairwise([*range(cuts[0]), 0]))
    for old, new in pairwise(cuts):
        ear = [rng.randrange(old), *range(old, new), rng.randrange(old)]
        graph.update(dict.fromkeys(pairwise(ear)))
    while len(graph) < edges:
        source, target = rng.randrange(nodes), rng.randrange(nodes)
        if source != target:
            graph[source, target] = None
    start, goal = rng.sample(range(nodes), 2)
    return list(graph), start, goal


@dataclass(frozen=True)
class Family:
    name: str
    draw: Callable[..., Shape]  # of `rng`, `nodes` and `edges`
    edge_range: Callable[[int], tuple[int, int]]  # the fewest and the most edges on so many nodes
    listed: str = field(default="", repr=False)  # all of a user's list, for its checksum

    def edge_count(self, nodes: int, edges: int | None = None) -> int:
        """The number of edges, checked; by default the paper's density."""
        if not 2 <= nodes <= MAX_NODES:
            raise ValueError(f"nodes is {nodes}. Choose from 2 to {MAX_NODES}.")
        low, high = self.edge_range(nodes)
        high = min(high, MAX_EDGES)
        if edges is None:
            return max(low, min(high, nodes * 3 // 2))
        if not low <= edges <= high:
            allowed = low if low == high else f"{low} to {high}"
            raise ValueError(
                f"edges is {edges}, but {self.name} graphs of {nodes} nodes have {allowed}."
            )
        return edges

    def edges_within(self, nodes: int, most: int) -> int:
        """As many edges as the family allows on so many nodes, up to `most`."""
        return min(most, self.edge_range(nodes)[1])

    def largest_within(self, nodes: int, edges: int) -> tuple[int, int]:
        """The most nodes, and then edges, within these limits. A maze runs out of edges first."""
        nodes = next((n for n in range(nodes, 1, -1) if self.edge_range(n)[0] <= edges), 2)
        return nodes, self.edges_within(nodes, edges)


def _tree_edges(nodes: int) -> tuple[int, int]:
    return nodes - 1, nodes - 1


UNIFORM = Family("uniform", uniform, _tree_edges)
DEEP = Family("deep", deep, _tree_edges)
TWIN = Family("twin", twin, _tree_edges)
CHAINS = Family("chains", chains, _tree_edges)
SCC = Family("scc", scc, lambda nodes: (nodes, nodes * (nodes - 1)))
FAMILIES: Mapping[str, Family] = registry.OnDemand(registry.FAMILIES)
