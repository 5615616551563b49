"""Accuracy against the distance from the deciding fork to the goal."""

import math

import pandas as pd

from helpers.analysis.lookahead import Lookahead
from helpers.drawing.canvas import Figure, figure
from helpers.drawing.charts import curves
from helpers.stats import Estimate


def accuracy_points(cells: pd.DataFrame) -> dict[int, Estimate]:
    """Rows of a lookahead's table, as one of the series that `curves` draws."""
    return {c.distance: Estimate(c.accuracy, c.low, c.high, c.n) for c in cells.itertuples()}


def lookahead_figure(result: Lookahead) -> Figure:
    """A panel for each kind of graph, and in it a line for each edge order."""
    kinds = result.table.groupby("graphs", sort=False)
    columns = min(4, len(kinds))
    rows = math.ceil(len(kinds) / columns)
    size = 1.8 + 2.5 * columns, 0.7 + 2.1 * rows
    fig, axes = figure(rows, columns, size, sharey=True, squeeze=False)
    for ax, (name, cells) in zip(axes.flat, kinds, strict=False):
        orders = cells.groupby("order", sort=False)
        series = {str(order): accuracy_points(rows) for order, rows in orders}
        curves(ax, series, title=str(name), ylim=(-0.03, 1.03))
        ax.axhline(cells["chance"].iloc[0], color="#555555", linestyle=":", label="chance")
        ax.get_legend().remove()
    for ax in axes.flat[len(kinds) :]:
        ax.set_axis_off()
    key = axes[0, 0].get_legend_handles_labels()
    fig.legend(*key, loc="outside right center", title="edge order", fontsize=8, frameon=False)
    n = result.table["n"].min()
    fig.supxlabel(f"edges from the fork to the goal ({n:,} graphs a point)", fontsize=10)
    fig.supylabel("whole path right", fontsize=10)
    return fig
