"""What a program is fitted to and tested on: problems, and what a model did on them."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.analysis.engine import Engine
from helpers.analysis.sites import Edit, Site
from helpers.interop.reference import LOGITS, Chunk, in_order
from helpers.models.planner import Planner
from helpers.studies.programs.channels import Channels
from helpers.studies.programs.machine import Head, Patterns, Queries, Strengths
from helpers.studies.programs.prompts import Inputs, Layout
from helpers.tasks.forks import can_go_wrong
from helpers.tasks.problems import Problem
from helpers.tasks.sampling import ORDERS

WEAK = (0.25, 0.75)  # the range of a weakened head's strength. Only the tests switch a head off


class Observed(NamedTuple):
    """What a model did on some prompts."""

    inputs: Inputs
    strengths: Strengths
    logits: Float[Tensor, "prompt label_and_stop"]
    patterns: list[Patterns]  # by layer
    copied: list[Float[Tensor, "prompt token channel label"]]  # by layer, what its heads wrote

    def part(self, rows: Tensor, queries: Sequence[Queries]) -> "Observed":
        """Some prompts, and in each layer some of their tokens."""
        patterns, copied = [], []
        for layer, at in enumerate(queries):
            patterns.append(self.patterns[layer][rows].index_select(2, at).float())
            copied.append(self.copied[layer][rows].index_select(1, at).float())
        inputs = self.inputs.rows(rows)
        return Observed(inputs, self.strengths[rows], self.logits[rows], patterns, copied)


def some_weakened(planner: Planner, heads: Sequence[Head], count: int) -> Strengths:
    """A quarter of the prompts have one of these heads weakened.

    An intact model hides its spare routes: two variables that always agree fit it equally well.
    """
    strengths = torch.ones(count, planner.config.layers, planner.config.heads)
    rng = Random(0)
    for row in rng.sample(range(count), count // 4):
        strengths[row][rng.choice(heads)] = rng.uniform(*WEAK)
    return strengths


def _weakening(layer: int, strengths: Strengths) -> Edit:
    def towards_the_mean(z: Tensor, chunk: Chunk) -> Tensor:
        return z.mean(0).lerp(z, strengths[chunk.rows, None, layer, :, None].to(z))

    return Edit(Site("z", layer), towards_the_mean)


def observe(
    found: Channels, layout: Layout, problems: Sequence[Problem], strengths: Strengths | None = None
) -> Observed:
    planner: Planner = found.subject.model
    batch, layers = planner.encode_prompts(problems), range(planner.config.layers)
    if strengths is None:
        strengths = torch.ones(len(batch), len(layers), planner.config.heads)
    edits = [_weakening(layer, strengths) for layer in layers]
    writers = {w.site.layer: w for w in found.writers if w.site.name == "attn_out"}
    hooks = [Site("pattern", layer).hook for layer in layers]
    names = [LOGITS, *hooks, *(writer.site.hook for writer in writers.values())]

    def written(layer: int, seen: dict[str, Tensor], real: Tensor) -> Tensor:
        if layer not in writers:
            return torch.zeros(*real.shape, 0, len(layout.labels))
        return writers[layer].read(seen[writers[layer].site.hook].float()) * real[..., None, None]

    answers, engine = answer_ids(planner), Engine(planner, batch)
    size = len(batch), planner.config.heads, len(batch.index), len(batch.index)
    patterns = [torch.empty(size, dtype=torch.half) for _ in layers]  # the bulk of the memory
    logits, copied = [], []
    for chunk in in_order(batch):
        seen = {name: x.cpu() for name, x in engine.run(chunk, names, edits).items()}
        logits.append(seen[LOGITS][:, answers].float())
        for whole, hook in zip(patterns, hooks, strict=True):
            whole[chunk.rows] = seen[hook].half()
        copied.append([written(layer, seen, chunk.batch.real).half() for layer in layers])
    by_layer = [torch.cat(parts) for parts in zip(*copied, strict=True)]
    return Observed(layout.inputs(batch), strengths, torch.cat(logits), patterns, by_layer)


def answer_ids(planner: Planner) -> list[int]:
    """The token that steps to each label, and then the ending."""
    encoder = planner.encoder
    return [*(encoder.step_tokens(label)[0] for label in range(encoder.nodes)), encoder.ending[0]]


def draw(planner: Planner, n: int, seed: str, nodes: int | None = None) -> list[Problem]:
    """Equally many of each of the task's families in each edge order, mixed."""
    kinds = [(family, order) for family in planner.task.families for order in ORDERS]
    each = [
        planner.sample(
            family, -(-n // len(kinds)), seed=f"{seed} {order}", order=order, nodes=nodes
        )
        for family, order in kinds
    ]
    return [problem for group in zip(*each, strict=True) for problem in group][:n]


def at_forks(planner: Planner, n: int, seed: str) -> list[Problem]:
    """Up to `n` problems whose first step can be wrong."""
    drawn = draw(planner, 4 * n, seed)
    return [problem for problem in drawn if can_go_wrong(problem)][:n]


def to_fit_on(planner: Planner, n: int, seed: int) -> list[Problem]:
    """A program takes one step at a time, so these begin anywhere on a path. Some are small."""
    rng, sizes = Random(seed), range(3, planner.config.nodes)
    problems = draw(planner, n * 4 // 10, f"fit {seed}")
    forks = at_forks(planner, n * 6 // 10, f"forks {seed}")
    far = sorted(forks, key=lambda p: -len(p.path))[: n // 5]  # which are rare, and hold the errors
    for nodes in sizes:
        problems += draw(planner, n // (10 * len(sizes)), f"fit {seed}", nodes=nodes)
    problems = [_part_of(problem, rng) if rng.random() < 0.6 else problem for problem in problems]
    return problems + forks[: n // 4] + far


def _part_of(problem: Problem, rng: Random) -> Problem:
    path = problem.path
    if rng.random() < 0.3:  # or in a tree, a program could stop wherever there is no child
        path = path[: rng.randint(1, len(path))]
    return Problem.unchecked(problem.edges, rng.choice(path), path[-1])
