"""Is a program this model's? Five tests, on problems that it was not fitted on.

Fitting aims at the attention and the channels, so those two tests show only that the fit holds for
new problems. It never sees the model with its attention replaced, or with a head off. But it does
see heads at a quarter to three quarters of their strength, so the last test only goes further.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from helpers.analysis.interventions import Edit, Site, intervene
from helpers.stats import UNDEFINED, Estimate, estimate
from helpers.studies.programs import decompiler, fitting, observing, renaming, stored
from helpers.studies.programs.machine import Head
from helpers.studies.programs.program import Program, margins
from helpers.tasks.forks import chance
from helpers.tasks.problems import Problem

PATHS, FORKS = 1000, 500  # problems for the first test, and for the others
FEWEST = 20  # failures with a head off, for that head to count
TARGETS = {  # for a model of trees, and for any other
    "whole paths": (0.995, 0.99),
    "attention shared, in the worst layer": (0.8, 0.75),
    "the model under its attention": (0.99, 0.97),
    "variables against channels (R squared)": (0.9, 0.85),
    "tells the failures with a head off (AUC)": (0.8, 0.75),
}


class Exam:
    """Fresh problems, and what one model does on them. Any program of its shape can sit it."""

    @torch.no_grad()
    def __init__(self, program: Program, paths: int = PATHS, forks: int = FORKS) -> None:
        self.planner = planner = program.planner
        if planner.checksum() != program.fitted_to:
            raise ValueError("The model has changed since it was decompiled. Decompile it again.")
        self.paths = observing.draw(planner, paths, "test")
        self.forks = observing.at_forks(planner, forks, "test")
        self.model = observing.observe(program.channels, program.layout, self.forks)
        self.writers = [shape.heads for shape in fitting.shapes(program.channels)]
        self.survived: dict[Head, Tensor] = {}
        for layer, head in product(range(planner.config.layers), range(planner.config.heads)):
            right = self._is_right(self.forks, [Edit(Site("z", layer, head=head), "mean")])
            # At chance, which problems it fails is luck, and no program could tell.
            if (~right).sum() >= FEWEST and estimate(right).low > chance(self.forks):
                self.survived[layer, head] = right

    def _is_right(self, problems: Sequence[Problem], edits: Sequence[Edit]) -> Tensor:
        logits = intervene(self.planner, self.planner.encode_prompts(problems), edits)
        return margins(logits[:, observing.answer_ids(self.planner)], self.planner, problems) > 0

    def whole_paths(self, program: Program) -> Estimate:
        return estimate([answer.fault is None for answer in program.solve(self.paths)])

    def attention(self, program: Program) -> list[Estimate]:
        """By layer, at the token that chooses: the sum of the smaller of the two weights."""
        ours = torch.cat(
            [torch.stack(t.log_patterns, 1)[..., -1, :] for t in program.traces(self.forks)]
        )
        theirs = torch.stack([patterns[:, :, -1].float() for patterns in self.model.patterns], 1)
        shared = torch.minimum(ours.exp(), theirs).sum(-1).mean(-1)
        return [estimate(layer) for layer in shared.unbind(1)]

    def under_its_attention(self, program: Program) -> Estimate:
        """First steps, when every token in every layer must attend as the program says."""
        right = []
        for some in (self.forks[first : first + 100] for first in range(0, len(self.forks), 100)):
            by_layer = enumerate(program.patterns(some).unbind(1))
            right.append(self._is_right(some, [Edit(Site("pattern", n), x) for n, x in by_layer]))
        return estimate(torch.cat(right))

    def variables(self, program: Program) -> Estimate:
        """At the token that chooses, the share of the heads' channels that their variables give."""
        ours = torch.cat([trace.variables[:, :, -1] for trace in program.traces(self.forks)], 1)
        written_by, missed, total = program.machine.written_by(), [], []
        for layer, heads in enumerate(self.writers):
            for head, channel in zip(heads, self.model.copied[layer][:, -1].unbind(1), strict=True):
                own = ours[[n for n, writer in enumerate(written_by) if writer == (layer, head)]]
                x = (own - own.mean(-1, keepdim=True)).flatten(1)
                y = channel.float() - channel.float().mean(-1, keepdim=True)
                fit = renaming.solve(x @ x.T, x @ y.reshape(-1, 1)).T @ x if len(x) else 0 * y
                missed.append((y - fit.view_as(y)).square().sum(1))
                total.append(y.square().sum(1))
        return estimate(
            torch.stack(total).sum(0) - torch.stack(missed).sum(0), per=torch.stack(total).sum(0)
        )

    def failures(self, program: Program) -> dict[Head, Tensor]:
        """For each head that counts, and each failure and success: is the failure ranked lower?"""
        ranked = {}
        for head, right in self.survived.items():
            lead = program.margins(self.forks, [head])
            ranked[head] = ((lead[:, None] - lead).sign() + 1) / 2 * (right[:, None] & ~right)
        return ranked

    def with_heads_off(self, program: Program) -> dict[str, list[Estimate]]:
        """For each head that counts: how often the model is right without it, and the program."""
        rates = {}
        for (layer, head), right in self.survived.items():
            lead = program.margins(self.forks, [(layer, head)])
            rates[f"{layer}.{head}"] = [estimate(right), estimate(lead > 0)]
        return rates

    def auc(self, program: Program) -> Estimate:
        """The mean over the heads, with a bootstrap over the problems."""
        if not self.survived:
            return UNDEFINED
        n, by_head = len(self.forks), []
        drawn = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), 500)
        counts = torch.cat([torch.ones(1, n), torch.from_numpy(drawn).float()])
        for head, ranked in self.failures(program).items():
            right = self.survived[head].float()
            by_head.append(
                ((counts @ ranked) * counts).sum(1) / (counts @ right) / (counts @ (1 - right))
            )
        value, *resampled = torch.stack(by_head).mean(0).tolist()
        return Estimate(value, *np.nanpercentile(resampled, [2.5, 97.5]).tolist(), n)  # type: ignore[call-arg, misc]

    @torch.no_grad()
    def scores(self, program: Program) -> list[Estimate]:
        """In the order of `TARGETS`."""
        return [
            self.whole_paths(program),
            min(self.attention(program)),
            self.under_its_attention(program),
            self.variables(program),
            self.auc(program),
        ]


def table(task: str, scores: dict[str, list[Estimate]]) -> pd.DataFrame:
    """A test is passed if the program's estimate reaches the target."""
    targets = [of_trees if task == "trees" else other for of_trees, other in TARGETS.values()]
    passed = [
        score.value >= target for score, target in zip(scores["program"], targets, strict=True)
    ]
    return pd.DataFrame(
        {"target": targets, **scores, "passed": passed},
        pd.Index(TARGETS, name="test"),
    )


def controls(program: Program, exam: Exam) -> dict[str, list[Estimate]]:
    """The second is undefined unless a model of this shape has a stored program."""
    planner, steps = program.planner, max(1, program.fitted_for // 2)
    alone = decompiler.fitted(
        planner, program.channels, len(program.terms), steps, control_for=program
    )
    other = stored.of_another_model(planner)
    return {
        "fitted to the answers alone": exam.scores(alone),
        "from another seed": exam.scores(other) if other else [UNDEFINED] * len(TARGETS),
    }


def tests(program: Program) -> pd.DataFrame:
    exam = Exam(program)
    return table(
        program.planner.task.name, {"program": exam.scores(program)} | controls(program, exam)
    )
