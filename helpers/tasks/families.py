"""Families of random graphs. Each draws a shape on the nodes 0..n-1; labels are added later."""

import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from random import Random

from helpers.arguments import choose
from helpers.tasks.forks import star
from helpers.tasks.problems import (
    MAX_EDGES,
    MAX_NODES,
    Edge,
    Problem,
    Shape,
    children_of,
    distances,
)
from helpers.tasks.prompts import parse
from helpers.tasks.two_way import grid, maze

NO_MORE = object()
# A user's own: a function of (rng) or (rng, nodes, edges) that returns or yields problems.
Generator = Callable[..., Problem | Shape | Iterator[Problem]]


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


def dag(rng: Random, nodes: int, edges: int) -> Shape:
    """A graph without cycles: up to four sources, and parents drawn from the earlier nodes."""
    sources = rng.randint(1, max(1, min(4, nodes // 4)))
    while nodes * (nodes - 1) - sources * (sources - 1) < 2 * edges:
        sources -= 1  # a dense graph has no room for them
    recent = rng.choice(
        (1, 2, 3)
    )  # the higher, the more parents are recent, and the deeper the graph

    def parent_of(node: int) -> int:
        return max(rng.randrange(node) for _ in range(rng.randint(1, recent)))

    graph = {(source, rng.randrange(sources, nodes)): None for source in range(sources)}
    for node in sorted(set(range(sources, nodes)) - {target for _, target in graph}):
        graph[parent_of(node), node] = None
    while len(graph) < edges:
        node = rng.randrange(sources, nodes)
        graph[parent_of(node), node] = None
    start = rng.randrange(sources)
    nearest_first = list(distances(children_of(graph), start))
    return list(graph), start, rng.choice(nearest_first[len(nearest_first) // 2 :])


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


def _tree_edges(nodes: int) -> tuple[int, int]:
    return nodes - 1, nodes - 1


FAMILIES = {
    family.name: family
    for family in (
        Family("uniform", uniform, _tree_edges),
        Family("deep", deep, _tree_edges),
        Family("twin", twin, _tree_edges),
        Family("chains", chains, _tree_edges),
        Family("scc", scc, lambda nodes: (nodes, nodes * (nodes - 1))),
        Family("dag", dag, lambda nodes: (nodes - 1, nodes * (nodes - 1) // 2)),
        Family("maze", maze, lambda nodes: (2 * (nodes - 1), 2 * len(grid(nodes)))),
    )
}
Source = str | Family | Generator | Iterable[Problem]


def find_family(source: Source) -> Family:
    """A family by its name, or one that draws from a user's generator or list of problems."""
    if isinstance(source, Family):
        return source
    if isinstance(source, str):
        choose("family", source, FAMILIES)
        return FAMILIES[source]
    if callable(source):
        name = getattr(getattr(source, "func", source), "__name__", "own")
        return Family(name, _drawing_from(source), _any_edges)
    if isinstance(source, Iterator):
        return Family("own", lambda rng, nodes, edges: _as_shape(next(source, NO_MORE)), _any_edges)
    if isinstance(source, Iterable) and (shapes := [_as_shape(problem) for problem in source]):
        return Family("own", lambda rng, nodes, edges: rng.choice(shapes), _any_edges, repr(shapes))
    raise ValueError(
        f"family is {source!r}. Give a name ({', '.join(FAMILIES)}), a function from a "
        "random.Random to a Problem, or a list of problems."
    )


def _any_edges(nodes: int) -> tuple[int, int]:
    return 1, nodes * (nodes - 1)


def _size_names(generate: Generator) -> dict[str, str]:
    """Which of a generator's parameters take `nodes` and `edges`: by name, or else by place."""
    parameters = list(inspect.signature(generate).parameters.values())
    bound = getattr(generate, "keywords", {})  # by functools.partial
    others = [p for p in parameters[1:] if p.name not in bound and p.kind is not p.VAR_KEYWORD]
    names = {p.name: p.name for p in others if p.name in ("nodes", "edges")}
    unnamed = [p.name for p in others if p.default is p.empty and p.name not in names]
    left = [size for size in ("nodes", "edges") if size not in names]
    if not parameters or len(unnamed) > len(left):
        raise ValueError(
            "A generator takes (rng) or (rng, nodes, edges), and draws only from that "
            "random.Random, so that a seed fixes what it gives."
        )
    return names | dict(zip(unnamed, left, strict=False))


def _drawing_from(generate: Generator) -> Callable[..., Shape]:
    names = _size_names(generate)
    running: dict[Random, Iterator[Problem]] = {}  # a generator that yields is not started again

    def draw(rng: Random, nodes: int, edges: int) -> Shape:
        if rng in running and (problem := next(running[rng], None)) is not None:
            return _as_shape(problem)
        sizes = {"nodes": nodes, "edges": edges}
        drawn = generate(rng, **{name: sizes[size] for name, size in names.items()})
        if not isinstance(drawn, Iterator):
            return _as_shape(drawn)
        running.clear()
        running[rng] = drawn
        return _as_shape(next(drawn, NO_MORE))

    return draw


def _as_shape(drawn: object) -> Shape:
    """What a user's generator gave, checked, with its nodes numbered from 0."""
    if isinstance(drawn, str):
        drawn = parse(drawn)
    elif isinstance(drawn, tuple) and len(drawn) == 3:
        drawn = Problem(*drawn)
    if not isinstance(drawn, Problem):
        gave = "no more problems" if drawn is NO_MORE else str(drawn)[:60]
        raise ValueError(
            f"The generator gave {gave}. Have it give a Problem, or (edges, start, goal), each "
            "time that it is asked."
        )
    number = {node: index for index, node in enumerate(drawn.children)}
    edges = [(number[a], number[b]) for a, b in drawn.edges]
    return edges, number[drawn.start], number[drawn.goal]


def fingerprint(family: Family, nodes: int, edges: int) -> str:
    """The name, and for a user's family a checksum, so that a changed generator is noticed."""
    if family is FAMILIES.get(family.name):
        return family.name

    def first_draws(seed: int) -> list[str]:
        rng = Random(seed)
        return [repr(family.draw(rng, nodes, edges)) for _ in range(64)]

    # Each step of training starts the generator afresh, with a seed of that step's own.
    draws = first_draws(0)
    if draws != first_draws(0) or (len(set(draws)) > 1 and draws == first_draws(1)):
        raise ValueError(
            f"family {family.name} does not depend on its seed alone, which training needs. Give "
            "a list, or a function that draws only from the `rng` that it is handed."
        )
    return f"{family.name}#{zlib.crc32(repr([draws, family.listed]).encode()):08x}"
