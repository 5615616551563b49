"""Pictures of a training log, a claim's checks, a sweep and the circuit."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from helpers.analysis.verdicts import versions
from helpers.drawing.canvas import (
    BLUE,
    COLOURS,
    GREEN,
    GREY,
    ORANGE,
    RED,
    SKY,
    Figure,
    figure,
    title,
)
from helpers.drawing.charts import Point, curves
from helpers.stats import Check
from helpers.training.monitor import Entry

Series = dict[str, dict[int, Point]]  # as `curves` takes them


def from_log(log: Sequence[Entry], field: str, name: str = "{}") -> Series:
    """One field of a training log, as series over steps. `name` is a template for their names.

    >>> from_log([{"step": 10, "attention": {"0": 0.5}}], "attention", "layer {}")
    {'layer 0': {10: 0.5}}
    """
    series: Series = {}
    for entry in log:
        for key, value in entry.get(field, {}).items():
            share = value[0] / value[1] if field == "forks" else value
            series.setdefault(name.format(key), {})[entry["step"]] = share
    return dict(sorted(series.items()))


def learning_curves(log: Sequence[Entry]) -> Figure:
    """Loss and accuracy over a training run, and each layer's attention or a curriculum's reach.

    >>> fig = learning_curves(helpers.load("trees").info["log"])
    """
    fig, axes = figure(1, 3, (11, 3))
    loss = {"": {entry["step"]: entry["loss"] for entry in log}}
    curves(axes[0], loss, title="training loss", ylabel="loss", yscale="log")
    accuracy = from_log(log, "accuracy")
    curves(axes[1], accuracy, title="held-out graphs", ylabel="share of whole paths right")
    if reach := from_log(log, "reach"):
        curves(axes[2], reach, title="the graphs trained on", ylabel="edges from fork to goal")
    else:
        attention = from_log(log, "attention", "layer {}")
        curves(axes[2], attention, title="layer k, looking k edges back", ylabel="attention")
    for ax in axes:
        ax.set(xlabel="step", xscale="log")
    return fig


def checks(measured: Sequence[Check], name: str, *, headings: Sequence[str] = ()) -> Figure:
    """Each of a claim's checks beside its control, over the range that would pass.

    `headings` has one for each check. Neighbours with the same heading are grouped under it.

    >>> from helpers.stats import proportion
    >>> fig = checks([Check("paths right", proportion(99, 100), threshold=0.95)], "It finds paths")
    """
    rows: list[Check | str] = []
    for index, check in enumerate(measured):
        if headings and (not index or headings[index] != headings[index - 1]):
            rows.append(headings[index])
        rows.append(check)
    fig, ax = figure(size=(10, 1.05 + 0.28 * max(1, len(rows))))
    for row, check in ((row, item) for row, item in enumerate(rows) if isinstance(item, Check)):
        first = check is measured[0]
        passing = (-9, check.threshold) if check.upper else (check.threshold, 9)
        band = ax.fill_betweenx([row - 0.4, row + 0.4], *passing, color=GREEN, alpha=0.15, lw=0)
        band.set_label("passing range" if first else None)
        for (value, low, high, _), colour, marker, label in (
            (check.control, "#777777", "x", "control"),
            (check.measured, BLUE, "o", "measured"),
        ):
            ax.hlines(row, low, high, colour)
            ax.plot(value, row, marker, color=colour, label=label if first else None)
    ends = [x for check in measured for x in (*check.measured[:3], check.control.value) if x == x]
    ax.set(xlim=(min([0, *ends]) - 0.03, max([1, *ends]) + 0.03))
    ax.set_xlabel("value, with its 95% interval", fontsize=8)
    names = [item if isinstance(item, str) else item.name for item in rows]
    ax.set_yticks(range(len(rows)), names, fontsize=8)
    for item, text in zip(rows, ax.get_yticklabels(), strict=True):
        text.set_fontweight("bold" if isinstance(item, str) else "normal")
    ax.tick_params(axis="y", length=0)
    ax.set_ylim(max(1, len(rows)) - 0.4, -0.6)
    if measured:
        fig.legend(loc="outside right center", fontsize=8, frameon=False)
    title(ax, name)
    return fig


def _verdict_marks(ax: Axes, verdicts: pd.DataFrame, name: str) -> None:
    marks = {
        "supported": (BLUE, "s"),
        "partly": (ORANGE, "D"),
        "refuted": (RED, "x"),
        "inconclusive": ("black", "$?$"),
        "not applicable": (GREY, "_"),
    }
    for verdict, (colour, marker) in marks.items():
        y, x = np.nonzero(verdicts.to_numpy(str) == verdict)
        ax.plot(x, y, marker=marker, linestyle="", color=colour, label=verdict)
    claims = [column.removeprefix("causal ") for column in verdicts.columns]
    ax.set_xticks(range(len(claims)), claims, fontsize=7.5)
    ax.set(xlabel=name)


def sweep_summary(table: pd.DataFrame) -> Figure:
    """A row for each finished run: its accuracy on shuffled graphs, and its verdicts.

    >>> from helpers import files
    >>> fig = sweep_summary(pd.read_csv(files.ROOT / "data" / "recurrence.csv"))
    """
    table = table[table["status"] == "done"]
    verdicts = table.filter(regex=r"^C\d")  # a language model has none
    causal = table.filter(regex=r"^causal C\d")  # nor has version 1 of the tests any of these
    panels = 1 + (not verdicts.empty) + (not causal.empty)
    size = 4 + 4 * panels, 1.8 + 0.3 * len(table)
    fig, (axes,) = figure(1, panels, size, sharey=True, squeeze=False)
    left = axes[0]
    for (name, scores), colour, marker in zip(
        table.filter(regex=r"^accuracy \w+ shuffled$").items(), cycle(COLOURS), cycle("os^D")
    ):
        label = str(name).split()[1]
        left.plot(scores.astype(float), range(len(table)), marker, color=colour, label=label)
    parts = [name.split("_") for name in table["run"]]
    names = [" ".join(p for p in own if not all(p in other for other in parts)) for own in parts]
    used = sorted(set(versions(table[verdicts.notna().any(axis=1)])))
    if len(used) > 1:
        names = [f"{n} (version {v})" for n, v in zip(names, versions(table), strict=True)]
    left.set_yticks(range(len(table)), names, fontsize=8)
    left.set(xlabel="whole path right (%)", ylim=(len(table) - 0.5, -0.5))
    left.grid(alpha=0.3)
    tests = f"by version {' or '.join(map(str, used))} of the tests"
    if not verdicts.empty:
        _verdict_marks(axes[1], verdicts, f"verdict, {tests}")
    if not causal.empty:
        _verdict_marks(axes[2], causal, "causal verdict")
    for ax in axes[:2]:
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, fontsize=8, frameon=False)
    return fig


def accuracy_by_length(ax: Axes, table: pd.DataFrame, name: str) -> None:
    """`evaluation.accuracy` by order and length: the model in each order, then the rules."""
    # Every set has a shuffled order. It goes first, so that it has one colour in every panel.
    orders = sorted(table.index.unique("order"), key=lambda order: (order != "shuffled", order))
    series: Series = {f"model, {order}": {} for order in orders}
    for (order, length), row in table.sort_index().iterrows():
        series[f"model, {order}"][length] = tuple(row[["model", "low", "high"]])
    for rule, scores in table.drop(columns=["model", "low", "high", "n"]).items():
        if len(scores := scores.dropna().sort_index()):
            series[str(rule)] = scores.droplevel("order").to_dict()
    curves(ax, series, title=name, xlabel="path length", ylabel="whole path right (%)")


def accuracy_figure(table: pd.DataFrame, sets: Sequence[str]) -> Figure:
    """`evaluation.accuracy` by set, order and length: a panel for each of `sets` that it has.

    >>> from helpers.analysis.evaluation import accuracy, evaluate
    >>> counts = evaluate(helpers.load("trees"), 2)
    >>> fig = accuracy_figure(accuracy(counts, ("set", "order", "length")), ["deep", "twin"])
    """
    known = list(table.index.unique("set"))
    if not (present := [name for name in sets if name in known]):
        raise ValueError(f"The table has none of the sets {list(sets)}. Choose from {known}.")
    fig, axes = figure(1, len(present), (11, 3), sharey=True, squeeze=False)
    for ax, name in zip(axes.flat, present, strict=True):
        accuracy_by_length(ax, table.xs(name, level="set"), name)
    _share_one_key(fig)
    return fig


def _share_one_key(fig: Figure) -> None:
    """Move the first panel's key beside the figure, and drop the others that it covers."""
    handles, names = fig.axes[0].get_legend_handles_labels()
    for ax in fig.axes:
        own = ax.get_legend_handles_labels()[1]
        if own == names[: len(own)] and (key := ax.get_legend()):  # colours go by order
            key.remove()
    fig.legend(handles, names, loc="outside right center", fontsize=8, frameon=False)


def circuit(lanes: Mapping[str, Sequence[str]], across: Sequence[float]) -> Figure:
    """Two columns of boxes, a row a layer. `across` is how much the second reads of the first.

    >>> fig = circuit({"edges": ["join", "wait"], "path": ["read the goal", "go back"]}, [0, 0.9])
    """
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
    note = "A grey arrow is wider the more that the right column reads of the left."
    ax.text(0.51, len(across) - 0.5, note, ha="center", va="top", fontsize=8)
    ax.set(xlim=(-0.03, 1), ylim=(len(across) - 0.5, -0.9))
    ax.set_axis_off()
    return fig
