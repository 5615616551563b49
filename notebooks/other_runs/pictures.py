"""Pictures that set many runs side by side."""

import textwrap
from collections.abc import Mapping

import pandas as pd

from helpers import drawing
from helpers.drawing.canvas import Figure
from helpers.studies.circuits import chain_circuits


def draw_targets(runs: pd.DataFrame) -> Figure:
    """A row for each run. A cell names the layer's main target, and is shaded by its attention."""
    targets = runs.filter(regex="target$").dropna(axis=1, how="all")
    shares = runs[targets.columns.str.replace("target", "mass")].astype(float)
    names = [f"{run.recipe}, seed {run.seed}" for run in runs.itertuples()]
    fig, ax = drawing.figure(size=(10, 1 + 0.28 * len(runs)))
    image = drawing.heatmap(ax, shares, range(shares.shape[1]), names, numbers=False)
    for row, cells in enumerate(targets.to_numpy()):
        for layer, target in enumerate(cells[pd.notna(cells)]):
            text = target.replace("edges out of start", "children").removeprefix("edge ")
            ink = "white" if shares.iloc[row, layer] > 0.6 else "black"
            ax.text(layer, row, text, ha="center", va="center", size=8, color=ink)
    ax.set(xlabel="layer")
    fig.colorbar(image, pad=0.01, label="attention")
    return fig


def draw_searches(records: Mapping[str, chain_circuits.Record]) -> Figure:
    """A heat map for each model: the scores of the connections that read each edge, by layer."""
    grids = {name: chain_circuits.edge_scores(record) for name, record in records.items()}
    limit = max(0.01, *(grid.abs().max(axis=None) for grid in grids.values()))
    columns = min(2, len(grids))
    rows = -(-len(grids) // columns)
    fig, axes = drawing.figure(rows, columns, (5.5 * columns, 2.7 * rows), squeeze=False)
    for ax, (name, grid) in zip(axes.flat, grids.items(), strict=False):
        steps = ["out", *range(1, grid.shape[1])]
        title = textwrap.fill(f"{name}: chains of {records[name]['length']}", 50)
        image = drawing.heatmap(ax, grid, steps, name=title, signed=True, limit=limit)
        ax.set(xlabel="edge read: out of the fork, or steps back from the goal", ylabel="layer")
    for ax in axes.flat[len(grids) :]:
        ax.set_axis_off()
    fig.colorbar(image, ax=axes, shrink=1 / rows, pad=0.01, label="share of the effect")
    return fig
