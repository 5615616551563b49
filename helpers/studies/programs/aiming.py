"""Finding where a model keeps its goal, and writing another goal there.

A goal channel is one that attention fills with the stated goal, at the tokens after it. To re-aim
the model, we subtract that channel's direction for the stated goal, and add those for the new ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers.analysis.sites import Aim, Edit, Site
from helpers.inputs.formats import GOAL, PARTS
from helpers.inputs.goals import read_goals
from helpers.interop.reference import Chunk
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.studies.programs.renaming import Directions
from helpers.tasks.problems import Node, Problem, distances

if TYPE_CHECKING:
    from helpers.studies.programs.channels import Channels

LEAST = 0.25  # of the stated goal in a variable, where a typical member of its set is 1


@dataclass(frozen=True)
class GoalChannel:
    """The variables of one layer's attention that hold the goal."""

    site: Site
    names: list[str]
    directions: Directions
    amounts: dict[int, Float[Tensor, " channel"]]  # of the goal in each, by the kind of token

    def __repr__(self) -> str:
        return ", ".join(self.names)


def kinds(batch: Batch, labels: Tensor) -> Int[Tensor, "row pos"]:
    """A number for each kind of token after the goal, such as the colon or a step. Otherwise 0."""
    token = torch.where(torch.isin(batch.tokens, labels), -1, batch.tokens)  # all nodes are alike
    after_goal = batch.part("goal").cumsum(1).bool() & (batch.part_index > GOAL)
    return (len(PARTS) * (token + 1) + batch.part_index) * after_goal


def change(
    channels: "Channels", problems: Sequence[Problem], goals: Sequence[Sequence[Node]]
) -> Float[Tensor, "row label"]:
    """1 for each new goal, less 1 for the stated one."""
    moved = torch.zeros(len(problems), len(channels.labels))
    for row, problem, own in zip(moved, problems, goals, strict=True):
        label = channels.label_of(problem)
        row[[label[goal] for goal in own]] = 1
        row[label[problem.goal]] -= 1
    return moved


@dataclass(frozen=True, eq=False)
class Adding:
    """An edit's function, which adds so much of each label to a goal channel."""

    channel: GoalChannel
    labels: Tensor
    problems: list[Problem]
    change: Float[Tensor, "row label"]

    def __call__(self, output: Tensor, chunk: Chunk) -> Tensor:
        rows = chunk.rows.tolist()
        if [self.problems[row] for row in rows if row < len(self.problems)] != chunk.batch.problems:
            raise ValueError(
                "These edits were aimed for other problems, or for these in another order. Call "
                "`aim` on the problems that you run."
            )
        kind = kinds(chunk.batch, self.labels)[:, chunk.window]
        amounts = torch.zeros(*kind.shape, len(self.channel.names))
        for each, amount in self.channel.amounts.items():
            amounts[kind == each] = amount
        vectors = torch.einsum("rl,clw->rcw", self.change[chunk.rows], self.channel.directions)
        return amounts @ vectors


def _aims(
    channels: "Channels",
    found: Sequence[GoalChannel],
    problems: list[Problem],
    goals: list[list[Node]],
) -> list[Edit]:
    moved = change(channels, problems, goals)
    return [
        Aim(each.site, Adding(each, channels.labels, problems, moved), add=True, goals=goals)
        for each in found
    ]


def _planner(channels: "Channels") -> Planner:
    if not isinstance(channels.subject.model, Planner):
        raise ValueError(
            "Only a planner has a goal to replace. Call `helpers.channels(planner)` without "
            "tokens, or use `write` to set a channel of your choice."
        )
    return channels.subject.model


def edits(channels: "Channels", posed: Any, goals: Any) -> list[Edit]:
    planner = _planner(channels)
    problems = planner.check_all(posed.problems if isinstance(posed, Batch) else posed)
    goals = read_goals(problems, goals, is_one=isinstance(posed, str | Problem))
    channels.checked(problems)
    if not channels.goal_channels:
        raise ValueError(
            "No head of this model copies the stated goal to the path, so it has no goal channel "
            "to write in. It may be untrained, or find its goal some other way: see `table`."
        )
    return _aims(channels, channels.goal_channels, problems, goals)


def find(channels: "Channels") -> list[GoalChannel]:
    """A layer at a time: re-aim some prompts, and look for a head that still brings the old goal.

    So a head that reads the goal's token is found, and one that only passes a goal on is not.
    """
    planner, rng = _planner(channels), Random(0)
    problems, goals, paths = [], [], []
    assert isinstance(channels.subject.prompts, Batch)
    for problem in channels.subject.prompts.problems:
        # With the stated goal off the new path, nothing else should hold it.
        reachable = distances(problem.children, problem.start)
        others = [Problem.unchecked(problem.edges, problem.start, node) for node in reachable]
        others = [other for other in others if problem.goal not in other.path and other.path[1:]]
        if others:
            other = rng.choice(others)
            problems.append(problem)
            goals.append([other.goal])
            paths.append(other.path)
    batch = planner.encode(problems, paths)
    kind = kinds(batch, channels.labels)
    stated = torch.tensor([channels.label_of(problem)[problem.goal] for problem in problems])

    found: list[GoalChannel] = []
    written = channels.written(batch)
    for index, writer in enumerate(channels.writers):
        if writer.site.name != "attn_out":
            continue
        held = written[index][torch.arange(len(batch)), :, :, stated]
        amounts = {k: held[kind == k].mean(0) for k in kind[kind > 0].unique().tolist()}
        holds_goal = torch.stack([*amounts.values()]).abs().amax(0) > LEAST
        if holds_goal.any():
            names = [p.name for p, holds in zip(writer.parts, holds_goal, strict=True) if holds]
            amounts = {k: amount[holds_goal] for k, amount in amounts.items()}
            found.append(GoalChannel(writer.site, names, writer.directions[holds_goal], amounts))
            written = channels.written(batch, _aims(channels, found, problems, goals))
    return found
