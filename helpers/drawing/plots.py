"""Pictures. They take data and an `Axes`, and never run a model."""

import io
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import cycle, pairwise
from pathlib import Path as FilePath
from textwrap import fill
from typing import TYPE_CHECKING, Any

import matplotlib.figure
import networkx as nx
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.image import AxesImage
from matplotlib.patches import FancyArrowPatch
from numpy.typing import ArrayLike
from PIL import Image

from helpers import files
from helpers.stats import Check, Estimate
from helpers.tasks.problems import Edge, Node, Path, Problem

if TYPE_CHECKING:
    import pandas as pd

    from helpers.analysis.patching import Patch

# Okabe and Ito's colours, which are safe for colour-blind readers.
BLUE, ORANGE, GREEN, RED, PINK, SKY = COLOURS = (
    "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
)  # fmt: skip
GREY, HEAT = "#AAAAAA", "Purples"
SIGNED = LinearSegmentedColormap.from_list("signed", ["#B2182B", "white", "#124984"], 255)
Places = dict[Node, tuple[float, float]]


class Figure(matplotlib.figure.Figure):
    """A figure that shows itself in a notebook without pyplot, in few bytes."""

    def encode(self, format: str = "png", dpi: int = 90) -> bytes:
        buffer = io.BytesIO()
        undated = {"CreationDate": None} if format == "pdf" else None
        self.savefig(buffer, format=format, dpi=dpi, metadata=undated)
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        picture = Image.open(io.BytesIO(self.encode())).convert("RGB")
        picture.quantize(256, Image.Quantize.MAXCOVERAGE).save(buffer, "png")
        return buffer.getvalue()

    def save(self, folder: str | FilePath, name: str) -> "Figure":
        """Write `figures/NAME.png` and `.pdf` under `folder`."""
        for format in ("png", "pdf"):
            files.write(FilePath(folder, "figures", f"{name}.{format}"), self.encode(format, 140))
        return self


def figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (10, 3.4), **options: Any
) -> tuple[Figure, Any]:
    fig = Figure(size, layout="constrained")
    return fig, fig.subplots(rows, columns, **options)


def plain(label: object, longest: int = 14) -> str:
    """A user's label as text: never mathematics, and never wider than the plot."""
    text = str(label)
    return (text if len(text) <= longest else text[: longest - 1] + "…").replace("$", r"\$")


def title(ax: Axes, text: str) -> None:
    ax.set_title(plain(text, 200), fontsize=10, y=1)  # placing it by hand saves a layout pass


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


def _text_for_ticks(ax: Axes, below: bool, labels: Mapping[int, str]) -> None:
    """Far quicker to draw than ticks, where no layout has to make room for them."""
    style: dict[str, Any] = {"fontsize": 6.5, "ha": "right", "va": "center"}
    style |= {"rotation": 90 * below, "rotation_mode": "anchor"}
    style["transform"] = ax.get_xaxis_transform() if below else ax.get_yaxis_transform()
    for index, label in labels.items():
        x, y = (index, -0.03) if below else (-0.006, index)
        ax.text(x, y, label, **style)


def heatmap(
    ax: Axes,
    values: ArrayLike,
    columns: Sequence[object],
    rows: Sequence[object] | None = None,
    name: str = "",
    *,
    signed: bool = False,
    limit: float = 1,
) -> AxesImage:
    """`signed` centres the colours on zero. A small grid shows its numbers."""
    grid = np.asarray(values, float)
    colours, low = (SIGNED, -limit) if signed else (HEAT, 0)
    image = ax.imshow(grid, colours, vmin=low, vmax=limit, aspect="auto", interpolation="nearest")
    for axis, labels in ((ax.xaxis, columns), (ax.yaxis, rows or range(len(grid)))):
        many = len(labels) > 20
        # Separators need no label, and the others are legible without them.
        shown = {i: plain(x, 40) for i, x in enumerate(labels) if not (many and x == ",")}
        if many and not ax.figure.get_layout_engine():
            _text_for_ticks(ax, axis is ax.xaxis, shown)
            shown = {}
        axis.set_ticks(list(shown), list(shown.values()), fontsize=6.5 if many else 8)
        axis.set_tick_params(length=1.5, pad=1.5)
    if len(columns) > 20:
        ax.tick_params("x", rotation=90)
    elif any(len(str(label)) > 4 for label in columns):
        for label in ax.get_xticklabels():
            label.set(rotation=35, ha="right", rotation_mode="anchor")
    for (y, x), value in np.ndenumerate(grid) if grid.shape[1] <= 14 else ():
        if abs(value) >= 0.05 * limit:
            ink = "white" if abs(value) > 0.6 * limit else "black"
            ax.text(x, y, f"{value:.2f}", ha="center", va="center", fontsize=7, color=ink)
    title(ax, name)
    return image


def attention_grid(
    panels: Mapping[str, ArrayLike],
    labels: Sequence[str],
    columns: int = 2,
    signed: bool = False,
    problem: Problem | None = None,
) -> Figure:
    """Whole attention patterns: each row is a token, and shows what that token reads."""
    rows = -(-len(panels) // columns)
    side = max(5, len(labels) / 11)
    fig, axes = figure(rows, columns, (side * columns + 0.6, side * rows), squeeze=False)
    for ax, (name, pattern) in zip(axes.flat, panels.items(), strict=False):
        image = heatmap(ax, pattern, labels, labels, name, signed=signed)
        ax.set(xlabel="key: the token read", ylabel="query: the token reading")
    for ax in axes.flat[len(panels) :]:
        ax.set_axis_off()
    if problem and len(panels) < axes.size:
        graph(axes.flat[-1], problem)
    fig.colorbar(image, ax=axes, shrink=0.7 / rows, pad=0.01, label="attention")
    return fig


def patch_map(ax: Axes, result: "Patch") -> AxesImage:
    image = heatmap(ax, result.effect, result.labels, None, f"patching {result.site}", signed=True)
    ax.set(ylabel="layer", xlabel="token patched (clean / corrupted); the last is the fork")
    return image


def patch_figure(result: "Patch") -> Figure:
    fig = Figure((12, 4.6), layout="constrained")
    axes = fig.subplot_mosaic([["clean", "map"], ["corrupted", "map"]], width_ratios=[2, 3])
    graph(axes["clean"], result.clean, "clean")
    graph(axes["corrupted"], result.corrupted, "corrupted", like=result.clean)
    label = "normalised logit difference (0 corrupted, 1 clean)"
    fig.colorbar(patch_map(axes["map"], result), label=label, pad=0.01)
    return fig


def curves(ax: Axes, series: Mapping[str, Mapping[Any, Estimate | float]], **labels: Any) -> None:
    """A line for each series, with a band where its points have intervals."""
    for index, (name, points) in enumerate(series.items()):
        values = [p[:3] if isinstance(p, tuple) else (p, p, p) for p in points.values()]
        value, low, high = np.array(values, float).reshape(-1, 3).T
        colour, dashes = COLOURS[index % 6], ("-", "--", ":")[index // 6 % 3]
        marker = "os^Dv*"[index % 6] if len(points) < 20 else ""
        ax.plot(list(points), value, dashes, color=colour, marker=marker, ms=4, label=name)
        ax.fill_between(list(points), low, high, color=colour, alpha=0.2, linewidth=0)
    whole = all(isinstance(x, int | np.integer) for points in series.values() for x in points)
    if whole and ax.get_xscale() == "linear":
        ax.locator_params("x", integer=True)
    title(ax, labels.pop("title", ""))
    ax.set(**labels)
    ax.spines[["top", "right"]].set_visible(False)
    if any(series):
        ax.legend(fontsize=7.5, framealpha=0.7, edgecolor="none")


def from_log(log: Sequence[dict[str, Any]], field: str, name: str = "{}") -> dict[str, dict]:
    """One field of a training log, as series over steps."""
    series: dict[str, dict] = {}
    for entry in log:
        for key, value in entry.get(field, {}).items():
            share = value[0] / value[1] if field == "forks" else value
            series.setdefault(name.format(key), {})[entry["step"]] = share
    return dict(sorted(series.items()))


def learning_curves(log: Sequence[dict[str, Any]]) -> Figure:
    fig, axes = figure(1, 3, (11, 3))
    loss = {"": {entry["step"]: entry["loss"] for entry in log}}
    curves(axes[0], loss, title="training loss", yscale="log")
    curves(axes[1], from_log(log, "accuracy"), title="whole path right (held out)")
    attention = from_log(log, "attention", "layer {}")
    curves(axes[2], attention, title="layer k's attention, k edges back")
    for ax in axes:
        ax.set(xlabel="step", xscale="log")
    return fig


def checks(measured: Sequence[Check], name: str) -> Figure:
    """Each of a claim's checks beside its control, over the range that would pass."""
    fig, ax = figure(size=(9, 0.85 + 0.32 * max(1, len(measured))))
    for row, check in enumerate(measured):
        passing = (-9, check.threshold) if check.upper else (check.threshold, 9)
        ax.fill_betweenx([row - 0.4, row + 0.4], *passing, color=GREEN, alpha=0.15, linewidth=0)
        for (value, low, high, _), colour, marker, label in (
            (check.control, "#777777", "x", "control"),
            (check.measured, BLUE, "o", "measured"),
        ):
            ax.hlines(row, low, high, colour)
            ax.plot(value, row, marker, color=colour, label=None if row else label)
    ends = [x for check in measured for x in (*check.measured[:3], check.control.value) if x == x]
    ax.set(xlim=(min([0, *ends]) - 0.03, max([1, *ends]) + 0.03))
    ax.set_yticks(range(len(measured)), [check.name for check in measured], fontsize=8)
    ax.invert_yaxis()
    if measured:
        fig.legend(loc="outside right center", fontsize=8, frameon=False)
    title(ax, name)
    return fig


def sweep_summary(table: "pd.DataFrame") -> Figure:
    """A row for each finished run: its accuracy on shuffled graphs, and its verdicts."""
    table = table[table["status"] == "done"]
    fig, (left, right) = figure(1, 2, (12, 1.8 + 0.3 * len(table)), sharey=True)
    for (name, scores), colour, marker in zip(
        table.filter(regex=r"^accuracy \w+ shuffled$").items(), cycle(COLOURS), cycle("os^D")
    ):
        label = str(name).split()[1]
        left.plot(scores.astype(float), range(len(table)), marker, color=colour, label=label)
    parts = [name.split("_") for name in table["run"]]
    names = [" ".join(p for p in own if not all(p in other for other in parts)) for own in parts]
    left.set_yticks(range(len(table)), names, fontsize=8)
    left.set(xlabel="whole path right (%)", ylim=(len(table) - 0.5, -0.5))
    left.grid(alpha=0.3)
    verdicts = table.filter(regex=r"^C\d")
    marks = {"supported": (BLUE, "s"), "partly": (ORANGE, "D"), "refuted": (RED, "x")}
    for verdict, (colour, marker) in (marks | {"not applicable": (GREY, "_")}).items():
        y, x = np.nonzero(verdicts.to_numpy(str) == verdict)
        right.plot(x, y, marker, color=colour, label=verdict)
    right.set_xticks(range(verdicts.shape[1]), verdicts.columns, fontsize=7.5)
    for ax in (left, right):
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, fontsize=8, frameon=False)
    return fig


def accuracy_by_length(ax: Axes, table: "pd.DataFrame", name: str) -> None:
    """`evaluation.accuracy` by order and length: the model in each order, then the rules."""
    series: dict[str, dict] = {}
    for (order, length), row in table.sort_index().iterrows():
        series.setdefault(f"model, {order}", {})[length] = tuple(row[["model", "low", "high"]])
    for rule, scores in table.drop(columns=["model", "low", "high", "n"]).items():
        if len(scores := scores.dropna().sort_index()):
            series[str(rule)] = scores.droplevel("order").to_dict()
    curves(ax, series, title=name, xlabel="path length", ylabel="whole path right (%)")


def circuit(lanes: Mapping[str, Sequence[str]], across: Sequence[float]) -> Figure:
    """Two columns of boxes, a row a layer. `across` is how much the second reads of the first."""
    fig, ax = figure(size=(11, 1 + 0.85 * len(across)))
    for x, (name, boxes), colour in zip((0.04, 0.56), lanes.items(), (SKY, ORANGE), strict=True):
        ax.text(x + 0.21, -0.65, name, ha="center", weight="bold")
        for layer, text in enumerate(boxes):
            ax.fill_between([x, x + 0.42], layer - 0.36, layer + 0.36, color=colour, alpha=0.25)
            wrapped = "\n".join(fill(line, 72) for line in text.splitlines())
            ax.text(x + 0.01, layer, wrapped, va="center", fontsize=8)
            if layer:
                ends = (x + 0.21, layer - 0.36), (x + 0.21, layer - 0.64)
                ax.annotate("", *ends, arrowprops={"arrowstyle": "->"})
    for layer, mass in enumerate(across):
        ax.text(0.03, layer, f"layer {layer}", ha="right", va="center")
        style = {"width": 7 * mass, "headwidth": 3 + 11 * mass, "color": GREY}
        ax.annotate("", (0.56, layer), (0.46, max(0, layer - 0.7)), arrowprops=style)
    ax.set(xlim=(-0.03, 1), ylim=(len(across) - 0.5, -0.9))
    ax.set_axis_off()
    return fig
