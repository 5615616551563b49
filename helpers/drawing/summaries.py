"""Pictures of a training log, a model's accuracy and a sweep."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from helpers.drawing.canvas import BLUE, GREY, ORANGE, RED, Figure, figure, shared_key
from helpers.drawing.charts import Point, curves, series_look
from helpers.drawing.labels import FONTS, plain

Entry = Mapping[str, Any]  # of a training log
Series = dict[str, dict[int, Point]]  # as `curves` takes them
VERDICTS = {
    "supported": (BLUE, "s"),
    "partly": (ORANGE, "D"),
    "refuted": (RED, "x"),
    "inconclusive": ("black", "$?$"),
    "not applicable": (GREY, "_"),
}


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
    reach, attention = from_log(log, "reach"), from_log(log, "attention", "layer {}")
    panels = 3 if reach or attention else 2
    fig, axes = figure(1, panels, (11 * panels / 3, 3))
    loss = {"": {entry["step"]: entry["loss"] for entry in log}}
    over_steps = partial(curves, xlabel="step", xscale="log")
    over_steps(axes[0], loss, title="training loss", ylabel="loss", yscale="log")
    accuracy = from_log(log, "accuracy")
    over_steps(axes[1], accuracy, title="held-out problems", ylabel="share of whole answers right")
    if reach:
        over_steps(axes[2], reach, title="the graphs trained on", ylabel="edges from fork to goal")
    elif attention:
        over_steps(axes[2], attention, title="layer k, looking k edges back", ylabel="attention")
    return fig


def accuracy_figure(table: pd.DataFrame, sets: Sequence[str]) -> Figure:
    """`evaluation.accuracy` by set, order and length: a panel for each of `sets` that it has.

    Each has a line for the model in each edge order, and for each rule that ignores the goal.
    """
    known = list(table.index.unique("set"))
    if not (present := [name for name in sets if name in known]):
        raise ValueError(f"The table has none of the sets {list(sets)}. Choose from {known}.")
    orders = sorted(table.index.unique("order"), key=lambda order: (order != "shuffled", order))
    fig, axes = figure(1, len(present), (11, 3), sharey=True, squeeze=False)
    for ax, name in zip(axes.flat, present, strict=True):
        own = table.xs(name, level="set").sort_index()
        series: Series = {f"model, {order}": {} for order in orders}
        for (order, length), row in own.iterrows():
            series[f"model, {order}"][length] = tuple(row[["model", "low", "high"]])
        for rule, scores in own.drop(columns=["model", "low", "high", "n"]).items():
            series[str(rule)] = scores.dropna().droplevel("order").to_dict()
        curves(ax, series, title=name, xlabel="path length", ylabel="whole path right (%)")
    shared_key(fig)
    return fig


def claims_versions(table: pd.DataFrame) -> pd.Series:
    """Which version of the tests judged each row of a sweep's table.

    >>> claims_versions(pd.DataFrame({"claims_version": [None, 2]})).tolist()
    [1, 2]
    """
    return table.reindex(columns=["claims_version"])["claims_version"].fillna(1).astype(int)


def sweep_summary(table: pd.DataFrame) -> Figure:
    """A row for each finished run: its accuracy on shuffled graphs, and its verdicts.

    >>> runs = {"run": ["seed=0", "seed=1"], "status": "done", "accuracy deep shuffled": [99, 98]}
    >>> fig = sweep_summary(pd.DataFrame(runs))
    """
    table = table[table["status"] == "done"]
    verdicts = table.filter(regex=r"^C\d")  # a language model has none
    causal = table.filter(regex=r"^causal C\d")  # nor has version 1 of the tests any of these
    versions = claims_versions(table)
    used = sorted(set(versions[verdicts.notna().any(axis=1)]))
    tests = f"verdict, by version {' or '.join(map(str, used))} of the tests"
    judged = {name: v for name, v in ((tests, verdicts), ("causal verdict", causal)) if not v.empty}

    size = 8 + 4.5 * len(judged), 1.8 + 0.3 * len(table)
    fig, ((left, *others),) = figure(1, 1 + len(judged), size, sharey=True, squeeze=False)
    accuracies = table.filter(regex=r"^accuracy \w+ shuffled$").dropna(axis=1, how="all")
    for index, (name, scores) in enumerate(accuracies.astype(float).items()):
        label = f"{str(name).split()[1]} graphs"
        left.plot(scores, range(len(table)), ls="", label=label, **series_look(index))
    parts = [name.split("_") for name in table["run"]]
    names = [" ".join(p for p in own if not all(p in other for other in parts)) for own in parts]
    if len(used) > 1:
        names = [f"{name} (version {v})" for name, v in zip(names, versions, strict=True)]
    left.set_yticks(range(len(table)), [plain(name, None) for name in names], size=8, family=FONTS)
    left.set(xlabel="whole path right (%)", ylim=(len(table) - 0.5, -0.5))
    left.grid(alpha=0.3)
    for ax, (name, given) in zip(others, judged.items(), strict=True):
        _verdict_marks(ax, given, name)
    shared_key(fig)
    return fig


def _verdict_marks(ax: Axes, verdicts: pd.DataFrame, name: str) -> None:
    for verdict, (colour, marker) in VERDICTS.items():
        y, x = np.nonzero(verdicts.to_numpy(str) == verdict)
        if len(x):
            ax.plot(x, y, marker=marker, linestyle="", color=colour, label=verdict)
    claims = [column.removeprefix("causal ") for column in verdicts.columns]
    ax.set_xticks(range(len(claims)), claims, fontsize=7.5, rotation=90)
    ax.set(xlabel=name)
