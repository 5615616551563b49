"""What the explorer shows, as a plain value that can be drawn without any widget."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from matplotlib.axes import Axes

from helpers import files
from helpers.drawing import charts, graphs, labels, tokens
from helpers.drawing.canvas import ORANGE, Figure
from helpers.drawing.labels import FONTS, plain, shown_names
from helpers.drawing.tokens import Slot
from helpers.explorer import one_problem
from helpers.explorer.one_problem import Comparison, Part, Walk
from helpers.inputs.arguments import choose
from helpers.models.planner import Planner
from helpers.tasks.problems import Node, Path, Problem

BRIEF = 13  # the most characters of a node's label in a cell of the grid of heads
FEW_HEADS = 6  # with more, a cell has no room for text
PATH = -1  # as a view's `token`: the one at its position on the path


def model_name(planner: Planner) -> str:
    if planner.path is None:
        if tokenizer := getattr(planner.encoder, "tokenizer", None):
            return str(tokenizer.name_or_path)
        return "handbuilt" if "design" in planner.info else f"unsaved, for {planner.task.name}"
    is_adapter = planner.path.name == files.ADAPTER  # which is known by its folder's name
    name = planner.path.parent.name if is_adapter else planner.path.name.removesuffix(files.SUFFIX)
    return f"{name}, not as in its file" if planner.is_edited else name


def _spell(problem: Problem, path: Iterable[Node]) -> list[str]:
    names = shown_names(problem.children) | {None: "?"}
    return [names.get(node, str(node)) for node in path]


def _verdict(problem: Problem, path: Path) -> str:
    return "right" if problem.is_shortest(path) else "wrong"


@dataclass(frozen=True)
class View:
    """One head's attention from a node of a model's own path, or else what one token knows.

    >>> print(View(helpers.load("trees"), Problem([(0, 1), (0, 2)], start=0, goal=2)).summary())
    Model's path (right): 0 → 2 (100%) → stop (100%)
    True path: 0 → 2
    """

    planner: Planner
    problem: Problem
    layer: int = 0
    head: int = 0
    position: int = 0  # along the model's path
    off: tuple[Part, ...] = ()
    other: Problem | None = None  # the corrupted problem to compare with
    token: int | None = None  # whose knowledge is shown: an edge, by its place in the list, or PATH

    @cached_property
    def walk(self) -> Walk:
        """Kept for this view alone, so that the next one sees any change to the model."""
        return one_problem.walk(self.planner, self.problem, self.off)

    @cached_property
    def compared(self) -> Comparison:
        if self.other is None:
            raise ValueError("There is nothing to compare with. Give the view an `other` problem.")
        return one_problem.compare(self.planner, self.problem, self.other)

    def at(self, layer: int, head: int, position: int, token: int | None = None) -> "View":
        """Another place in the same run of the model."""
        moved = replace(self)
        vars(moved).update(vars(self), layer=layer, head=head, position=position, token=token)
        return moved

    @property
    def step(self) -> int:
        """The position, or the last that the model's path has."""
        return min(self.position, len(self.walk.steps) - 1)

    # In words.

    def summary(self) -> str:
        """The model's path, with the probability that it gave each step, and the true path."""
        start, *said = [*_spell(self.problem, self.walk.path), "stop"]
        chosen = zip(said, self.walk.chances, strict=False)
        steps = " ".join(f"→ {name} ({chance:.0%})" for name, chance in chosen)
        verdict = _verdict(self.problem, self.walk.path)
        true = " → ".join(_spell(self.problem, self.problem.path))
        return f"Model's path ({verdict}): {start} {steps}\nTrue path: {true}"

    def other_summary(self) -> str:
        """How the other problem differs, and the model's path there."""
        ours, other, path = self.problem, self.compared.patch.corrupted, self.compared.paths[1]
        changes = [f"the goal {_spell(other, [other.goal])[0]}"] * (other.goal != ours.goal) + [
            f"{'>'.join(_spell(other, new))} in place of {'>'.join(_spell(ours, old))}"
            for old, new in zip(ours.edges, other.edges, strict=True)
            if old != new
        ]
        return (
            f"The other problem has {' and '.join(changes)}. Model's path there "
            f"({_verdict(other, path)}): {' → '.join(_spell(other, path))}"
        )

    def group_names(self, longest: int = 61) -> list[str]:
        """Of the walk's groups of tokens."""
        names = shown_names(self.problem.children, longest)
        edges = [f"{names[a]}>{names[b]}" for a, b in self.problem.edges]
        walked = [f"path: {names[node]}" for node in self.walk.batch.paths[0]]
        return [*edges, f"goal: {names[self.problem.goal]}", *walked, "the other tokens"]

    def compared_slots(self) -> list[Slot]:
        """The columns of the patching map, with both problems' labels where they differ."""
        both = zip(*(tokens.slots(self.compared.both[[row]]) for row in (0, 1)), strict=True)
        return [a if a == b else a._replace(label=f"{a.label} / {b.label}") for a, b in both]

    # In pictures.

    def paint(self, ax: Axes) -> None:
        if self.token is None:
            self._paint_attention(ax)
        else:
            self._paint_knowledge(ax, self.token)

    def _paint_knowledge(self, ax: Axes, token: int) -> None:
        """How much of each node the token holds. The last block keeps no set of its own."""
        if self.walk.held is None:
            raise ValueError("Only a looped model, such as 'graphs', has sets. Leave out `token`.")
        problem, loop = self.problem, min(self.layer, self.planner.config.layers - 2)
        choose("token", token, range(PATH, len(problem.edges)))
        row = len(problem.edges) + self.step if token == PATH else token
        held = dict(
            zip(
                problem.children,
                (self.walk.held[loop, row] / graphs.FULLY_HELD).tolist(),
                strict=True,
            )
        )
        if token == PATH:
            what = f"node {_spell(problem, self.walk.path)[self.step]} holds because of the goal"
        else:
            what = f"edge {self.group_names()[row]} holds"
        when = f"loop {loop}" if loop else "the first block"
        graphs.graph(ax, problem, f"what {what}, after {when}", path=self.walk.path, held=held)

    def _paint_attention(self, ax: Axes) -> None:
        """Edges get it with their separators, and query tokens on their nodes."""
        shares = self.walk.shares[self.layer, self.head, self.step].tolist()
        heat = dict(zip(self.problem.edges, shares, strict=False))  # the edges come first
        rings = dict.fromkeys(self.walk.group_nodes, 0.0)
        for node, share in zip(self.walk.group_nodes, shares, strict=True):
            rings[node] += share
        here = _spell(self.problem, self.walk.path)[self.step]
        name = f"what layer {self.layer}, head {self.head} reads at node {here}"
        graphs.graph(ax, self.problem, name, path=self.walk.path, heat=heat, rings=rings)

    def figure(self) -> Figure:
        """The graph, every head's main target, and this head's attention along the whole path."""
        parts = [f"layer {n} {'MLP' if head is None else f'head {head}'}" for n, head in self.off]
        off = f"Switched off: {', '.join(parts)}." if parts else "Nothing is switched off."
        columns = tokens.slots(self.walk.batch)
        rows = _spell(self.problem, self.walk.batch.paths[0])
        cell = max(labels.width(name, 8) + 8 for name in self.group_names(BRIEF)[:-1]) / 72
        heads = self.planner.config.heads
        beside = 1.2 + heads * (cell if heads <= FEW_HEADS else 0.3)
        fig, axes = self._panels(f"{off}\n{self.summary()}", beside, columns, len(rows))
        self.paint(axes["graph"])
        self._overview(axes["beside"])

        below, seen = axes["below"], self.walk.attention[self.layer, self.head]
        name = f"layer {self.layer}, head {self.head}, at every node of the model's path"
        cells = charts.heatmap(below, seen, columns, rows, name)
        below.axhspan(self.step - 0.5, self.step + 0.5, fill=False, edgecolor=ORANGE, lw=1.5)
        below.set(xlabel=tokens.READ, ylabel="standing at")
        fig.colorbar(cells, ax=[axes["beside"], below], label="attention", pad=0.01, aspect=40)
        graphs.graph_key(fig)
        return fig

    def _overview(self, ax: Axes) -> None:
        shares = self.walk.shares[:, :, self.step, :-1].amax(-1)
        heads, names = shares.shape[1], [*self.group_names(BRIEF)[:-1], ""]  # -1 picks the blank
        charts.heatmap(ax, shares, range(heads), None, "what each head reads most", numbers=False)
        for layer, row in enumerate(self.walk.most_read[:, :, self.step].tolist()):
            for head, group in enumerate(row):
                text = "OFF" if (layer, head) in self.off else names[group] * (heads <= FEW_HEADS)
                charts.write_in_cell(ax, layer, head, text, float(shares[layer, head]))
        corners = (self.head - 0.5, self.head + 0.5), self.layer - 0.5, self.layer + 0.5
        ax.fill_between(*corners, facecolor="none", edgecolor=ORANGE, lw=2, clip_on=False)
        ax.set(xlabel="head (the one shown is outlined)", ylabel="layer")

    def comparison(self) -> Figure:
        """The patching map and the attention difference, with every part switched on."""
        (patch, _, difference, paths), columns = self.compared, self.compared_slots()
        layers, clean, corrupted = len(patch.effect), patch.clean, patch.corrupted
        note = f"Nothing is switched off in a comparison.\n{self.other_summary()}"
        fig, axes = self._panels(note, graphs.inches(clean)[0], columns, layers + 1)
        graphs.graph(axes["graph"], clean, "clean", path=paths[0])
        graphs.graph(axes["beside"], corrupted, "corrupted", path=paths[1], like=clean)

        values = torch.cat([patch.effect, difference[self.layer, self.head][None]])
        rows = [*(f"layer {layer}" for layer in range(layers)), "attention"]
        name = (
            f"the effect of patching each layer and token; last, the attention of layer "
            f"{self.layer}, head {self.head} at the fork, clean minus corrupted"
        )
        below = axes["below"]
        cells = charts.heatmap(below, values, columns, rows, name, signed=True)
        below.axhline(layers - 0.5, color="black", lw=1)
        below.set(xlabel="token, clean / corrupted (an edge's tokens share a label)")
        fig.colorbar(cells, ax=below, label="effect (0 corrupted, 1 clean)", pad=0.01)
        graphs.graph_key(fig)
        return fig

    def _panels(
        self, note: str, beside: float, columns: list[Slot], rows: int
    ) -> tuple[Figure, dict[str, Axes]]:
        """The graph and a panel `beside` inches wide, over a heat map, all with legible labels."""
        (across, down), (length, room) = graphs.inches(self.problem), tokens.inches(columns)
        widths = [max(5.5, across), max(5.5, beside)]
        heights = [max(3.2, down, 0.17 * self.planner.config.layers), 0.3 + 0.18 * rows]
        width = max(1.05 * sum(widths) + room, length + 2)
        lines = f"Model: {model_name(self.planner)}. {note}".splitlines()
        wrapped = [part for line in lines for part in textwrap.wrap(line, int(12 * width))]
        fig = Figure((width, sum(heights) + 1.9 + room + 0.16 * len(wrapped)), layout="constrained")
        fig.suptitle(plain("\n".join(wrapped), None), x=0.01, ha="left", size=9, family=FONTS)
        mosaic: Any = [["graph", "beside"], ["below", "below"]]
        return fig, fig.subplot_mosaic(mosaic, width_ratios=widths, height_ratios=heights)
