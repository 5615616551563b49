"""Accuracy against the distance from the deciding fork to the goal."""

from typing import TYPE_CHECKING

import pandas as pd

from helpers.drawing.canvas import Figure, panels, shared_key
from helpers.drawing.charts import curves
from helpers.stats import Estimate

if TYPE_CHECKING:
    from helpers.studies.depth.lookahead import Lookahead


def accuracy_points(cells: pd.DataFrame) -> dict[int, Estimate]:
    """Rows of a lookahead's table, as one of the series that `curves` draws."""
    return {c.distance: Estimate(c.accuracy, c.low, c.high, c.n) for c in cells.itertuples()}


def lookahead_figure(result: "Lookahead") -> Figure:
    """A panel for each kind of graph, and in it a line for each edge order."""
    kinds, orders = result.table.groupby("graphs", sort=False), result.table["order"].unique()
    columns = min(4, len(kinds))
    fig, axes = panels(len(kinds), columns, (2.5, 2.1), sharey=True)
    fig.set_size_inches(fig.get_figwidth() + 1.4, fig.get_figheight() + 0.7)
    for ax, (name, cells) in zip(axes, kinds, strict=False):
        series = {order: accuracy_points(cells[cells["order"] == order]) for order in orders}
        curves(ax, series, title=str(name), ylim=(-0.03, 1.03))
        ax.axhline(cells["chance"].iloc[0], color="#555555", lw=0.8, label="chance", zorder=1)
    shared_key(fig, "edge order")
    n = result.table["n"].min()
    fig.supxlabel(f"edges from the fork to the goal ({n:,} graphs a point)", fontsize=10)
    fig.supylabel("whole path right", fontsize=10)
    return fig
