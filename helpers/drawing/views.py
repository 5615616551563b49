"""What the explorer shows, as a plain value that can be drawn without any widget."""

import io
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path as FilePath

import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from helpers import files
from helpers.analysis.interventions import Site, switch_off
from helpers.analysis.measurements import patterns
from helpers.analysis.patching import Patch, patch
from helpers.drawing import plots
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.tasks.problems import Path, Problem

Part = tuple[int, int | None]  # a layer and a head, or None for its MLP
Attention = Float[Tensor, "layer head path_pos key"]


@lru_cache(maxsize=16)
def _run(
    planner: Planner, problem: Problem, off: tuple[Part, ...]
) -> tuple[Path, Batch, list[float], Attention]:
    """The model's path, its tokens, each step's probability, and the attention along it."""
    sites = [Site("mlp_out" if head is None else "z", layer, head=head) for layer, head in off]
    hooks = switch_off(planner, sites)
    (path,) = planner.solve(problem, hooks)
    known = next((i for i, node in enumerate(path) if node not in problem.children), len(path))
    batch = planner.encode(problem, [path[:known]])
    with planner.model.hooks(fwd_hooks=hooks):
        logits, cache = planner.run_with_cache(batch, names_filter=lambda n: "hook_pattern" in n)
    chances = logits[0, batch.start :].softmax(-1).amax(-1).tolist()
    seen = [cache["pattern", layer][0, :, batch.start :] for layer in planner.net.active]
    return path, batch, chances, torch.stack(seen)


@lru_cache(maxsize=16)
def _compare(planner: Planner, problem: Problem, other: Problem) -> tuple[Patch, Attention]:
    result = patch(planner, problem, other)
    batch = planner.encode([problem, other], [result.path] * 2)
    ours, theirs = patterns(planner, batch, slice(batch.start, None))
    return result, ours - theirs


def forget_runs() -> None:
    """Cached runs go stale when a user hooks or edits a model."""
    _run.cache_clear()
    _compare.cache_clear()


@dataclass(frozen=True)
class View:
    planner: Planner
    problem: Problem
    layer: int = 0
    head: int = 0
    position: int = 0  # along the model's path
    off: tuple[Part, ...] = ()
    other: Problem | None = None  # the corrupted problem to compare with

    @property
    def steps(self) -> int:
        return len(_run(self.planner, self.problem, self.off)[2])

    @property
    def prompt(self) -> str:
        """The problem in the model's own numbering, which `solve` accepts."""
        number, problem = self.planner.layout.numbering(self.problem), self.problem
        edges = [(number[a], number[b]) for a, b in problem.edges]
        return str(Problem(edges, number[problem.start], number[problem.goal]))

    def summary(self) -> str:
        path, _, chances, _ = _run(self.planner, self.problem, self.off)
        names = ["?" if node is None else str(node) for node in path[1:]] + ["stop"]
        steps = " ".join(f"→ {name} ({p:.0%})" for name, p in zip(names, chances, strict=False))
        mark = "right" if self.problem.is_shortest(path) else "wrong"
        true = " → ".join(map(str, self.problem.path))
        return f"Model's path ({mark}): {path[0]} {steps}\nTrue path: {true}"

    def paint(self, ax: plots.Axes) -> None:
        """Attention on the graph: edges with their separators, and query tokens on their nodes."""
        path, batch, _, seen = _run(self.planner, self.problem, self.off)
        position = min(self.position, self.steps - 1)
        mass = seen[self.layer, self.head, position]
        heat = zip(self.problem.edges, mass[: batch.goal].view(-1, 3).sum(1).tolist(), strict=True)
        rings = dict(zip(path, mass[batch.start :].tolist(), strict=False))
        rings[self.problem.goal] = rings.get(self.problem.goal, 0) + float(mass[batch.goal])
        name = f"what layer {self.layer}, head {self.head} reads at node {path[position]}"
        plots.graph(ax, self.problem, name, path=path, heat=dict(heat), rings=rings)

    def figure(self) -> plots.Figure:
        _, batch, _, seen = _run(self.planner, self.problem, self.off)
        labels, position = batch.labels(), min(self.position, self.steps - 1)
        # Fixed margins: a constrained layout would draw everything twice.
        fig = plots.Figure((12, 5.2))
        fig.text(0.01, 0.985, plots.plain(self.summary(), 600), va="top", fontsize=8, wrap=True)
        self.paint(fig.add_axes((0, 0.02, 0.41, 0.82)))
        layers, heads = seen.shape[:2]
        rows = [f"L{layer} H{head}" for layer in range(layers) for head in range(heads)]
        top, bottom = fig.add_axes((0.46, 0.43, 0.53, 0.44)), fig.add_axes((0.46, 0.08, 0.53, 0.28))
        overview = seen[:, :, position].flatten(0, 1)
        plots.heatmap(top, overview, [], rows, "all heads, at this position")
        name = "this head, at every position of the path"
        plots.heatmap(bottom, seen[self.layer, self.head], labels, labels[batch.start :], name)
        for ax, row in ((top, self.layer * heads + self.head), (bottom, position)):
            ax.axhspan(row - 0.5, row + 0.5, fill=False, edgecolor=plots.ORANGE)
        return fig

    def comparison(self) -> plots.Figure:
        """The patching map and the attention difference, with every part switched on."""
        if self.other is None:
            raise ValueError("There is nothing to compare with. Give the view an `other` problem.")
        result, difference = _compare(self.planner, self.problem, self.other)
        fig = plots.Figure((12, 4))
        plots.graph(fig.add_axes((0, 0.02, 0.41, 0.9)), self.other, "corrupted", like=self.problem)
        top, bottom = fig.add_axes((0.46, 0.52, 0.53, 0.41)), fig.add_axes((0.46, 0.14, 0.53, 0.3))
        name = "patching each layer of the intact model (dark blue: as in the clean run)"
        plots.heatmap(top, result.effect, [], None, name, signed=True)
        name = "this head's attention: clean (blue) minus corrupted (red)"
        rows = result.labels[-len(result.path) :]
        plots.heatmap(
            bottom, difference[self.layer, self.head], result.labels, rows, name, signed=True
        )
        return fig

    def animate(self, path: FilePath) -> None:
        """Write a GIF that steps through the layers."""
        frames = []
        for layer in self.planner.net.active:
            fig, ax = plots.figure(size=(7, 3.2))
            replace(self, layer=layer).paint(ax)
            frames.append(Image.open(io.BytesIO(fig.encode())).convert("RGB"))
        buffer = io.BytesIO()
        frames[0].save(
            buffer, "gif", save_all=True, append_images=frames[1:], duration=1400, loop=0
        )
        files.write(path, buffer.getvalue())
