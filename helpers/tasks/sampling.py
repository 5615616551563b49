"""From shapes to problems: labels, edge orders, and the split that holds graphs out of training."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from random import Random

from helpers.inputs.arguments import (
    Count,
    MaybeWhole,
    Whole,
    checked,
    choose,
)
from helpers.inputs.generators import Source, find_family
from helpers.inputs.graphs import MAX_NODES
from helpers.inputs.samples import Lengths, Seed, check_count, read_lengths
from helpers.tasks.problems import Edge, Node, Problem, Shape, children_of, distances

ORDERS = ("shuffled", "backward", "forward")


class NoSuchProblem(ValueError):
    """No problem, or pair of problems, has what was asked for."""


def is_held_out(edges: Iterable[Edge]) -> bool:
    """One labelled graph in eight is never trained on, whatever its edge order and query."""
    return zlib.crc32(bytes(node % 256 for node in chain.from_iterable(sorted(edges)))) % 8 == 0


def relabel(rng: Random, shapes: Sequence[Shape], labels: int, held_out: bool) -> list[Shape]:
    """Rename nodes at random, alike in every shape, until all lie on one side of the split."""
    complete = len(shapes[0][0]) == labels * (labels - 1)  # then every labelling is the same graph
    for _ in range(1 if complete else 5000):
        keys = [rng.random() for _ in range(labels)]
        name = sorted(range(labels), key=keys.__getitem__)
        named = []
        for edges, start, goal in shapes:
            renamed = [(name[a], name[b]) for a, b in edges]
            if is_held_out(renamed) != held_out:
                break
            named.append((renamed, name[start], name[goal]))
        else:
            return named
    return []  # a tiny graph may have no such labelling


def arrange(rng: Random, edges: Sequence[Edge], order: str, start: Node) -> list[Edge]:
    """List edges `shuffled`, `forward` (as a search from `start` meets them) or `backward`.

    Training also lists them `by source`, as networkx does.
    """
    shuffled = sorted(edges, key=lambda _: rng.random())
    if order == "shuffled":
        return shuffled
    if order == "by source":
        place = {node: index for index, node in enumerate(dict(edges))}
        return sorted(shuffled, key=lambda edge: place[edge[0]])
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
    family: Source,
    *,
    seed: Seed = 0,
    order: str = "shuffled",
    nodes: int = 16,
    edges: int | None = None,
    labels: int | None = None,
    lengths: Lengths = None,
) -> Iterator[Problem]:
    """Held-out problems without end. `sample` describes the arguments."""
    family = find_family(family)
    edges, lengths = family.edge_count(nodes, edges), read_lengths(lengths)
    choose("order", order, ORDERS)
    labels = labels or max(16, nodes)
    if not nodes <= labels <= MAX_NODES:
        raise ValueError(f"labels is {labels}. Choose from {nodes} to {MAX_NODES}.")
    rng, order_rng = Random(f"{family.name} {seed}"), Random(f"order {seed}")
    patience = min(20_000, 1_000_000 // edges)
    wrong_length = unlabelled = 0
    while wrong_length < patience and unlabelled < 20:
        shape = graph, start, goal = family.draw(rng, nodes, edges)
        if max(map(max, graph)) >= labels:
            raise ValueError(
                f"{family.name} gave a graph of over {labels} nodes. Raise `nodes` to its size."
            )
        if lengths is not None and distances(children_of(graph), start)[goal] not in lengths:
            wrong_length += 1
            continue
        unlabelled += 1
        for graph, start, goal in relabel(rng, [shape], labels, held_out=True):
            yield Problem.unchecked(arrange(order_rng, graph, order, start), start, goal)
            wrong_length = unlabelled = 0
    if wrong_length == patience:
        raise NoSuchProblem(
            f"{family.name} graphs of {nodes} nodes have no paths of length {lengths}, or almost "
            "none. Choose other lengths, or more nodes."
        )
    raise NoSuchProblem(
        f"No {family.name} graph of {nodes} nodes and {edges} edges is held out of training: "
        "renaming its nodes gives too few different graphs. Choose fewer edges."
    )


@checked
def sample(
    family: Source,
    n: Count,
    *,
    seed: Seed = 0,
    order: str = "shuffled",
    nodes: Whole = 16,
    edges: MaybeWhole = None,
    labels: MaybeWhole = None,
    lengths: Lengths = None,
) -> list[Problem]:
    """`n` held-out problems. A smaller `n` gives a prefix; another `order`, the same graphs.

    Args:
        family: `uniform`, `deep`, `twin`, `chains`, `scc`, `dag` or `maze`; or your own
            generator, a function of `(rng)` or `(rng, nodes, edges)` that returns a Problem. Its
            nodes are renamed.
        order: How the edges are listed: `shuffled`, `forward` or `backward`.
        nodes, edges: The graphs' size. By default, edges have the paper's density.
        labels: Nodes are named from this many numbers: 16, or `nodes` if that is more.
        lengths: Keep only the problems whose path has one of these numbers of edges.

    >>> [len(problem.path) - 1 for problem in sample("deep", 2, lengths=[5])]
    [5, 5]
    """
    check_count(n, edges or nodes)
    problems = stream(
        family, seed=seed, order=order, nodes=nodes, edges=edges, labels=labels, lengths=lengths
    )
    return list(islice(problems, n))
