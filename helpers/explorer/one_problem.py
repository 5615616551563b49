"""A close look at one problem: the model's own path, its attention on the way, and comparisons."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers import registry
from helpers.analysis.interventions import Edit, Site, activations, switch_off
from helpers.analysis.pairs import line_up
from helpers.analysis.patching import Patch, patch
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.tasks.changes import fork
from helpers.tasks.problems import Edge, Node, Path, Problem, distances

Part = tuple[int, int | None]  # a layer and a head, or None for its MLP


@dataclass(frozen=True)
class Walk:
    """A model's own answer to a problem, and what it attended to on the way.

    Its tokens fall into groups: each edge in its order, the goal, each node of the path, the rest.
    """

    path: Path
    batch: Batch  # the prompt and the path, for as long as that stays in the graph
    steps: Int[Tensor, " step"]  # for each node of it, the token at which the next is chosen
    chances: list[float]  # the probability of what the model chose there
    attention: Float[Tensor, "layer head step key"]
    held: Float[Tensor, "layer token node"] | None  # by each edge, and then each node of the path

    @cached_property
    def group_nodes(self) -> list[Node | None]:
        """The node that each group stands for, if it stands for one."""
        problem = self.batch.problems[0]
        return [*[None] * len(problem.edges), problem.goal, *self.batch.paths[0], None]

    @cached_property
    def token_groups(self) -> Int[Tensor, " key"]:
        batch, goal = self.batch, len(self.batch.problems[0].edges)
        step = torch.bucketize(batch.index, self.steps)
        groups = torch.where(batch.path[0], goal + 1 + step, len(self.group_nodes) - 1)
        groups = torch.where(batch.part("goal")[0], goal, groups)
        in_edge = batch.edge_index[0] >= 0
        # A looped model keeps no edge on a separator, and its heads rest on `|`.
        if self.held is not None:
            in_edge &= ~batch.part("separator")[0]
        return torch.where(in_edge, batch.edge_index[0], groups)

    @cached_property
    def shares(self) -> Float[Tensor, "layer head step group"]:
        return self.attention @ torch.eye(len(self.group_nodes))[self.token_groups]

    @cached_property
    def most_read(self) -> Int[Tensor, "layer head step"]:
        """The group of the edge or node that a head reads most, or -1 if none gets 1%."""
        share, group = self.shares[..., :-1].max(-1)
        return torch.where(share >= 0.01, group, -1)


def has_sets(planner: Any) -> bool:
    """Whether its channels are known, so that each token's nodes can be read with no search."""
    return hasattr(planner, "channel_axes") and not planner.is_foreign


def walk(planner: Planner, problem: Problem, off: Sequence[Part] = ()) -> Walk:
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
    # In some formats an arrow comes first. It follows the goal too if the model went on from there,
    # and is not written where the model chose to stop.
    encoder, stopped = planner.encoder, path == walked
    arrow = len(encoder.step_tokens(0)) - len(encoder.step_tokens(0, last=True))
    steps[:-1] += arrow * torch.tensor([node == problem.goal for node in walked])[:-1]
    steps[-1] -= arrow * (stopped and path[-1] != problem.goal)
    logits = activations(planner, batch, at=steps[None], edits=edits)[0]
    chosen = batch.tokens[0, steps[:-1] + 1].tolist()
    chosen.append(encoder.ending[0] if stopped else int(logits[-1].argmax()))
    chances = logits.softmax(-1)[range(len(steps)), chosen].tolist()
    attention = activations(planner, batch, "pattern", at=steps[None], edits=edits)[0]
    held = None
    if has_sets(planner):
        held = registry.find(registry.EXPLORER, "held")(planner, batch, edits)
    return Walk(path, batch, steps, chances, attention, held)


class Comparison(NamedTuple):
    patch: Patch
    both: Batch  # the clean prompt and the corrupted one, with the path as far as the fork
    difference: Float[Tensor, "layer head key"]  # in the fork's attention: clean minus corrupted
    paths: Sequence[Path]  # the model's answer to each


def compare(planner: Planner, clean: Problem, corrupted: Problem) -> Comparison:
    result = patch(planner, clean, corrupted)
    both = planner.encode([clean, corrupted], [result.path] * 2)
    ours, theirs = activations(planner, both, "pattern", at=both.last)
    return Comparison(result, both, ours - theirs, planner.solve([clean, corrupted]))


def can_compare(planner: Planner, clean: Problem, corrupted: Problem) -> bool:
    """Whether the two paths part, and the two prompts line up token for token."""
    if corrupted.children.keys() != clean.children.keys() or clean.start not in corrupted.distance:
        return False
    try:
        fork(clean, corrupted)  # first, since it is quick and rules most out
        line_up(planner, [(clean, corrupted)])
    except ValueError:
        return False
    return True


def moves(planner: Planner, problem: Problem, edge: Edge) -> Iterator[tuple[Node, Problem]]:
    """Each node that `edge` could leave instead, for a comparison, and the problem that results."""
    target, length = edge[1], len(problem.path) - 1
    on_path, from_start = edge in pairwise(problem.path), distances(problem.children, problem.start)
    for source, children in problem.children.items():
        # Moving an edge that the path does not use matters only if it makes a shortcut.
        through = from_start.get(source, length) + 1 + problem.distance.get(target, length)
        if source != target and target not in children and (on_path or through < length):
            edges = [(source, target) if listed == edge else listed for listed in problem.edges]
            moved = Problem.unchecked(edges, problem.start, problem.goal)
            if can_compare(planner, problem, moved):
                yield source, moved
