"""What the explorer shows, as a plain value that can be drawn without any widget."""

import io
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path as FilePath

from jaxtyping import Float
from matplotlib.axes import Axes
from PIL import Image
from torch import Tensor

from helpers import drawing, files
from helpers.analysis.interventions import Edit, Site, intervene, switch_off
from helpers.analysis.measurements import patterns
from helpers.analysis.patching import Patch, patch
from helpers.drawing.canvas import ORANGE
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.tasks.problems import Path, Problem

Part = tuple[int, int | None]  # a layer and a head, or None for its MLP
Attention = Float[Tensor, "layer head path_pos key"]


def _run(
    planner: Planner, problem: Problem, off: tuple[Part, ...]
) -> tuple[Path, Batch, list[float], Attention]:
    """The model's path, its tokens, each step's probability, and the attention along it."""
    sites = [Site("mlp_out" if head is None else "z", layer, head=head) for layer, head in off]
    hooks = switch_off(planner, sites)
    (path,) = planner.solve(problem, hooks)
    known = next((i for i, node in enumerate(path) if node not in problem.children), len(path))
    batch = planner.encode(problem, [path[:known]])
    edits = [Edit(site, "zero") for site in sites]
    logits = intervene(planner, batch, edits, keep=lambda logits, rows: logits[:, batch.start :])
    chances = logits[0].softmax(-1).amax(-1).tolist()
    return path, batch, chances, patterns(planner, batch, slice(batch.start, None), edits)[0]


def _compare(planner: Planner, problem: Problem, other: Problem) -> tuple[Patch, Attention]:
    result = patch(planner, problem, other)
    batch = planner.encode([problem, other], [result.path] * 2)
    ours, theirs = patterns(planner, batch, slice(batch.start, None))
    return result, ours - theirs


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
    def _ran(self) -> tuple[Path, Batch, list[float], Attention]:
        """Kept for this view alone, so that the next one sees any change to the model."""
        return _run(self.planner, self.problem, self.off)

    @property
    def steps(self) -> int:
        return len(self._ran[2])

    @property
    def prompt(self) -> str:
        """The problem in the model's own numbering, which `solve` accepts."""
        number, problem = self.planner.config.layout.numbering(self.problem), self.problem
        edges = [(number[a], number[b]) for a, b in problem.edges]
        return str(Problem(edges, number[problem.start], number[problem.goal]))

    def summary(self) -> str:
        path, _, chances, _ = self._ran
        names = ["?" if node is None else str(node) for node in path[1:]] + ["stop"]
        steps = " ".join(f"→ {name} ({p:.0%})" for name, p in zip(names, chances, strict=False))
        mark = "right" if self.problem.is_shortest(path) else "wrong"
        true = " → ".join(map(str, self.problem.path))
        return f"Model's path ({mark}): {path[0]} {steps}\nTrue path: {true}"

    def paint(self, ax: Axes) -> None:
        """Attention on the graph: edges with their separators, and query tokens on their nodes."""
        path, batch, _, seen = self._ran
        position = min(self.position, self.steps - 1)
        mass = seen[self.layer, self.head, position]
        edges = enumerate(self.problem.edges)
        heat = {edge: float(mass[batch.edge_index[0] == index].sum()) for index, edge in edges}
        rings = dict(zip(path, mass[batch.start :].tolist(), strict=False))
        rings[self.problem.goal] = rings.get(self.problem.goal, 0) + float(mass[batch.goal])
        name = f"what layer {self.layer}, head {self.head} reads at node {path[position]}"
        drawing.graph(ax, self.problem, name, path=path, heat=heat, rings=rings)

    def figure(self) -> drawing.Figure:
        _, batch, _, seen = self._ran
        labels, position = batch.labels(), min(self.position, self.steps - 1)
        # Fixed margins: a constrained layout would draw everything twice.
        fig = drawing.Figure((12, 5.2))
        fig.text(0.01, 0.985, drawing.plain(self.summary(), 600), va="top", fontsize=8, wrap=True)
        self.paint(fig.add_axes((0, 0.02, 0.41, 0.82)))
        layers, heads = seen.shape[:2]
        rows = [f"L{layer} H{head}" for layer in range(layers) for head in range(heads)]
        top, bottom = fig.add_axes((0.46, 0.43, 0.53, 0.44)), fig.add_axes((0.46, 0.08, 0.53, 0.28))
        overview = seen[:, :, position].flatten(0, 1)
        drawing.heatmap(top, overview, [], rows, "all heads, at this position")
        name = "this head, at every position of the path"
        drawing.heatmap(bottom, seen[self.layer, self.head], labels, labels[batch.start :], name)
        for ax, row in ((top, self.layer * heads + self.head), (bottom, position)):
            ax.axhspan(row - 0.5, row + 0.5, fill=False, edgecolor=ORANGE)
        return fig

    def comparison(self) -> drawing.Figure:
        """The patching map and the attention difference, with every part switched on."""
        if self.other is None:
            raise ValueError("There is nothing to compare with. Give the view an `other` problem.")
        result, difference = _compare(self.planner, self.problem, self.other)
        fig = drawing.Figure((12, 4))
        drawing.graph(
            fig.add_axes((0, 0.02, 0.41, 0.9)), self.other, "corrupted", like=self.problem
        )
        top, bottom = fig.add_axes((0.46, 0.52, 0.53, 0.41)), fig.add_axes((0.46, 0.14, 0.53, 0.3))
        name = "patching each layer of the intact model (dark blue: as in the clean run)"
        drawing.heatmap(top, result.effect, [], None, name, signed=True)
        name = "this head's attention: clean (blue) minus corrupted (red)"
        rows = result.labels[-len(result.path) :]
        drawing.heatmap(
            bottom, difference[self.layer, self.head], result.labels, rows, name, signed=True
        )
        return fig

    def animate(self, path: FilePath) -> None:
        """Write a GIF that steps through the layers."""
        frames = []
        for layer in range(self.planner.config.layers):
            fig, ax = drawing.figure(size=(7, 3.2))
            replace(self, layer=layer).paint(ax)
            frames.append(Image.open(io.BytesIO(fig.encode())).convert("RGB"))
        buffer = io.BytesIO()
        frames[0].save(
            buffer, "gif", save_all=True, append_images=frames[1:], duration=1400, loop=0
        )
        files.write(path, buffer.getvalue())
