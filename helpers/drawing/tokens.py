"""Heat maps over a prompt's tokens, with the edge list, the goal and the path marked."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.transforms import ScaledTranslation
from numpy.typing import ArrayLike

from helpers.drawing.canvas import BLUE, HEAT, ORANGE, SIGNED, title
from helpers.drawing.labels import fonts, node_names, plain, shorten, width
from helpers.models.batches import Batch

READ = "key: the token read (an edge's tokens share a label)"
FONT_SIZE = 9
REGIONS = {"edge list": "#777777", "goal": ORANGE, "path": BLUE}


class Slot(NamedTuple):
    """What gets one label: all the tokens of an edge, or any other token by itself."""

    label: str
    tokens: int
    region: str


def slots(batch: Batch) -> list[Slot]:
    """Of the batch's first row."""
    problem, labels, edges = batch.problems[0], batch.labels(), batch.edge_index[0].tolist()
    names = node_names(problem.children)
    short = shorten(names.values(), 25)
    goal, path = batch.part("goal")[0], batch.path[0]
    found = []
    for edge, tokens in groupby(range(len(labels)), edges.__getitem__):
        if edge >= 0:
            label = ">".join(short[names[node]] for node in problem.edges[edge])
            found.append(Slot(label, len(list(tokens)), "edge list"))
            continue
        for token in tokens:
            region = "goal" if goal[token] else "path" if path[token] else ""
            found.append(Slot(labels[token], 1, region))
    return found


def inches(batch: Batch) -> float:
    """The length of an axis on which no two labels touch."""
    return 1.25 * FONT_SIZE * len(slots(batch)) / 72


def label_inches(batch: Batch) -> float:
    """The room that the labels need beside it."""
    return max(width(slot.label[:60].replace("\n", " "), FONT_SIZE) for slot in slots(batch)) / 72


def token_map(
    ax: Axes,
    values: ArrayLike,
    batch: Batch,
    rows: Sequence[object] | None = None,
    name: str = "",
    *,
    signed: bool = False,
) -> QuadMesh:
    """A column for each token of the batch's first row. Without `rows`, the rows are tokens too.

    An edge is as wide as one token of the query, so that its label and theirs are all legible.
    """
    grid, columns = np.asarray(values, float), slots(batch)
    borders = np.cumsum([0, *(1 / slot.tokens for slot in columns for _ in range(slot.tokens))])
    row_borders = borders if rows is None else np.arange(len(rows) + 1)
    if grid.shape != (len(row_borders) - 1, len(borders) - 1):
        raise ValueError(
            f"Values of shape {grid.shape} do not fit {len(row_borders) - 1} rows of "
            f"{len(borders) - 1} tokens. Give the batch that they were measured on."
        )
    colours, low = (SIGNED, -1) if signed else (HEAT, 0)
    image = ax.pcolormesh(borders, row_borders, grid, cmap=colours, vmin=low, vmax=1)
    image.set_rasterized(True)
    ax.invert_yaxis()

    labels = [slot.label for slot in columns]
    for axis, texts in ((ax.xaxis, labels), (ax.yaxis, labels if rows is None else rows)):
        short = shorten(map(str, texts), 53)
        shown = [plain(short[str(text)].replace("\n", " "), 60) for text in texts]
        style: dict[str, Any] = {"size": FONT_SIZE, "family": fonts("".join(shown))}
        axis.set_ticks(np.arange(len(shown)) + 0.5, shown, **style)
    ax.tick_params(length=0, pad=2)
    ax.tick_params("x", rotation=90)
    _mark_regions(ax, columns, rows_too=rows is None)
    title(ax, name)
    ax.title.set_transform(ax.transAxes + _above(ax, 20))
    return image


def _mark_regions(ax: Axes, columns: Sequence[Slot], rows_too: bool) -> None:
    """A named bar over each region, and a faint line down from where it begins."""
    along_top = ax.get_xaxis_transform()
    for region, colour in REGIONS.items():
        inside = [index for index, slot in enumerate(columns) if slot.region == region]
        begin, end = inside[0], inside[-1] + 1
        bar: dict[str, Any] = {"color": colour, "lw": 4, "solid_capstyle": "butt", "clip_on": False}
        ax.plot([begin, end], [1, 1], transform=along_top + _above(ax, 2), **bar)
        # The goal's name ends with its bar and the path's begins with its own, so they never meet.
        x, side = {"goal": (end, "right"), "path": (begin, "left")}.get(region, (begin, "left"))
        ax.text(x, 1, region, transform=along_top + _above(ax, 7), ha=side, size=FONT_SIZE)
        ax.vlines([begin, end], *ax.get_ylim(), color=colour, lw=0.5, alpha=0.6)
        if rows_too:
            ax.plot([1, 1], [begin, end], transform=ax.get_yaxis_transform(), **bar)
            ax.hlines([begin, end], *ax.get_xlim(), color=colour, lw=0.5, alpha=0.6)


def _above(ax: Axes, points: float) -> ScaledTranslation:
    return ScaledTranslation(0, points / 72, ax.figure.dpi_scale_trans)
