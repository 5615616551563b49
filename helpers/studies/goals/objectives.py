"""Objectives that no model was trained on, the edits that pose them, and their right answers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from random import Random
from typing import NamedTuple

import networkx as nx
import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.analysis.sites import Edit, Site
from helpers.interop.reference import Chunk
from helpers.models.planner import Planner
from helpers.studies.programs.aiming import Adding
from helpers.studies.programs.channels import Channels, Writer
from helpers.studies.programs.program import Program
from helpers.studies.search.expansion import MARKS
from helpers.tasks.changes import with_goal, with_labels
from helpers.tasks.problems import Answer, Node, Path, Problem, distances


class Case(NamedTuple):
    """Take a shortest path to the nearest of `goals`, without passing through `avoided`."""

    problem: Problem
    goals: list[Node]
    avoided: Node | None = None

    def least_steps(self) -> float:
        graph = nx.restricted_view(self.problem.graph, [self.avoided], [])
        reach = nx.shortest_path_length(graph, self.problem.start)
        return min(reach.get(goal, math.inf) for goal in self.goals)

    def is_met_by(self, path: Path) -> bool:
        walks = all(step in self.problem.edges for step in pairwise(path))
        arrives = path[-1] in self.goals and len(path) - 1 == self.least_steps()
        return walks and arrives and self.avoided not in path


def _drawn(planner: Planner, seed: str) -> Iterator[tuple[Problem, list[Node]]]:
    """Problems, each with the other nodes that its start can reach, in a random order."""
    rng = Random(seed)
    for problem in planner.stream(planner.task.main_family, seed=seed):
        reach = distances(problem.children, problem.start)
        others = [node for node in reach if node not in (problem.start, problem.goal)]
        yield problem, rng.sample(others, len(others))


def new_goals(planner: Planner) -> Iterator[Case]:
    """Any node that the start can reach, bar the stated goal."""
    return (Case(problem, others[:1]) for problem, others in _drawn(planner, "new goal") if others)


def two_goals(planner: Planner) -> Iterator[Case]:
    """The first is the nearer. It is not on the way to the second, so the model must choose."""
    for problem, others in _drawn(planner, "two goals"):
        if len(others) < 2:
            continue
        reach = distances(problem.children, problem.start)
        near, far = sorted(others[:2], key=reach.__getitem__)
        onward = distances(problem.children, near).get(far, math.inf)
        if reach[near] < reach[far] < reach[near] + onward:
            yield Case(problem, [near, far])


def detours(planner: Planner) -> Iterator[Case]:
    """A node to avoid, which is on every shortest path, and has a way round it.

    A tree has no way round, so there the node blocks the nearer of two goals.
    """
    rng = Random("detours")
    for problem, goals, _ in two_goals(planner):
        goals = goals if nx.is_tree(problem.graph) else [problem.goal]
        path = nx.shortest_path(problem.graph, problem.start, goals[0])
        for node in rng.sample(path[1:-1], len(path[1:-1])):
            case = Case(problem, goals, node)
            if len(path) - 1 < case.least_steps() < math.inf:
                yield case
                break


def take(found: Channels, cases: Iterator[Case], n: int) -> list[Case]:
    """The first few. For a model that reads words, in the nouns that its channels know."""
    planner, rng = found.subject.model, Random("nouns")
    nouns = [planner.vocab[token].strip() for token in found.labels[:, 0]]

    def renamed(case: Case) -> Case:
        noun = dict(zip(case.problem.children, rng.sample(nouns, len(nouns)), strict=False))
        problem = with_labels(case.problem, noun)
        return Case(problem, [noun[goal] for goal in case.goals], noun.get(case.avoided))

    return [renamed(case) if planner.encoder.reads_words else case for case in islice(cases, n)]


def solve(found: Channels, cases: Sequence[Case], more: Sequence[Edit] = ()) -> list[Answer]:
    """The model's paths when it is aimed at each case's goals, with any further edits."""
    problems = [case.problem for case in cases]
    aimed = found.aim(problems, [case.goals for case in cases])
    return found.subject.model.solve(problems, edits=[*aimed, *more])


def misplaced(aimed: Sequence[Edit], directions: Tensor) -> list[Edit]:
    """A control: edits of the same length at each token, along other directions for the labels."""

    def control(edit: Edit) -> Edit:
        real = edit.value
        assert isinstance(real, Adding)

        def added(output: Tensor, chunk: Chunk) -> Tensor:
            along = F.normalize(real.change[chunk.rows] @ directions, dim=-1)
            return real(output, chunk).norm(dim=-1, keepdim=True) * along[:, None]

        return replace(edit, value=added)

    return [control(edit) for edit in aimed]


# Ways to say "avoid this node".


def _avoided_labels(found: Channels, cases: Sequence[Case]) -> Tensor:
    """By case and label: 1 at the node to avoid."""
    labels = [found.label_of(case.problem)[case.avoided] for case in cases]
    return torch.eye(len(found.labels))[labels]


def negative_goal(found: Channels, cases: Sequence[Case]) -> list[Edit]:
    """Write the node into the goal channel, with a minus sign."""
    problems, minus = [case.problem for case in cases], -_avoided_labels(found, cases)
    return [
        Edit(goal.site, Adding(goal, found.labels, problems, minus), add=True)
        for goal in found.goal_channels
    ]


def never_reached(found: Channels, cases: Sequence[Case]) -> list[Edit]:
    """After the goal is read, take the node out of all that attention writes to the path."""
    avoided = _avoided_labels(found, cases)
    path = found.subject.model.encode_prompts([case.problem for case in cases]).path

    def erasing(writer: Writer) -> Edit:
        def erased(output: Tensor, chunk: Chunk) -> Tensor:
            held = writer.read(output) * avoided[chunk.rows, None, None]
            return output - held.flatten(2) @ writer.directions.flatten(0, 1)

        return Edit(Site("attn_out", writer.site.layer, path), erased)

    first = found.goal_channels[0].site.layer
    later = [w for w in found.writers if w.site.name == "attn_out" and w.site.layer > first]
    return [erasing(writer) for writer in later]


def hidden_edges(found: Channels, cases: Sequence[Case]) -> list[Edit]:
    """Let no token of the path attend to an edge that touches the node."""
    planner = found.subject.model
    batch = planner.encode_prompts([case.problem for case in cases])
    touching = torch.zeros_like(batch.real)
    for row, case in enumerate(cases):
        touching[row] = batch[[row]].edges(lambda _, edge, case=case: case.avoided in edge)[0]
    where = batch.query[:, :, None] & touching[:, None, :]
    return [Edit(Site("pattern", layer, where), "zero") for layer in range(planner.config.layers)]


def never_marked(found: Channels, cases: Sequence[Case]) -> list[Edit]:
    """For the graphs model alone, whose layout is known: hold the node's marks at exactly zero."""
    config, avoided = found.subject.model.config, _avoided_labels(found, cases)
    marks = len(found.subject.model.trace(cases[0].problem).names) - 1  # the other is the tally
    first = MARKS * config.nodes
    kept = torch.ones(len(cases), config.width)
    kept[:, first : first + marks * config.nodes] = (1 - avoided).repeat(1, marks)

    def unmarked(stream: Tensor, chunk: Chunk) -> Tensor:
        return stream * kept[chunk.rows, None]

    return [Edit(Site("resid_post", layer), unmarked) for layer in range(config.layers)]


def program_prefers_nearer(program: Program, cases: Sequence[Case], strength: float) -> list[bool]:
    """Give a fitted program both goals, at some strength. Is its first step toward the nearer?

    Only the cases count in which the two paths part at once.
    """
    planner = program.planner
    pairs = [[with_goal(case.problem, goal) for goal in case.goals] for case in cases]
    pairs = [pair for pair in pairs if not _first_steps(pair[0]) & _first_steps(pair[1])]
    nearer, farther = ([pair[side] for pair in pairs] for side in (0, 1))
    batch = planner.encode_prompts(nearer)
    inputs = program.layout.inputs(batch)
    both = inputs.nodes.float() + program.layout.inputs(planner.encode_prompts(farther)).nodes
    nodes = torch.where(batch.part("goal")[..., None, None], strength * both, inputs.nodes)
    steps = program.machine(inputs._replace(nodes=nodes)).logits.argmax(-1).tolist()
    return [step in _first_steps(problem) for step, problem in zip(steps, nearer, strict=True)]


def _first_steps(problem: Problem) -> set[Node]:
    return set(problem.right_steps(problem.start))
