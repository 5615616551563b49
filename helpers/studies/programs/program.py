"""A model's program, as `decompile` gives it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from helpers.inputs.arguments import choose
from helpers.inputs.limits import require_memory
from helpers.inputs.posed import Posed
from helpers.models.planner import Planner
from helpers.studies.programs.channels import Channels, channels
from helpers.studies.programs.machine import SHARP, Head, Machine, Trace
from helpers.studies.programs.naming import Name
from helpers.studies.programs.prompts import Layout
from helpers.studies.programs.source import write_source
from helpers.tasks.problems import Answer, Edge, Node, Problem


class Program:
    """It prints as its `source`. Only `channels` and `tests` run the model that it came from."""

    def __init__(
        self, planner: Planner, machine: Machine, names: Sequence[Name], steps: int
    ) -> None:
        self.planner = planner
        self.machine = machine.requires_grad_(False)
        self.names = names
        self.fitted_for = steps
        self.fitted_to = planner.checksum()
        self.layout = Layout.of(planner)
        self.source = write_source(machine, self.layout, names)

    def __repr__(self) -> str:
        return self.source

    @property
    def variables(self) -> list[str]:
        return [each.name for each in self.names]

    @cached_property
    def terms(self) -> pd.DataFrame:
        """Each term of matching or copying. A `copy` writes `mine` from `theirs`.

        A `size` scores a token by how many nodes `theirs` holds; or, if `theirs` is a role, it
        scores those tokens by how many `mine` holds.
        """
        names, roles = self.variables, self.layout.roles
        rows: list[tuple[object, ...]] = []
        for index, layer in enumerate(self.machine.layers):
            for head, theirs, mine in layer.match.nonzero().tolist():
                weight = SHARP * layer.match[head, theirs, mine]
                rows.append((index, head, "match", names[mine], names[theirs], float(weight)))
            for head, theirs in layer.size.nonzero().tolist():
                weight = SHARP * layer.size[head, theirs]
                rows.append((index, head, "size", "", names[theirs], float(weight)))
            for head, mine, role in layer.by_size.nonzero().tolist():
                weight = SHARP * layer.by_size[head, mine, role]
                rows.append((index, head, "size", names[mine], roles[role], float(weight)))
            for new, old in layer.copy.nonzero().tolist():
                written, weight = names[layer.copy.shape[1] + new], layer.copy[new, old]
                rows.append((index, layer.writers[new], "copy", written, names[old], float(weight)))
        for own, other in self.machine.stop.nonzero().tolist():
            weight = SHARP * self.machine.stop[own, other]
            rows.append(
                (len(self.machine.layers), 0, "stop", names[own], names[other], float(weight))
            )
        table = pd.DataFrame(rows, columns=["layer", "head", "kind", "mine", "theirs", "weight"])
        largest_first = table.round(2).sort_values("weight", key=abs, ascending=False)
        return largest_first.sort_values(["layer", "head"], kind="stable", ignore_index=True)

    @property
    def step(self) -> Callable[[Sequence[Edge], Node, Node], Node]:
        """The function that `source` defines."""
        defined: dict[str, Any] = {}
        exec(self.source, defined)  # made here from numbers and our own names, and nothing else
        return defined["step"]

    def solve(self, posed: Posed | Iterable[Posed]) -> list[Answer]:
        """Whole paths, from the printed program. One that does not stop ends in `None`."""
        step, answers = self.step, []
        for problem in self.planner.check_all(posed):
            path = [problem.start]
            while (node := step(problem.edges, problem.goal, path[-1])) is not None:
                if len(path) == len(problem.children):
                    path.append(None)
                    break
                path.append(node)
            answers.append(Answer(path, problem))
        return answers

    def traces(self, problems: Sequence[Problem], off: Collection[Head] = ()) -> Iterator[Trace]:
        """A few dozen problems at a time, lined up as `planner.encode_prompts` has them."""
        strengths = torch.ones(1, self.planner.config.layers, self.planner.config.heads)
        for layer, head in off:
            strengths[0, layer, head] = 0
        for _, part in self.planner.encode_prompts(problems).chunks():
            yield self.machine(self.layout.inputs(part), strengths if off else None)

    def patterns(
        self, posed: Posed | Iterable[Posed]
    ) -> Float[Tensor, "problem layer head query key"]:
        """The attention that it predicts, over the tokens of `planner.encode_prompts`."""
        problems, config = self.planner.check_all(posed), self.planner.config
        real = self.planner.encode_prompts(problems).real
        size = 8 * real.numel() * real.shape[1] * config.layers * config.heads
        require_memory(size, "These patterns", "Give fewer problems at a time.")
        parts = [torch.stack(trace.log_patterns, 1).exp() for trace in self.traces(problems)]
        return torch.cat(parts).mul_(real[:, None, None, :, None])

    def margins(
        self, posed: Posed | Iterable[Posed], off: Collection[Head] = ()
    ) -> Float[Tensor, " problem"]:
        """By how much the right first step leads all others, with some `(layer, head)`s off.

        As in the model, such a head gives its mean over the problems and the nodes.
        """
        problems, config = self.planner.check_all(posed), self.planner.config
        for layer, head in off:
            choose("layer", layer, range(config.layers))
            choose("head", head, range(config.heads))
        logits = torch.cat(
            [trace.logits for trace in self.traces(problems, [(n, head) for n, head in off])]
        )
        return margins(logits, self.planner, problems)

    @cached_property
    def channels(self) -> Channels:
        return channels(self.planner)

    @cached_property
    def tests(self) -> pd.DataFrame:
        """Five tests on fresh problems, with two controls. It fits one, so it takes a minute."""
        from helpers.studies.programs import evidence

        return evidence.tests(self)


def margins(
    logits: Float[Tensor, "problem label_and_stop"], planner: Planner, problems: Sequence[Problem]
) -> Tensor:
    """The best right answer's logit less the best wrong one's."""
    right = torch.zeros(logits.shape, dtype=torch.bool)
    for row, problem in zip(right, problems, strict=True):
        label = planner.encoder.numbering(problem)  # type: ignore[attr-defined]
        row[[label[node] for node in problem.right_steps(problem.start)] or -1] = True
    return logits.masked_fill(~right, -torch.inf).amax(1) - logits.masked_fill(
        right, -torch.inf
    ).amax(1)
