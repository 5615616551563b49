"""One-way graphs that are larger or denser than the paper's."""

from random import Random

from helpers.tasks.families import Family
from helpers.tasks.problems import Shape, children_of, distances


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


DAG = Family("dag", dag, lambda nodes: (nodes - 1, nodes * (nodes - 1) // 2))
