"""What the explorer shows, as a plain value that can be drawn without any widget."""

import io
import textwrap
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path as FilePath
from typing import Any

from matplotlib.axes import Axes
from PIL import Image

from helpers import files
from helpers.drawing import canvas, charts, graphs, readings, tokens
from helpers.drawing.canvas import ORANGE, Figure
from helpers.drawing.labels import fonts, node_names, plain
from helpers.drawing.readings import Comparison, Part, Reading
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.tasks.problems import Problem


@dataclass(frozen=True)
class View:
    planner: Planner
    problem: Problem
    layer: int = 0
    head: int = 0
    position: int = 0  # along the model's path
    off: tuple[Part, ...] = ()
    other: Problem | None = None  # the corrupted problem to compare with

    @cached_property
    def reading(self) -> Reading:
        """Kept for this view alone, so that the next one sees any change to the model."""
        return readings.read(self.planner, self.problem, self.off)

    @cached_property
    def compared(self) -> Comparison:
        if self.other is None:
            raise ValueError("There is nothing to compare with. Give the view an `other` problem.")
        return readings.compare(self.planner, self.problem, self.other)

    def at(self, layer: int, head: int, position: int) -> "View":
        """Another place in the same run of the model."""
        moved = replace(self)
        vars(moved).update(vars(self), layer=layer, head=head, position=position)
        return moved

    @property
    def steps(self) -> int:
        return len(self.reading.steps)

    @property
    def prompt(self) -> str:
        """The problem in the model's own numbering, which `solve` accepts."""
        number, problem = self.planner.config.layout.numbering(self.problem), self.problem
        edges = [(number[a], number[b]) for a, b in problem.edges]
        return str(Problem(edges, number[problem.start], number[problem.goal]))

    @property
    def _step(self) -> int:
        return min(self.position, self.steps - 1)

    def summary(self) -> str:
        """The model's path, with the probability that it gave each step, and the true path."""
        path, names = self.reading.path, node_names(self.problem.children) | {None: "?"}
        said = [names.get(node, str(node)) for node in path] + ["stop"]
        chosen = zip(said[1:], self.reading.chances, strict=False)
        steps = " ".join(f"→ {name} ({chance:.0%})" for name, chance in chosen)
        mark = "right" if self.problem.is_shortest(path) else "wrong"
        true = " → ".join(names[node] for node in self.problem.path)
        return f"Model's path ({mark}): {said[0]} {steps}\nTrue path: {true}"

    def paint(self, ax: Axes) -> None:
        """Attention on the graph: edges with their separators, and query tokens on their nodes."""
        reading = self.reading
        shares = reading.shares[self.layer, self.head, self._step].tolist()
        heat = dict(zip(self.problem.edges, shares, strict=False))  # the edges come first
        rings = dict.fromkeys(self.problem.children, 0.0)
        for group, share in zip(reading.groups, shares, strict=True):
            if group.node is not None:
                rings[group.node] += share
        node = reading.path[self._step]
        name = f"what layer {self.layer}, head {self.head} reads at node {node}"
        graphs.graph(ax, self.problem, name, path=reading.path, heat=heat, rings=rings)

    def figure(self) -> Figure:
        """The graph, every head's main target, and this head's attention along the whole path."""
        reading = self.reading
        parts = ", ".join(map(readings.part_name, self.off))
        off = f"Switched off: {parts}." if parts else "Nothing is switched off."
        fig, axes = self._panels(f"{off}\n{self.summary()}", reading.batch, self.steps)
        self.paint(axes["graph"])
        self._overview(axes["beside"])

        below = axes["below"]
        name = f"layer {self.layer}, head {self.head}, at every node of the model's path"
        rows = reading.path[: self.steps]
        seen = reading.attention[self.layer, self.head]
        image = tokens.token_map(below, seen, reading.batch, rows, name)
        below.axhspan(self._step, self._step + 1, fill=False, edgecolor=ORANGE, lw=1.5)
        below.set(xlabel=tokens.READ, ylabel="standing at")
        fig.colorbar(image, ax=[axes["beside"], below], label="attention", pad=0.01, aspect=40)
        graphs.graph_key(fig)
        return fig

    def _overview(self, ax: Axes) -> None:
        # The last group, of tokens that stand for nothing in the graph, is left out.
        shares, targets = self.reading.shares[:, :, self._step, :-1].max(-1)
        layers, heads = shares.shape
        name = f"the edge or node each head reads most, at {self.reading.path[self._step]}"
        charts.heatmap(ax, shares, range(heads), None, name, numbers=False)
        for layer in range(layers):
            for head in range(heads):
                target = self.reading.groups[targets[layer, head]].name
                text = "OFF" if (layer, head) in self.off else target if heads <= 6 else ""
                ink = "white" if shares[layer, head] > 0.6 else "black"
                style = {"ha": "center", "va": "center", "size": 8, "family": fonts(text)}
                ax.text(head, layer, plain(text, 60 // heads), style, color=ink)
        corners = (self.head - 0.5, self.head + 0.5), self.layer - 0.5, self.layer + 0.5
        ax.fill_between(*corners, facecolor="none", edgecolor=ORANGE, lw=2, clip_on=False)
        ax.set(xlabel="head (the one shown is outlined)", ylabel="layer")

    def comparison(self) -> Figure:
        """The patching map and the attention difference, with every part switched on."""
        patch, batch, difference = self.compared
        note = "Nothing is switched off in a comparison."
        fig, axes = self._panels(note, batch, len(patch.effect) + 1)
        graphs.graph(axes["graph"], patch.clean, "clean")
        graphs.graph(axes["beside"], patch.corrupted, "corrupted", like=patch.clean)

        values = [*patch.effect.tolist(), difference[self.layer, self.head].tolist()]
        rows = [*(f"layer {layer}" for layer in range(len(patch.effect))), "attention"]
        name = (
            f"the effect of patching each layer and token; last, the attention of layer "
            f"{self.layer}, head {self.head} at the fork, clean minus corrupted"
        )
        below = axes["below"]
        image = tokens.token_map(below, values, batch, rows, name, signed=True)
        below.axhline(len(patch.effect), color="black", lw=1)
        below.set(xlabel="token of the clean prompt (an edge's tokens share a label)")
        fig.colorbar(image, ax=below, label="effect (0 corrupted, 1 clean)", pad=0.01)
        graphs.graph_key(fig)
        return fig

    def _panels(self, note: str, batch: Batch, rows: int) -> tuple[Figure, dict[str, Axes]]:
        """Two panels over a wide one, under a heading that names the model."""
        width = max(12, tokens.inches(batch) + 2)
        lines = f"Model: {self.reading.model}. {note}".splitlines()
        wrapped = [part for line in lines for part in textwrap.wrap(line, int(12 * width))]
        heights = [0.28 * width, 0.3 + 0.18 * rows]
        size = width, sum(heights) + 1.8 + tokens.label_inches(batch) + 0.16 * len(wrapped)
        fig = Figure(size, layout="constrained")
        heading = "\n".join(wrapped)
        fig.suptitle(plain(heading, 9999), x=0.01, ha="left", size=9, family=fonts(heading))
        mosaic: Any = [["graph", "beside"], ["below", "below"]]
        return fig, fig.subplot_mosaic(mosaic, height_ratios=heights)

    def animate(self, path: FilePath) -> None:
        """Write a GIF that steps through the layers."""
        frames, view = [], self
        for layer in range(self.planner.config.layers):
            fig, ax = canvas.figure(size=(7, 3.2))
            view = view.at(layer, self.head, self.position)
            view.paint(ax)
            graphs.graph_key(fig)
            frames.append(Image.open(io.BytesIO(fig.encode())).convert("RGB"))
        buffer = io.BytesIO()
        frames[0].save(
            buffer, "gif", save_all=True, append_images=frames[1:], duration=1400, loop=0
        )
        files.write(path, buffer.getvalue())
