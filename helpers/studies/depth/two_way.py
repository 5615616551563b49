"""Graphs in which every edge can be taken in both directions."""

from collections.abc import Iterable
from random import Random

from helpers.tasks.families import Family
from helpers.tasks.problems import Edge, Shape, children_of


def both_ways(links: Iterable[Edge]) -> list[Edge]:
    return sorted({edge for a, b in links if a != b for edge in ((a, b), (b, a))})


def grid(nodes: int) -> list[Edge]:
    """The links between neighbouring cells, in rows that make a square as nearly as they can."""
    width = round(nodes**0.5)
    across = [(cell - 1, cell) for cell in range(nodes) if cell % width]
    return across + [(cell - width, cell) for cell in range(width, nodes)]


def maze(rng: Random, nodes: int, edges: int) -> Shape:
    """A tree of passages through a grid. Any further edges are gaps in its walls.

    It is dug on from the newest cell, or else from any. A third of mazes are dug from the newest
    alone, which is depth-first search, and gives the longest passages.
    """
    neighbours, winding = children_of(both_ways(grid(nodes))), rng.choice((0.5, 0.8, 1))
    open_cells, passages = [rng.randrange(nodes)], list[Edge]()
    dug = set(open_cells)
    while open_cells:
        cell = open_cells[-1] if rng.random() < winding else rng.choice(open_cells)
        if not (solid := [other for other in neighbours[cell] if other not in dug]):
            open_cells.remove(cell)
            continue
        open_cells.append(new := rng.choice(solid))
        dug.add(new)
        passages.append((min(cell, new), max(cell, new)))
    walls = sorted(set(grid(nodes)).difference(passages))
    start, goal = rng.sample(range(nodes), 2)
    return both_ways(passages + rng.sample(walls, edges // 2 - len(passages))), start, goal


MAZE = Family("maze", maze, lambda nodes: (2 * (nodes - 1), 2 * len(grid(nodes))))
