"""Heat maps and curves."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.image import AxesImage
from numpy.typing import ArrayLike

from helpers.drawing import canvas, tokens
from helpers.drawing.canvas import COLOURS, HEAT, SIGNED, Figure, figure
from helpers.drawing.graphs import graph, graph_key
from helpers.drawing.labels import fonts, plain, shorten
from helpers.models.batches import Batch
from helpers.stats import Estimate
from helpers.tasks.problems import Problem

X = TypeVar("X")  # what a curve runs over: layers, steps or names
Point = Estimate | tuple[float, float, float] | float  # a value, perhaps with its low and high


def heatmap(
    ax: Axes,
    values: ArrayLike,
    columns: Sequence[object],
    rows: Sequence[object] | None = None,
    name: str = "",
    *,
    signed: bool = False,
    limit: float = 1,
    numbers: bool = True,
) -> AxesImage:
    """A grid of colours up to `limit`, from zero or, if `signed`, from `-limit`.

    A small grid shows its `numbers`. Give the result to `fig.colorbar` for a key.

    >>> fig, ax = figure()
    >>> key = fig.colorbar(heatmap(ax, [[0.1, 0.9]], ["goal", "fork"]), label="effect")
    """
    grid = np.asarray(values, float)
    colours, low = (SIGNED, -limit) if signed else (HEAT, 0)
    image = ax.imshow(grid, colours, vmin=low, vmax=limit, aspect="auto", interpolation="nearest")
    for axis, labels in ((ax.xaxis, columns), (ax.yaxis, rows or range(len(grid)))):
        many = len(labels) > 20
        # Separators need no label, and the others are legible without them.
        texts = {i: str(x) for i, x in enumerate(labels) if not (many and x == ",")}
        short = shorten(texts.values(), 45)
        shown = [plain(short[text], 60) for text in texts.values()]
        axis.set_ticks(list(texts), shown, size=6.5 if many else 8, family=fonts("".join(shown)))
        axis.set_tick_params(length=1.5, pad=1.5)
    if len(columns) > 20:
        ax.tick_params("x", rotation=90)
    elif any(len(str(label)) > 4 for label in columns):
        for label in ax.get_xticklabels():
            label.set(rotation=35, ha="right", rotation_mode="anchor")
    for (y, x), value in np.ndenumerate(grid) if numbers and grid.shape[1] <= 14 else ():
        if abs(value) >= 0.05 * limit:
            ink = "white" if abs(value) > 0.6 * limit else "black"
            ax.text(x, y, f"{value:.2f}", ha="center", va="center", fontsize=7, color=ink)
    canvas.title(ax, name)
    return image


def heatmaps(tables: Mapping[str, pd.DataFrame], label: str, *, signed: bool = False) -> Figure:
    """A heat map of each table, two abreast, with one colour bar that `label` names.

    The names of a table's index and columns label its axes.

    >>> table = pd.DataFrame({"goal": [0.9, 0.1]}).rename_axis(index="layer", columns="token")
    >>> heatmaps({"trees": table}, "attention").axes[0].get_ylabel()
    'layer'
    """
    fig, axes = _panels(len(tables), min(2, len(tables)), 5.5, 3.5)
    for ax, (name, table) in zip(axes, tables.items(), strict=False):
        image = heatmap(ax, table, list(table.columns), list(table.index), name, signed=signed)
        ax.set(xlabel=table.columns.name, ylabel=table.index.name)
    fig.colorbar(image, ax=axes, pad=0.01, aspect=7 * fig.get_figheight(), label=label)
    return fig


def _panels(count: int, columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """Whole rows of panels of one size, with room for a colour bar. The spare ones are blank."""
    if not count:
        raise ValueError("There is nothing to draw. Give at least one panel.")
    rows = -(-count // columns)
    fig, axes = figure(rows, columns, (width * columns + 0.6, height * rows), squeeze=False)
    for ax in axes.flat[count:]:
        ax.set_axis_off()
    return fig, list(axes.flat)


def attention_grid(
    panels: Mapping[str, ArrayLike],
    labels: Batch | Sequence[str],
    columns: int = 2,
    signed: bool = False,
    problem: Problem | None = None,
) -> Figure:
    """Whole attention patterns: each row is a token, and shows what that token reads.

    Give the batch as `labels`, to have its edge list, goal and path marked. `signed` is for
    differences between patterns. A `problem` is drawn if a panel is spare.

    >>> fig = attention_grid({"layer 0": [[1, 0], [0.3, 0.7]]}, ["0", ">1"], columns=1)
    """
    if isinstance(labels, Batch):
        side = max(3.5, tokens.inches(labels)) + tokens.label_inches(labels) + 0.8
    else:
        side = max(5, len(labels) / 11)
    fig, axes = _panels(len(panels), columns, side, side)
    image: ScalarMappable
    for ax, (name, pattern) in zip(axes, panels.items(), strict=False):
        if isinstance(labels, Batch):
            image = tokens.token_map(ax, pattern, labels, None, name, signed=signed)
            ax.set(xlabel=tokens.READ)
        else:
            image = heatmap(ax, pattern, labels, labels, name, signed=signed)
            ax.set(xlabel="key: the token read")
        ax.set(ylabel="query: the token reading")
    if problem and len(panels) < len(axes):
        graph(axes[-1], problem)
        graph_key(fig, "right")
    label = "difference in attention" if signed else "attention"
    fig.colorbar(image, ax=axes, shrink=0.7 * columns / len(axes), pad=0.01, label=label)
    return fig


def curves(
    ax: Axes, series: Mapping[str, Mapping[X, Point]], *, title: str = "", **labels: object
) -> None:
    """A line for each series, with a band where its points have intervals.

    Further keywords, such as `xlabel` and `yscale`, go to matplotlib's `Axes.set`.

    >>> fig, ax = figure()
    >>> curves(ax, {"trees": {0: 0.1, 1: 0.9}}, xlabel="layer", ylabel="effect")
    """
    for index, (name, points) in enumerate(series.items()):
        values = [p[:3] if isinstance(p, tuple) else (p, p, p) for p in points.values()]
        value, low, high = np.array(values, float).reshape(-1, 3).T
        colour, dashes = COLOURS[index % 6], ("-", "--", ":")[index // 6 % 3]
        marker = "os^Dv*"[index % 6] if len(points) < 20 else ""
        places = np.array(list(points))
        ax.plot(places, value, dashes, color=colour, marker=marker, ms=4, label=name)
        ax.fill_between(places, low, high, color=colour, alpha=0.2, linewidth=0)
    whole = all(isinstance(x, int | np.integer) for points in series.values() for x in points)
    if whole and ax.get_xscale() == "linear":
        ax.locator_params("x", integer=True)
    canvas.title(ax, title)
    ax.set(**labels)
    ax.spines[["top", "right"]].set_visible(False)
    if any(series):
        ax.legend(fontsize=7.5, framealpha=0.7, edgecolor="none")
