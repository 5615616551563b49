"""Problems drawn as graphs, and the key to their colours."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon
from matplotlib.path import Path as Curve
from matplotlib.text import Text
from matplotlib.typing import ColorType

from helpers.drawing.canvas import BLUE, HEAT, PINK, RED, Figure, Size, figure, title
from helpers.drawing.labels import FONTS, plain, shown_names
from helpers.drawing.layout import CELL, CORNER, FONT_SIZE, Box, Layout, Route, lay_out
from helpers.tasks.problems import Edge, Node, Path, Problem

START, GOAL, OUTLINE = "#7FD6B8", "#F7C560", "#444"
HELD = LinearSegmentedColormap.from_list("held", ["#B98A4A", "white", "#9670E8"])
SCALE = ScalarMappable(Normalize(-1, 1), HELD)
# What `graph_key` calls each kind of mark. Matplotlib's own legends pass over a label with a `_`.
Line = tuple[str, ColorType, float, Literal["-", "--", ":"]]  # name, colour, width and dashes
KEY: dict[str, Line] = {
    "_path": ("shortest path", BLUE, 1.8, "-"),
    "_edge": ("other edge", "#888888", 0.9, "-"),
    "_changed": ("moved edge", PINK, 1.8, "-"),
    "_removed": ("where it was", PINK, 1.2, ":"),
    "_wrong": ("model's wrong step", RED, 1.5, "--"),
    "_attention": ("attention (wider is more)", colormaps[HEAT](0.55), 8, "-"),
}


class _Label(Text):
    """Text that is sized with the graph, so that it fits its node in a panel of any size."""

    def draw(self, renderer: RendererBase) -> None:
        (left, _), (right, _) = self.get_transform().transform([(0, 0), (FONT_SIZE, 0)])
        self.set_fontsize((right - left) / renderer.points_to_pixels(1.0))
        super().draw(renderer)


def edge_kinds(problem: Problem, path: Path | None, like: Problem | None = None) -> dict[Edge, str]:
    """How to draw each edge, and each wrong step of `path`, which need not be an edge at all."""
    true = set(pairwise(path if path and problem.is_shortest(path) else problem.path))
    kinds = {edge: "path" if edge in true else "edge" for edge in problem.edges}
    if like:
        kinds |= {edge: "changed" for edge in problem.edges if edge not in like.edges}
        kinds |= {edge: "removed" for edge in like.edges if edge not in problem.edges}
    for source, target in pairwise(path or ()):
        if source != target and {source, target} <= problem.children.keys():
            closer = source in problem.distance and target in problem.right_steps(source)
            if not closer:
                kinds[source, target] = "wrong"
    return kinds


def graph(
    ax: Axes,
    problem: Problem,
    name: str = "",
    *,
    path: Path | None = None,
    heat: Mapping[Edge, float] | None = None,
    rings: Mapping[Node, float] | None = None,
    like: Problem | None = None,
    held: Mapping[Node, float] | None = None,
    scale: ScalarMappable | None = None,
) -> None:
    """The start is green, the goal orange and the path blue; a `path` that errs is dashed red.

    A maze, whose nodes are (row, column) pairs, is drawn as a grid.

    Args:
        heat: A glow for each edge, from 0 to 1. `rings` is the same for nodes.
        like: Nodes stay where they are in that problem's drawing, and edges that differ are pink.
        held: A value for each node, which fills it. The start and the goal are then rings.
        scale: The colours of `held`, which `fig.colorbar(scale, ax=ax)` shows. By default, `SCALE`.

    >>> fig, ax = figure()
    >>> graph(ax, Problem([(0, 1), (0, 2)], start=0, goal=2), "a fork")
    """
    kinds = edge_kinds(problem, path, like)
    layout = lay_out(problem, like, kinds)
    for edge, kind in kinds.items():
        route = layout.routes[edge]
        if (share := (heat or {}).get(edge, 0)) > 0.02:
            _curve(ax, route, ec=_glow(share), lw=4 + 12 * share, label="_attention", zorder=0.5)
        _, colour, width, dashes = KEY[f"_{kind}"]
        if route.arrow or kind != "edge":  # a maze's passage is only a gap in a wall
            _curve(ax, route, ec=colour, lw=width, ls=dashes, label=f"_{kind}")
        if route.arrow:
            head = Polygon(route.arrow, color=colour, lw=0.5, clip_on=False, in_layout=False)
            ax.add_artist(head)
    for node, share in (rings or {}).items():
        if share > 0.02 and node in layout.boxes:
            glow = {"color": _glow(share), "lw": 4 + 12 * share}
            _box(ax, layout.boxes[node], **glow, label="_attention", zorder=0.5)

    held = held or {}
    colours = (scale or SCALE).to_rgba(np.array([*held.values()], float))
    fills: dict[Node, Any] = dict.fromkeys(
        [*problem.children, *(like or problem).children], "white"
    )
    fills |= zip(held, map(tuple, colours), strict=True)
    ends = {problem.start: START, problem.goal: GOAL}
    left, top, width, height = layout.frame
    ax.set(xlim=(left, left + width), ylim=(top + height, top), aspect="equal", anchor="N")
    if layout.walls:
        _cells(ax, layout, fills, ends)
    else:
        _nodes(ax, layout, fills if held else fills | ends, ends if held else {})
    title(ax, name)


def _nodes(ax: Axes, layout: Layout, fills: dict[Node, Any], rings: dict[Node, str]) -> None:
    for node, fill in fills.items():
        box = layout.boxes[node]
        outline = {"ec": rings[node], "lw": 3} if node in rings else {"ec": OUTLINE, "lw": 0.8}
        _box(ax, box, fc=fill, zorder=3, **outline)
        text = plain("\n".join(box.lines), 200)
        label = _Label(box.x, box.y, text, family=FONTS, ha="center", va="center", zorder=4)
        ax.add_artist(label).set_in_layout(False)
    ax.set_axis_off()


def _cells(ax: Axes, layout: Layout, fills: dict[Node, Any], ends: dict[Node, str]) -> None:
    """A maze has too many cells to label, so its axes count rows and columns."""
    centres = np.array([layout.boxes[node][:2] for node in fills])
    squares = centres[:, None] + CELL / 2 * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
    ax.add_collection(PolyCollection(list(squares), color=[*fills.values()], lw=0.2, zorder=0))
    ax.add_collection(LineCollection(layout.walls, color=OUTLINE, lw=1, capstyle="projecting"))
    for node, colour in ends.items():
        ax.plot(
            *layout.boxes[node][:2], "o", ms=9, mfc=colour, mec="black", clip_on=False, zorder=4
        )
    for axis, places in zip((ax.xaxis, ax.yaxis), centres.T, strict=True):
        numbers = np.unique(places // CELL)
        shown = numbers[:: 1 if len(numbers) <= 10 else 5 * (1 + len(numbers) // 50)]
        axis.set_ticks(CELL * shown, map(str, shown), fontsize=8)
    ax.set(xlabel="column", ylabel="row", facecolor=OUTLINE)


def inches(problem: Problem) -> Size:
    """The size of a panel in which its labels can be read: they are then of 8 points."""
    _, _, width, height = lay_out(problem).frame
    return 8 / FONT_SIZE * width / 72, 8 / FONT_SIZE * height / 72


def _glow(share: float) -> ColorType:
    return colormaps[HEAT](0.25 + 0.4 * share)


def _curve(ax: Axes, route: Route, **style: Any) -> None:
    curve = Curve(route.curve, [Curve.MOVETO] + [Curve.CURVE4] * (len(route.curve) - 1))
    patch = PathPatch(curve, fill=False, capstyle="round", clip_on=False, in_layout=False, **style)
    ax.add_artist(patch)


def _box(ax: Axes, box: Box, **style: Any) -> None:
    corner = box.x - box.width / 2, box.y - box.height / 2
    shape = f"round,pad=0,rounding_size={CORNER}"
    ax.add_artist(FancyBboxPatch(corner, box.width, box.height, shape, in_layout=False, **style))


def graph_key(fig: Figure, side: Literal["left", "center", "right"] = "center") -> None:
    """Under a figure, name each colour that its graphs use.

    >>> fig, ax = figure()
    >>> graph(ax, Problem([(0, 1)], start=0, goal=1))
    >>> graph_key(fig)
    >>> [text.get_text() for text in fig.legends[0].texts]
    ['start', 'goal', 'shortest path']
    """
    drawn = {artist.get_label() for ax in fig.axes for artist in ax.get_children()}
    fills: dict[str, ColorType] = {"start": START, "goal": GOAL}
    nodes = [
        Line2D([], [], label=name, ls="", marker="s", ms=8, mfc=fill, mec=OUTLINE)
        for name, fill in fills.items()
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

    >>> fig = graph_row([Problem([(0, 1), (0, 2)], start=0, goal=2)], ["a fork"])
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
    width, height = map(max, zip((5, 3), *(inches(problem) for problem, _ in shown), strict=True))
    fig, axes = figure(1, len(shown), (1 + width * len(shown), height + 0.8), squeeze=False)
    for ax, (problem, path) in zip(axes.flat, shown, strict=True):
        names = shown_names(problem.children) | {None: "?"}
        steps = ">".join(names.get(node, str(node)) for node in path)
        graph(ax, problem, textwrap.fill(f"the model says {steps}", int(11 * width)), path=path)
    graph_key(fig)
    return fig
