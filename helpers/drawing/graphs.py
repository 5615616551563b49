"""A problem, drawn as a graph."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

import networkx as nx
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch

from helpers.drawing.canvas import BLUE, GREY, HEAT, PINK, RED, plain, title
from helpers.tasks.problems import Edge, Node, Path, Problem

Places = dict[Node, tuple[float, float]]


@lru_cache(maxsize=64)
def _places(edges: frozenset[Edge]) -> Places:
    graph = nx.DiGraph(sorted(edges, key=repr))
    if not nx.is_branching(graph):
        flat = graph.to_undirected()
        return nx.kamada_kawai_layout(flat) if nx.is_connected(flat) else nx.circular_layout(flat)
    places: Places = {}

    def place(node: Node, depth: int) -> float:
        below = [place(child, depth + 1) for child in graph[node]]
        leaves = sum(not graph[other] for other in places)
        places[node] = (depth, float(np.mean(below)) if below else -leaves)
        return places[node][1]

    for root in [node for node, parents in graph.in_degree if not parents]:
        place(root, 0)
    return places


def graph(
    ax: Axes,
    problem: Problem,
    name: str = "",
    *,
    path: Path | None = None,
    heat: Mapping[Edge, float] | None = None,
    rings: Mapping[Node, float] | None = None,
    like: Problem | None = None,
) -> None:
    """The start is green, the goal orange and the path blue; a `path` that errs is dashed red.

    `heat` paints edges and `rings` nodes, from 0 to 1. Edges that `like` lacks are pink.
    """
    places = _places(frozenset(problem.edges))
    tree = len(problem.edges) < len(places)
    if like and not tree and like.children.keys() == problem.children.keys():
        places = _places(frozenset(like.edges))
    true = path if path and problem.is_shortest(path) else problem.path

    def arrow(edge: Edge, colour: Any, width: float, bend: float = 0, **style: Any) -> None:
        style = {"arrowstyle": "-|>", "mutation_scale": 11, "shrinkA": 9, "shrinkB": 9, **style}
        ends = places[edge[0]], places[edge[1]]
        curve = f"arc3,rad={bend}"
        ax.add_artist(
            FancyArrowPatch(*ends, color=colour, lw=width, connectionstyle=curve, **style)
        )

    for edge in problem.edges:
        new = like is not None and edge not in like.edges
        bend = 0.15 * (not tree and edge[::-1] in problem.edges)
        if heat and (mass := heat.get(edge, 0)) > 0.02:
            glow = colormaps[HEAT](0.25 + 0.4 * mass)
            arrow(edge, glow, 4 + 14 * mass, bend, arrowstyle="-", shrinkA=0, shrinkB=0)
        on_path = edge in pairwise(true)
        arrow(edge, PINK if new else BLUE if on_path else GREY, 2 if on_path or new else 1, bend)
    for edge in pairwise(path or ()):
        if edge not in pairwise(true) and {*edge} <= places.keys() and edge[0] != edge[1]:
            arrow(edge, RED, 1.5, -0.35, linestyle="--")
    for node, mass in (rings or {}).items():
        if mass > 0.02:
            ax.scatter(*places[node], 400 + 900 * mass, [colormaps[HEAT](0.25 + 0.4 * mass)])
    fills = {problem.start: "#7FD6B8", problem.goal: "#F7C560"}
    x, y = np.array(list(places.values())).T
    ax.scatter(x, y, 280, [fills.get(n, "white") for n in places], edgecolors="#444", zorder=3)
    for node, place in places.items():
        ax.text(*place, plain(node), ha="center", va="center_baseline", fontsize=8, zorder=4)
    ax.margins(0.07, 0.13)
    ax.autoscale_view()  # now, or the layout would measure the labels against stale limits
    ax.set_axis_off()
    title(ax, name)
