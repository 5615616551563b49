"""Heat maps and curves."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import Collection
from matplotlib.transforms import ScaledTranslation
from numpy.typing import ArrayLike

from helpers.drawing import canvas, tokens
from helpers.drawing.canvas import BLUE, COLOURS, HEAT, ORANGE, SIGNED, Figure
from helpers.drawing.graphs import graph, graph_key
from helpers.drawing.labels import FONTS, plain, shorten
from helpers.drawing.tokens import Slot
from helpers.models.batches import Batch
from helpers.stats import Estimate
from helpers.tasks.problems import Problem

X = TypeVar("X")  # what a curve runs over: layers, steps or names
Point = Estimate | tuple[float, float, float] | float  # a value, perhaps with its low and high
REGIONS = {"edge list": "#777777", "goal": ORANGE, "path": BLUE}
# Each has longer gaps than the one before, and hollow markers, so that no line hides another.
DASHES = ("-", (0, (5, 2.5)), (0, (2.5, 3)), (0, (1, 2.2)), (0, (3, 6)), (0, (1, 5)), (0, (2, 9)))
MARKERS = "os^Dv*"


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
) -> Collection:
    """A grid of colours up to `limit`, from zero or, if `signed`, from `-limit`.

    `columns` and `rows` are labels, or a prompt's `tokens.slots`. The k-th is centred on k. A small
    grid shows its `numbers`. Give the result to `fig.colorbar` for a key.

    >>> fig, ax = canvas.figure()
    >>> key = fig.colorbar(heatmap(ax, [[0.1, 0.9]], ["goal", "fork"]), label="effect")
    """
    grid = np.asarray(values, float)
    across = _slots(columns if len(columns) else [""] * grid.shape[1])
    down = _slots(rows if rows is not None and len(rows) else range(len(grid)))
    x, y = _borders(across), _borders(down)
    if grid.shape != (len(y) - 1, len(x) - 1):
        raise ValueError(
            f"Values of shape {grid.shape} do not fit labels for {len(y) - 1} rows and "
            f"{len(x) - 1} columns. Give the batch that they were measured on, or a label for each."
        )
    colours, low = (SIGNED, -limit) if signed else (HEAT, 0)
    # Most cells are as white as the page. Leaving them out keeps a map of vectors quick and small.
    visible = np.ma.masked_where(~(abs(grid) >= limit / 256), grid)
    cells = ax.pcolor(x, y, visible, cmap=colours, vmin=low, vmax=limit)
    ax.set(xlim=(x[0], x[-1]), ylim=(y[-1], y[0]))
    _label(ax.xaxis, across)
    _label(ax.yaxis, down)
    if len(across) > 20 or any(slot.region for slot in across):
        ax.tick_params("x", rotation=90)
    elif any(len(slot.label) > 4 for slot in across):
        for label in ax.get_xticklabels():
            label.set(rotation=35, ha="right", rotation_mode="anchor")
    if numbers and len(across) == grid.shape[1] <= 14:
        for row, column in np.argwhere(abs(grid) >= 0.05 * limit):
            value = grid[row, column]
            write_in_cell(ax, row, column, f"{value:.2f}", abs(value) / limit)
    canvas.title(ax, name)
    _mark_regions(ax, across, rows_too=any(slot.region for slot in down))
    return cells


def write_in_cell(ax: Axes, row: int, column: int, text: str, shade: float) -> None:
    """In an ink that can be read on a cell whose `shade` is from 0 to 1."""
    style = {"ha": "center", "va": "center", "size": 8, "family": FONTS, "in_layout": False}
    ax.text(column, row, plain(text, None), style, color="white" if shade > 0.6 else "black")


def _slots(labels: Sequence[object]) -> list[Slot]:
    return [label if isinstance(label, Slot) else Slot(str(label)) for label in labels]


def _borders(axis: list[Slot]) -> np.ndarray:
    return np.cumsum([-0.5, *(1 / slot.cells for slot in axis for _ in range(slot.cells))])


def _label(axis: Axis, slots: list[Slot]) -> None:
    # Among many, separators need no label, and the others are legible without them.
    texts = {place: slot.label for place, slot in enumerate(slots) if slot.label}
    texts = {i: text for i, text in texts.items() if len(slots) <= 20 or slots[i] != Slot(",")}
    short = shorten(texts.values(), 61)
    axis.set_tick_params(length=0, pad=2)
    shown = [plain(short[text], None) for text in texts.values()]
    axis.set_ticks(list(texts), shown, size=tokens.FONT_SIZE, family=FONTS)


def _mark_regions(ax: Axes, slots: list[Slot], rows_too: bool) -> None:
    """A named bar over each region of a prompt, and faint lines down from its ends."""

    def above(points: float) -> ScaledTranslation:
        return ScaledTranslation(0, points / 72, ax.figure.dpi_scale_trans)

    along_top, end, named = ax.get_xaxis_transform(), -0.5, {}
    for region, run in groupby(slot.region for slot in slots):
        begin, end = end, end + len(list(run))
        if not (colour := REGIONS.get(region)):
            continue
        bar: dict[str, Any] = {"color": colour, "lw": 4, "solid_capstyle": "butt", "clip_on": False}
        ax.plot([begin, end], [1, 1], transform=along_top + above(2), **bar)
        ax.vlines([begin, end], *ax.get_ylim(), color=colour, lw=0.5, alpha=0.6)
        if rows_too:
            ax.plot([1, 1], [begin, end], transform=ax.get_yaxis_transform(), **bar)
            ax.hlines([begin, end], *ax.get_xlim(), color=colour, lw=0.5, alpha=0.6)
        # The goal's name ends with its bar and the path's begins with its own, so they never meet.
        named[region] = (end, "right") if region == "goal" else (begin, "left")
    for region, (x, side) in named.items():
        ax.text(x, 1, region, transform=along_top + above(7), ha=side, size=9)
        ax.title.set_transform(ax.transAxes + above(20))


def heatmaps(tables: Mapping[str, pd.DataFrame], label: str, *, signed: bool = False) -> Figure:
    """A heat map of each table, two abreast, with one colour bar that `label` names.

    The names of a table's index and columns label its axes.

    >>> table = pd.DataFrame({"goal": [0.9, 0.1]}).rename_axis(index="layer", columns="token")
    >>> heatmaps({"trees": table}, "attention").axes[0].get_ylabel()
    'layer'
    """
    fig, axes = canvas.panels(len(tables), min(2, len(tables)), (5.5, 3.5))
    for ax, (name, table) in zip(axes, tables.items(), strict=False):
        cells = heatmap(ax, table, list(table.columns), list(table.index), name, signed=signed)
        ax.set(xlabel=table.columns.name, ylabel=table.index.name)
    fig.colorbar(cells, ax=axes, pad=0.01, aspect=7 * fig.get_figheight(), label=label)
    return fig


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
    axis = tokens.slots(labels) if isinstance(labels, Batch) else _slots(labels)
    length, room = tokens.inches(axis)
    side = max(3.5, length) + room + 0.8
    fig, axes = canvas.panels(len(panels), columns, (side, side))
    for ax, (name, pattern) in zip(axes, panels.items(), strict=False):
        # Labels are most of the cost of drawing, so panels side by side share their rows'.
        first = axes.index(ax) % columns == 0
        rows = axis if first else [slot._replace(label="") for slot in axis]
        cells = heatmap(ax, pattern, axis, rows, name, signed=signed, numbers=False)
        read = tokens.READ if isinstance(labels, Batch) else "key: the token read"
        ax.set(xlabel=read, ylabel="query: the token reading" if first else "")
    if problem and len(panels) < len(axes):
        graph(axes[-1], problem)
        graph_key(fig, "right")
    label = "difference in attention" if signed else "attention"
    fig.colorbar(cells, ax=axes, shrink=0.7 * columns / len(axes), pad=0.01, label=label)
    return fig


def curves(
    ax: Axes, series: Mapping[str, Mapping[X, Point]], *, title: str = "", **labels: object
) -> None:
    """A line for each series, with a band where its points have intervals.

    A series with no values keeps its colour free, and is not in the key. Further keywords, such as
    `xlabel` and `yscale`, go to matplotlib's `Axes.set`.

    >>> fig, ax = canvas.figure()
    >>> curves(ax, {"trees": {0: 0.1, 1: 0.9}}, xlabel="layer", ylabel="effect")
    """
    for index, (name, points) in enumerate(series.items()):
        values = [p[:3] if isinstance(p, tuple) else (p, p, p) for p in points.values()]
        value, low, high = np.array(values, float).reshape(-1, 3).T
        if np.isnan(value).all():
            continue
        places, look = np.array(list(points)), series_look(index)
        look["markevery"] = None if len(points) < 20 else (0.03 * index, 0.2)
        ax.plot(places, value, ls=DASHES[index % len(DASHES)], label=plain(name, None), **look)
        if (low < high).any():
            ax.fill_between(places, low, high, color=look["color"], alpha=0.15, linewidth=0)
    whole = all(isinstance(x, int | np.integer) for points in series.values() for x in points)
    if whole and ax.get_xscale() == "linear":
        ax.locator_params("x", integer=True)
    canvas.title(ax, title)
    ax.set(**labels)
    for axis in (ax.xaxis, ax.yaxis):
        least, most = axis.get_view_interval()
        if axis.get_scale() == "log" and most > 100 * least:  # plain ticks draw twice as fast
            axis.set_major_formatter("{x:,g}")
            axis.set_ticks([], minor=True)
    ax.spines[["top", "right"]].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        font = {"family": FONTS, "size": 8}
        ax.legend(prop=font, handlelength=3, framealpha=0.7, edgecolor="none")


def series_look(index: int) -> dict[str, Any]:
    """The colour and the hollow marker of a figure's first series, its second, and so on."""
    return {"color": COLOURS[index % 6], "marker": MARKERS[index % 6], "mfc": "none", "ms": 5}
