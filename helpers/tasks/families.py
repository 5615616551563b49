"""Random graph families, edge orders, and the split between training and evaluation graphs."""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from random import Random
from typing import Any

from helpers.tasks.problems import MAX_NODES, Edge, Node, Problem, children_of, distances

Shape = tuple[list[Edge], int, int]  # edges, start and goal, on nodes 0..n-1
ORDERS = ("shuffled", "backward", "forward")


class NoSuchProblem(ValueError):
    """No problem, or pair of problems, has what was asked for."""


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


FAMILIES: dict[str, Callable[[Random, int, int], Shape]] = {
    "uniform": uniform,
    "deep": deep,
    "twin": twin,
    "scc": scc,
}
TASKS = {"trees": ("uniform", "deep", "twin"), "scc": ("scc",)}


def choose(name: str, value: object, options: Collection[object]) -> None:
    if value not in list(options):
        raise ValueError(f"Unknown {name} {value!r}. Choose from {', '.join(map(str, options))}.")


def edge_count(family: str, nodes: int, edges: int | None = None) -> int:
    """The number of edges, checked; by default the paper's density."""
    choose("family", family, FAMILIES)
    if not 2 <= nodes <= MAX_NODES:
        raise ValueError(f"nodes is {nodes}. Choose from 2 to {MAX_NODES}.")
    low, high = (nodes - 1,) * 2 if family in TASKS["trees"] else (nodes, nodes * (nodes - 1))
    if edges is None:
        return min(high, nodes * 3 // 2)
    if not low <= edges <= high:
        allowed = low if low == high else f"{low} to {high}"
        raise ValueError(f"edges is {edges}, but {family} graphs of {nodes} nodes have {allowed}.")
    return edges


def is_held_out(edges: Iterable[Edge]) -> bool:
    """One labelled graph in eight is never trained on, whatever its edge order and query."""
    return zlib.crc32(bytes(chain.from_iterable(sorted(edges)))) % 8 == 0


def relabel(rng: Random, shapes: Sequence[Shape], labels: int, held_out: bool) -> list[Shape]:
    """Rename nodes at random, alike in every shape, until all lie on one side of the split."""
    for _ in range(5000):
        name = sorted(range(labels), key=lambda _: rng.random())
        named = [([(name[a], name[b]) for a, b in e], name[s], name[g]) for e, s, g in shapes]
        if all(is_held_out(edges) == held_out for edges, _, _ in named):
            return named
    return []  # a tiny graph may have no such labelling


def arrange(rng: Random, edges: Sequence[Edge], order: str, start: Node) -> list[Edge]:
    """List edges `shuffled`, `forward` (as a search from `start` meets them) or `backward`."""
    shuffled = sorted(edges, key=lambda _: rng.random())
    if order == "shuffled":
        return shuffled
    # A tree has many topological orders: draw a breadth-first, a depth-first or a random one.
    style = rng.choice((0, -1, None))
    children = children_of(shuffled)
    targets = {target for _, target in edges}
    roots = [node for node in children if node not in targets]
    listed = []
    for origin in (*roots, start, *children):
        frontier = [(origin, child) for child in children.pop(origin, ())]
        while frontier:
            edge = frontier.pop(rng.randrange(len(frontier)) if style is None else style)
            listed.append(edge)
            frontier += [(edge[1], child) for child in children.pop(edge[1], ())]
    return listed if order == "forward" else listed[::-1]


def stream(
    family: str,
    *,
    seed: int = 0,
    order: str = "shuffled",
    nodes: int = 16,
    edges: int | None = None,
    labels: int | None = None,
    lengths: Collection[int] | None = None,
) -> Iterator[Problem]:
    edges = edge_count(family, nodes, edges)
    choose("order", order, ORDERS)
    labels = labels or max(16, nodes)
    if not nodes <= labels <= MAX_NODES:
        raise ValueError(f"labels is {labels}. Choose from {nodes} to {MAX_NODES}.")
    rng, order_rng = Random(f"{family} {seed}"), Random(f"order {seed}")
    misses = 0
    while (misses := misses + 1) < 20_000:
        shape = graph, start, goal = FAMILIES[family](rng, nodes, edges)
        if lengths is None or distances(children_of(graph), start)[goal] in lengths:
            for graph, start, goal in relabel(rng, [shape], labels, held_out=True):
                yield Problem(arrange(order_rng, graph, order, start), start, goal)
                misses = 0
    raise NoSuchProblem(f"{family} graphs of {nodes} nodes have no paths of length {lengths}.")


def sample(family: str, n: int, **options: Any) -> list[Problem]:
    """`n` held-out problems. A smaller `n` gives a prefix; another `order`, the same graphs.

    The options are `seed`, `order`, `nodes`, `edges`, `labels` (nodes are named from this many
    numbers: 16, or `nodes` if that is more) and `lengths` (keep only paths of so many edges).
    """
    if n < 0:
        raise ValueError(f"n is {n}. Ask for 0 or more problems.")
    return list(islice(stream(family, **options), n))
