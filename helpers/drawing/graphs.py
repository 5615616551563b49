"""Problems drawn as graphs, and the key to their colours."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, Literal

import networkx as nx
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch
from matplotlib.typing import ColorType

from helpers.drawing.canvas import BLUE, GREY, HEAT, PINK, RED, Figure, Size, figure, plain, title
from helpers.tasks.problems import Edge, Node, Path, Problem

Places = dict[Node, tuple[float, float]]
START, GOAL, OUTLINE = "#7FD6B8", "#F7C560", "#444"
# What `graph_key` calls each kind of mark. Matplotlib's own legends pass over a label with a `_`.
KEY: dict[str, tuple[str, ColorType, float, Literal["-", "--"]]] = {  # name, colour, width, dashes
    "_path": ("shortest path", BLUE, 2, "-"),
    "_edge": ("other edge", GREY, 1, "-"),
    "_changed": ("changed edge", PINK, 2, "-"),
    "_wrong": ("model's wrong step", RED, 1.5, "--"),
    "_attention": ("attention (wider is more)", colormaps[HEAT](0.55), 8, "-"),
}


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

    >>> fig, ax = figure()
    >>> graph(ax, Problem([(0, 1), (0, 2)], start=0, goal=2), "a fork")
    """
    places = _places(frozenset(problem.edges))
    tree = len(problem.edges) < len(places)
    if like and not tree and like.children.keys() == problem.children.keys():
        places = _places(frozenset(like.edges))
    true = path if path and problem.is_shortest(path) else problem.path

    def arrow(edge: Edge, colour: ColorType, width: float, bend: float = 0, **style: Any) -> None:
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
            band = {"arrowstyle": "-", "shrinkA": 0, "shrinkB": 0}
            arrow(edge, glow, 4 + 14 * mass, bend, label="_attention", **band)
        kind = "_changed" if new else "_path" if edge in pairwise(true) else "_edge"
        _, colour, width, _ = KEY[kind]
        arrow(edge, colour, width, bend, label=kind)
    for edge in pairwise(path or ()):
        if edge not in pairwise(true) and {*edge} <= places.keys() and edge[0] != edge[1]:
            _, colour, width, dashes = KEY["_wrong"]
            arrow(edge, colour, width, -0.35, linestyle=dashes, label="_wrong")
    for node, mass in (rings or {}).items():
        if mass > 0.02:
            glow = colormaps[HEAT](0.25 + 0.4 * mass)
            ax.scatter(*places[node], 400 + 900 * mass, [glow], label="_attention")
    fills = {problem.start: START, problem.goal: GOAL}
    x, y = np.array(list(places.values())).T
    ax.scatter(x, y, 280, [fills.get(n, "white") for n in places], edgecolors=OUTLINE, zorder=3)
    for node, place in places.items():
        ax.text(*place, plain(node), ha="center", va="center_baseline", fontsize=8, zorder=4)
    ax.margins(0.07, 0.13)
    ax.autoscale_view()  # now, or the layout would measure the labels against stale limits
    ax.set_axis_off()
    title(ax, name)


def graph_key(fig: Figure, side: Literal["left", "center", "right"] = "center") -> None:
    """Under a figure, name each colour that its graphs use.

    >>> fig, ax = figure()
    >>> graph(ax, Problem([(0, 1)], start=0, goal=1))
    >>> graph_key(fig)
    >>> [text.get_text() for text in fig.legends[0].texts]
    ['start', 'goal', 'shortest path']
    """
    drawn = {artist.get_label() for ax in fig.axes for artist in ax.get_children()}
    nodes = [
        Line2D([], [], label=name, ls="", marker="o", ms=9, mfc=fill, mec=OUTLINE)
        for name, fill in (("start", START), ("goal", GOAL))
    ]
    lines = [
        Line2D([], [], label=name, color=colour, lw=width, ls=dashes)
        for kind, (name, colour, width, dashes) in KEY.items()
        if kind in drawn
    ]
    marks = nodes + lines
    place: Any = f"outside lower {side}"  # matplotlib lists its places as literals
    fig.legend(handles=marks, loc=place, ncols=len(marks), fontsize=8, frameon=False)


def graph_row(problems: Sequence[Problem], names: Sequence[str], size: Size = (11, 4)) -> Figure:
    """Problems side by side, each under its name, with a key.

    >>> fig = graph_row(helpers.sample("deep", 2), ["one tree", "another"])
    """
    fig, axes = figure(1, len(problems), size, squeeze=False)
    for ax, problem, name in zip(axes.flat, problems, names, strict=True):
        graph(ax, problem, name)
    graph_key(fig)
    return fig


def failures(wrong: Sequence[tuple[Problem, Path]], most: int = 2) -> Figure | None:
    """The first few problems, each with the model's wrong path. `None` if there are none.

    >>> fig = failures([(Problem([(0, 1), (0, 2)], start=0, goal=2), [0, 1])])
    """
    if not (shown := wrong[:most]):
        return None
    fig, axes = figure(1, len(shown), (1 + 5 * len(shown), 3.8), squeeze=False)
    for ax, (problem, path) in zip(axes.flat, shown, strict=True):
        steps = ">".join("?" if node is None else str(node) for node in path)
        graph(ax, problem, f"the model says {steps}", path=path)
    graph_key(fig)
    return fig
