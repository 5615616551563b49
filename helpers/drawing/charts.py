"""Heat maps and curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from numpy.typing import ArrayLike

from helpers.drawing.canvas import (
    COLOURS,
    HEAT,
    SIGNED,
    Figure,
    figure,
    plain,
    title,
)
from helpers.drawing.graphs import graph
from helpers.stats import Estimate
from helpers.tasks.problems import Problem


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
