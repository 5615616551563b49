"""The runs of a model behind the explorer's pictures. Nothing here draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers import files
from helpers.analysis.interventions import Edit, Site, intervene, switch_off
from helpers.analysis.measurements import patterns
from helpers.analysis.patching import Patch, patch
from helpers.drawing.labels import node_names
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.tasks.problems import Node, Path, Problem

Part = tuple[int, int | None]  # a layer and a head, or None for its MLP


class Group(NamedTuple):
    """Tokens that stand for one thing: an edge, the goal, a node of the path, or none of these."""

    name: str
    node: Node = None


@dataclass(frozen=True)
class Reading:
    """A model's own answer to a problem, and what it attended to on the way."""

    model: str
    path: Path
    batch: Batch  # the prompt and the path, for as long as that stays in the graph
    steps: Int[Tensor, " step"]  # for each node of it, the token at which the next is chosen
    chances: list[float]  # the probability of what the model chose there
    attention: Float[Tensor, "layer head step key"]

    @cached_property
    def groups(self) -> list[Group]:
        """The edges in their order, the goal, the nodes of the path, and the rest."""
        problem = self.batch.problems[0]
        names = node_names(problem.children)
        edges = [Group(f"{names[a]}>{names[b]}") for a, b in problem.edges]
        walked = [Group(f"path: {names[node]}", node) for node in self.batch.paths[0]]
        goal = Group(f"goal: {names[problem.goal]}", problem.goal)
        return [*edges, goal, *walked, Group("the other tokens")]

    @cached_property
    def token_groups(self) -> Int[Tensor, " key"]:
        batch, goal = self.batch, len(self.batch.problems[0].edges)
        step = torch.bucketize(batch.index, self.steps)
        groups = torch.where(batch.path[0], goal + 1 + step, len(self.groups) - 1)
        groups = torch.where(batch.part("goal")[0], goal, groups)
        return torch.where(batch.edge_index[0] >= 0, batch.edge_index[0], groups)

    @cached_property
    def shares(self) -> Float[Tensor, "layer head step group"]:
        return self.attention @ torch.eye(len(self.groups))[self.token_groups]


class Comparison(NamedTuple):
    patch: Patch
    batch: Batch  # the clean prompt, and the path as far as the fork
    difference: Float[Tensor, "layer head key"]  # in the fork's attention: clean minus corrupted


def part_name(part: Part) -> str:
    layer, head = part
    return f"layer {layer} {'MLP' if head is None else f'head {head}'}"


def model_name(planner: Planner) -> str:
    if planner.path is None:
        if tokenizer := getattr(planner.encoder, "tokenizer", None):
            return str(tokenizer.name_or_path)
        return "handbuilt" if "design" in planner.info else f"unsaved, for {planner.task.name}"
    is_adapter = planner.path.name == files.ADAPTER  # which is known by its folder's name
    name = planner.path.parent.name if is_adapter else planner.path.name.removesuffix(files.SUFFIX)
    changed = planner.path.is_file() and not planner.is_as_stored
    return f"{name}, changed since it was loaded" if changed else name


def read(planner: Planner, problem: Problem, off: Sequence[Part] = ()) -> Reading:
    """Let the model solve a problem, with the outputs of the parts in `off` set to zero."""
    sites = [Site("mlp_out" if head is None else "z", layer, head=head) for layer, head in off]
    edits = [Edit(site, "zero") for site in sites]
    (path,) = planner.solve(problem, switch_off(planner, sites))
    longest = max(planner.config.nodes, len(problem.children)) + 1  # that `encode` takes
    walked = list(takewhile(problem.children.__contains__, path))[:longest]
    batch = planner.encode(problem, [walked])

    # A step may take several tokens. The model chooses where the path so far would end.
    so_far = [walked[: count + 1] for count in range(len(walked))]
    steps = planner.encode([problem] * len(walked), so_far).last
    logits = intervene(planner, batch, edits, keep=lambda logits, rows: logits[:, steps])[0]
    chosen = [int(batch.step_ids([node])) for node in walked[1:]] + [int(logits[-1].argmax())]
    chances = logits.softmax(-1)[range(len(steps)), chosen].tolist()

    first = int(steps[0])
    attention = patterns(planner, batch, slice(first, None), edits)[0, :, :, steps - first]
    return Reading(model_name(planner), path, batch, steps, chances, attention)


def compare(planner: Planner, clean: Problem, corrupted: Problem) -> Comparison:
    result = patch(planner, clean, corrupted)
    both = planner.encode([clean, corrupted], [result.path] * 2)
    fork = int(both.last[0])
    ours, theirs = patterns(planner, both, slice(fork, fork + 1))[:, :, :, 0]
    return Comparison(result, both[:1], ours - theirs)
