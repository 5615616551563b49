"""What the explorer shows, as a plain value that can be drawn without any widget."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from helpers import files
from helpers.drawing import charts, graphs, labels, tokens
from helpers.drawing.canvas import ORANGE, Figure
from helpers.drawing.labels import FONTS, plain, shown_names
from helpers.drawing.layout import is_maze
from helpers.drawing.tokens import Slot
from helpers.explorer import one_problem
from helpers.explorer.one_problem import Comparison, Part, Variable, Walk, study
from helpers.inputs.arguments import choose
from helpers.inputs.posed import Posed, read_problem
from helpers.inputs.step_edits import nearest_aimed
from helpers.models.planner import Planner
from helpers.tasks.problems import Node, Path, Problem

BRIEF = 13  # the most characters of a node's label in a cell of the grid of heads
FEW_HEADS = 6  # with more, a cell has no room for text
MOST_NODES, MOST_CELLS = 500, 2500  # that are laid out, and played, without a long wait
LONG = 20  # steps of a path, beyond which its middle is not spelt out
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


def _chain(parts: list[str]) -> str:
    if len(parts) > LONG:
        parts = [*parts[:4], f"({len(parts) - 7} more)", *parts[-3:]]
    return " → ".join(parts)


def _verdict(problem: Problem, path: Path) -> str:
    return "right" if problem.is_shortest(path) else "wrong"


def fits(planner: Planner, problem: Problem) -> bool:
    """Whether `planner.model` can take it."""
    encoder = planner.encoder
    return len(problem.children) <= encoder.nodes and len(problem.edges) <= encoder.edges


def read(planner: Planner, posed: Posed) -> Problem:
    """A model that can trace its own search takes graphs that are too large for `planner.model`."""
    if not hasattr(planner, "trace"):
        return planner.check(posed)
    problem = read_problem(planner, posed, planner.largest)
    most = MOST_CELLS if is_maze(problem) else MOST_NODES
    if len(problem.children) > most or len(problem.edges) > 4 * most:
        raise ValueError(
            f"The explorer draws up to {MOST_NODES:,} nodes, or a maze of {MOST_CELLS:,} cells, "
            "with four edges for each. Give a smaller graph, or use `planner.trace`."
        )
    return problem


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
    variable: str | None = None  # of those of this layer; by default, the head's first
    aim: tuple[Node, ...] = ()  # goals that are written into the model, in place of the prompt's

    @cached_property
    def trace(self) -> Any:
        """A model's own account of its search, if it gives one and no part of it is changed."""
        if self.off or not hasattr(self.planner, "trace"):
            return None
        if self.planner.is_edited and fits(self.planner, self.problem):
            return None
        return self.planner.trace(self.problem, self.aim or None)

    @cached_property
    def walk(self) -> Walk:
        """Kept for this view alone, so that the next one sees any change to the model."""
        if self.trace and (self.aim or not fits(self.planner, self.problem)):
            return one_problem.traced(self.trace, self.problem)
        return one_problem.walk(self.planner, self.problem, self.off, self.aim)

    @property
    def is_ready(self) -> bool:
        """Whether `variables` is quick, with no channels still to be found."""
        return bool(self.trace) or study("is_found")(self.planner, self.problem)

    @cached_property
    def variables(self) -> list[Variable]:
        if self.trace:
            return one_problem.from_trace(
                self.planner, self.trace, self.problem, len(self.walk.attention)
            )
        return one_problem.from_channels(self.planner, self.walk, self.off)

    @cached_property
    def judged(self) -> Problem:
        """The problem that the answer is to solve: with an aim, the nearest of those goals."""
        if not self.aim:
            return self.problem
        return nearest_aimed(self.walk.path, self.problem, self.aim)

    @cached_property
    def compared(self) -> Comparison:
        if self.other is None:
            raise ValueError("There is nothing to compare with. Give the view an `other` problem.")
        return one_problem.compare(self.planner, self.problem, self.other)

    def at(
        self,
        layer: int,
        head: int,
        position: int,
        token: int | None = None,
        variable: str | None = None,
    ) -> "View":
        """Another place in the same run of the model."""
        moved = replace(self)
        vars(moved).update(vars(self), layer=layer, head=head, position=position)
        vars(moved).update(token=token, variable=variable)
        return moved

    @property
    def step(self) -> int:
        """The position, or the last that the model's path has."""
        return min(self.position, len(self.walk.walked) - 1)

    # In words.

    def summary(self) -> str:
        """The model's path, with the probability that it gave each step, and the true path."""
        said = _spell(self.problem, self.walk.path)
        if self.walk.path[-1] is not None:
            said.append("stop")
        if chances := self.walk.chances:
            said[1:] = [f"{name} ({p:.0%})" for name, p in zip(said[1:], chances, strict=False)]
        verdict = _verdict(self.judged, self.walk.path)
        verdict += " for the new goal" if self.aim else ""
        true = _chain(_spell(self.problem, self.judged.path))
        return f"Model's path ({verdict}): {_chain(said)}\nTrue path: {true}"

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
        walked = [f"path: {names[node]}" for node in self.walk.walked]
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
        choose("token", token, range(PATH, 0 if self.trace else len(self.problem.edges)))
        named = {each.name: each for each in self.variables if each.layer == self.layer}
        name = self.variable or next((n for n in named if named[n].head == self.head), None)
        if name is None:
            what = f"layer {self.layer}, head {self.head} writes no variable"
            return graphs.graph(ax, self.judged, what, path=self.walk.path)
        choose("variable", name, list(named))
        values, full = named[name].values, named[name].full
        row = len(self.problem.edges) + self.step if token == PATH else token
        held = dict(zip(self.problem.children, values[row % len(values)].tolist(), strict=True))
        here = _spell(self.problem, self.walk.walked)[self.step]
        who = f"node {here}" if token == PATH else f"edge {self.group_names()[token]}"
        what = f"what {who} holds in {name}, after layer {self.layer}"
        scale = ScalarMappable(Normalize(-full, full), graphs.HELD)
        graphs.graph(ax, self.judged, what, path=self.walk.path, held=held, scale=scale)
        ax.figure.colorbar(scale, ax=ax, label=f"each node's value in {name}", shrink=0.7)

    def _paint_attention(self, ax: Axes) -> None:
        """Edges get it with their separators, and query tokens on their nodes."""
        shares = self.walk.shares[self.layer, self.head, self.step].tolist()
        heat = dict(zip(self.problem.edges, shares, strict=False))  # the edges come first
        rings = dict.fromkeys(self.walk.group_nodes, 0.0)
        for node, share in zip(self.walk.group_nodes, shares, strict=True):
            rings[node] += share
        here = _spell(self.problem, self.walk.path)[self.step]
        name = f"what layer {self.layer}, head {self.head} reads at node {here}"
        graphs.graph(ax, self.judged, name, path=self.walk.path, heat=heat, rings=rings)

    def figure(self) -> Figure:
        """The graph, every head's main target, and this head's attention along the whole path."""
        parts = [f"layer {n} {'MLP' if head is None else f'head {head}'}" for n, head in self.off]
        off = f"Switched off: {', '.join(parts)}." if parts else "Nothing is switched off."
        if self.aim:
            off += f" Re-aimed at {' and '.join(_spell(self.problem, self.aim))}."
        if self.walk.batch is None or is_maze(self.problem):  # the graph needs all the room
            across, down = graphs.inches(self.problem)
            fig = self._sheet(f"{off}\n{self.summary()}", max(6, across + 1), max(4, down))
            self.paint(fig.subplots())
            graphs.graph_key(fig)
            return fig
        columns = tokens.slots(self.walk.batch)
        rows = _spell(self.problem, self.walk.walked)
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
        shares, groups = self.walk.shares[:, :, self.step, :-1].max(-1)
        heads, names = shares.shape[1], [*self.group_names(BRIEF)[:-1], ""]  # -1 picks the blank
        charts.heatmap(ax, shares, range(heads), None, "what each head reads most", numbers=False)
        for layer, row in enumerate(torch.where(shares >= 0.01, groups, -1).tolist()):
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
        fig = self._sheet(note, width, sum(heights) + 0.9 + room)
        mosaic: Any = [["graph", "beside"], ["below", "below"]]
        return fig, fig.subplot_mosaic(mosaic, width_ratios=widths, height_ratios=heights)

    def _sheet(self, note: str, width: float, height: float) -> Figure:
        """With the model's name and a note above that height, and room for a key below."""
        lines = f"Model: {model_name(self.planner)}. {note}".splitlines()
        wrapped = [part for line in lines for part in textwrap.wrap(line, int(12 * width))]
        fig = Figure((width, height + 1 + 0.16 * len(wrapped)), layout="constrained")
        fig.suptitle(plain("\n".join(wrapped), None), x=0.01, ha="left", size=9, family=FONTS)
        return fig
