"""A close look at one problem: the model's own path, its attention on the way, and comparisons."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from helpers import registry
from helpers.analysis.engine import Engine
from helpers.analysis.interventions import Edit, Site, activations
from helpers.analysis.pairs import line_up
from helpers.analysis.patching import Patch, patch
from helpers.interop.reference import LOGITS, in_order
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.tasks.changes import fork
from helpers.tasks.problems import Edge, Node, Path, Problem, distances

MOST_LOOPS = 2500  # of a trace: an untrained model's search may never end
Part = tuple[int, int | None]  # a layer and a head, or None for its MLP


def study(name: str) -> Any:
    """A function of the study that finds channels and programs."""
    return registry.find(registry.EXPLORER, name)


class Variable(NamedTuple):
    """A number for each node, as the tokens hold it after one layer."""

    name: str
    layer: int
    head: int | None  # that writes it; None is the MLP
    origin: str  # in words
    values: Float[
        Tensor, "token node"
    ]  # each edge's target and each step; or one row for all steps
    full: float = 1.0  # the value that gets the full colour


@dataclass(frozen=True)
class Walk:
    """A model's own answer to a problem, and what it attended to on the way.

    Its tokens fall into groups: each edge in its order, the goal, each node of the path, the rest.
    """

    problem: Problem
    path: Path
    walked: Path  # the path, for as long as that stays in the graph; the model chooses at each node
    chances: list[float]  # the probability of what it chose there
    attention: Float[Tensor, "layer head step key"]
    token_groups: Int[Tensor, " key"]
    leads: list[Float[Tensor, "layer child"]]  # at each step, if it skipped to its last layer
    batch: Batch | None = None  # a traced walk has no tokens, so its keys are its groups
    steps: Sequence[int] = ()  # the token at which each choice is made
    edits: Sequence[Edit] = ()

    @cached_property
    def group_nodes(self) -> list[Node | None]:
        """The node that each group stands for, if it stands for one."""
        return [*[None] * len(self.problem.edges), self.problem.goal, *self.walked, None]

    @cached_property
    def shares(self) -> Float[Tensor, "layer head step group"]:
        shares = torch.zeros(*self.attention.shape[:3], len(self.group_nodes))
        shares.index_add_(3, self.token_groups, self.attention)
        return shares.expand(-1, -1, len(self.walked), -1)


def _within(problem: Problem, path: Path, most: int) -> Path:
    return list(takewhile(problem.children.__contains__, path))[:most]


@torch.no_grad()
def walk(planner: Planner, problem: Problem, off: Sequence[Part], aim: Sequence[Node]) -> Walk:
    """Let the model solve a problem, with the parts in `off` at zero, and `aim` as its goals."""
    sites = [Site("mlp_out" if head is None else "z", layer, head=head) for layer, head in off]
    edits = [Edit(site, "zero") for site in sites]
    if aim:
        edits += study("found")(planner, problem).aim([problem], [set(aim)])
    (path,) = planner.solve(problem, edits=edits)
    walked = _within(problem, path, max(planner.config.nodes, len(problem.children)) + 1)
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

    attention, by_layer = _read(planner, batch, steps, edits)
    chosen = batch.tokens[0, steps[:-1] + 1].tolist()
    chosen.append(encoder.ending[0] if stopped else int(by_layer[-1, -1].argmax()))
    chances = by_layer[-1, range(len(steps)), chosen].tolist()
    ids = encoder.step_ids(problem)
    leads = [
        by_layer[:, step, [ids[child] for child in problem.children[node]]]
        for step, node in enumerate(walked)
    ]
    groups = _token_groups(planner, batch, steps)
    tokens = batch, steps.tolist(), edits
    return Walk(problem, path, walked, chances, attention, groups, leads, *tokens)


def _read(
    planner: Planner, batch: Batch, steps: Int[Tensor, " step"], edits: Sequence[Edit]
) -> tuple[Float[Tensor, "layer head step key"], Float[Tensor, "layer step vocab"]]:
    """The attention; and each token's probability, if the model went from a layer to its last.

    The last layer is kept, since it is often the one that turns a search into a step.
    """
    engine, (chunk,), last = Engine(planner, batch), in_order(batch), planner.config.layers - 1
    patterns = [Site("pattern", layer).hook for layer in range(last + 1)]
    streams = [Site("resid_post", layer).hook for layer in range(last - 1)]
    edits = engine.prepared(edits)
    seen = engine.run(chunk, [LOGITS, *patterns, *streams], edits, at=steps[None])
    logits = [engine.run(chunk, [LOGITS], edits, (last, seen[s]), steps[None]) for s in streams]
    logits += [seen] * min(2, last + 1)  # after the last layer but one, nothing is skipped
    attention = torch.cat([seen[name][:, :, steps] for name in patterns]).float().cpu()
    return attention, torch.cat([run[LOGITS] for run in logits]).float().cpu().softmax(-1)


def _token_groups(planner: Planner, batch: Batch, steps: Tensor) -> Int[Tensor, " key"]:
    goal, step = len(batch.problems[0].edges), torch.bucketize(batch.index, steps)
    groups = torch.where(batch.path[0], goal + 1 + step, goal + 1 + len(steps))
    groups = torch.where(batch.part("goal")[0], goal, groups)
    in_edge = batch.edge_index[0] >= 0
    if hasattr(planner, "loops"):  # its head rests on `|`, and it keeps no edge on a separator
        in_edge &= ~batch.part("separator")[0]
    return torch.where(in_edge, batch.edge_index[0], groups)


def from_channels(planner: Planner, walk: Walk, off: Sequence[Part]) -> list[Variable]:
    """What each head and MLP writes. The first call on a model takes seconds."""
    assert walk.batch is not None
    targets = walk.batch.part("target")[0].nonzero()[:, 0].tolist()
    of_edges = {int(walk.batch.edge_index[0, token]): token for token in targets}  # the last
    tokens = [*of_edges.values(), *walk.steps]
    variables = []
    for name, (_, layer, head), values in study("variables")(planner, walk.batch, walk.edits):
        origin = f"written by {'the MLP' if head is None else f'head {head}'} of layer {layer}"
        is_on = (layer, head) not in off
        variables.append(Variable(name, layer, head, origin, values[tokens] * is_on))
    return variables


def from_trace(planner: Planner, trace: Any, problem: Problem, layers: int) -> list[Variable]:
    """The state of a model that gives its own, as every token of the path holds it."""
    column = {node: index for index, node in enumerate(trace.nodes)}
    held = trace.held[..., [column[node] for node in problem.children]]
    names, last, variables = study("state_names")(planner, trace.names), len(held) - 1, []
    uses = held.count_nonzero(dim=(0, 2))
    used = uses.argsort(descending=True, stable=True)[: uses.count_nonzero()].tolist()
    for layer in range(layers):
        origin = "kept in its state" if layer <= last else f"as its search ended, at layer {last}"
        for index in used:
            values = held[min(layer, last), index]
            full = max(1.0, float(values.abs().max()))
            variables.append(Variable(names[index], layer, 0, origin, values[None], full))
    return variables


def traced(trace: Any, problem: Problem) -> Walk:
    """A walk through a graph that is too large for `planner.model`."""
    if (loops := len(trace.held) - 1) > MOST_LOOPS:
        raise ValueError(
            f"The model ran {loops:,} loops on this graph, and the explorer plays up to "
            f"{MOST_LOOPS:,}. Give `loops` to `helpers.load`, to stop it sooner."
        )
    walked = _within(problem, trace.path, len(problem.children) + 1)
    index = {edge: number for number, edge in enumerate(problem.edges)}
    scores = torch.cat([trace.scores, trace.scores[-1:]])
    leads = [
        scores[:, [index[node, child] for child in problem.children[node]]].softmax(-1)
        for node in walked
    ]
    leads[-1] = 0 * leads[-1]  # it stops there
    attention = F.pad(trace.attention, (0, len(walked) + 2, 0, 1))
    attention[:, -1] = 1 - attention.sum(1)
    groups = torch.arange(attention.shape[1])
    return Walk(problem, trace.path, walked, [], attention[:, None, None], groups, leads)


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
