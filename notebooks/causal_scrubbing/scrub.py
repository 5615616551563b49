"""Writing donors' outputs into a tree, and judging a hypothesis by what the model then does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from causal_scrubbing.hypotheses import Clause, Hypothesis
from causal_scrubbing.trees import draw_donors, other_goal
from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.stats import UNDEFINED, Estimate, estimate
from helpers.tasks.problems import Problem

TOLERANCE = 0.1  # the largest error that is accepted; a coin toss has about 0.5
LEAST_SPAN = 0.5  # if the goal changes the chance of the right step by less, nothing is judged
OWN, COIN = "own outputs", "coin toss"  # the two controls that every result holds
Chances = Float[Tensor, " tree"]


@dataclass(frozen=True)
class Scrubbing:
    """Each tree's chance of the right step. At depth k, layers 0 to k were written."""

    baseline: Chances  # given the other goal, with nothing written
    intact: Chances
    chances: dict[str, Float[Tensor, "tree depth"]]  # by hypothesis, and for OWN and COIN

    def only(self, trees: Bool[Tensor, " tree"]) -> "Scrubbing":
        chances = {name: chance[trees] for name, chance in self.chances.items()}
        return Scrubbing(self.baseline[trees], self.intact[trees], chances)

    def _scaled(self, change: Chances) -> Estimate:
        """As a share of what the goal changes: undefined if the model hardly follows the goal."""
        span = self.intact - self.baseline
        return estimate(change, per=span) if span.mean() >= LEAST_SPAN else UNDEFINED

    def scores(self, name: str) -> list[Estimate]:
        """At each depth: 0 for the baseline, and 1 for the intact model."""
        return [self._scaled(chance - self.baseline) for chance in self.chances[name].T]

    def errors(self, name: str) -> list[Estimate]:
        """At each depth, the distance from what the tree's own outputs do, on the scores' scale.

        It is taken tree by tree, so that too much on one cannot make up for too little on another.
        """
        return [self._scaled(gap.abs()) for gap in (self.chances[name] - self.chances[OWN]).T]

    def verdict(self, name: str) -> str:
        """By the errors' 95% intervals: all within TOLERANCE, or one wholly beyond it."""
        errors = self.errors(name)
        if not errors[0].n:
            return "not applicable"
        if any(error.low > TOLERANCE for error in errors):
            return "rejected"
        return "accepted" if all(error.high <= TOLERANCE for error in errors) else "inconclusive"

    def verdicts(self) -> pd.DataFrame:
        """For each hypothesis, the verdict and what it rests on, as text."""
        rows = {
            name: {
                "score, all layers written": str(self.scores(name)[-1]),
                "largest error": str(max(self.errors(name))),
                "verdict": self.verdict(name),
                "trees": len(self.intact),
            }
            for name in self.chances
            if name != OWN
        }
        return pd.DataFrame(rows).T


def scrub(
    planner: Planner, problems: Sequence[Problem], hypotheses: Mapping[str, Hypothesis]
) -> Scrubbing:
    """Test hypotheses, by name, on trees whose root has two children."""
    layers = range(planner.config.layers)
    _check(hypotheses, len(layers))
    batch = planner.encode_prompts(problems)
    misled = planner.encode_prompts([other_goal(problem) for problem in batch.problems])
    right = batch.step_ids([problem.path[1] for problem in batch.problems])

    def chance(prompts: Batch, outputs: Sequence[Tensor] = ()) -> Chances:
        """With these attention outputs at the fork, from layer 0 up."""
        edits = [Edit(Site("attn_out", k, prompts.path), x) for k, x in enumerate(outputs)]
        return intervene(planner, prompts, edits).softmax(-1)[torch.arange(len(right)), right]

    @cache
    def donated(layer: int, clause: Clause) -> Float[Tensor, "tree width"]:
        donors = planner.encode_prompts(draw_donors(batch.problems, clause, seed=layer))
        # Whole prompts are run only up to this layer, and nothing of them is kept for later calls.
        return activations(planner, donors, "attn_out", layer)[:, donors.answer].clone()

    @cache  # hypotheses that begin alike share their runs
    def scrubbed(*clauses: Clause) -> Chances:
        return chance(misled, [donated(layer, clause) for layer, clause in enumerate(clauses)])

    own = activations(planner, batch, "attn_out", at=batch.answer).unbind(1)
    chances = {OWN: torch.stack([chance(misled, own[: k + 1]) for k in layers], 1)}
    for name, clauses in hypotheses.items():
        chances[name] = torch.stack([scrubbed(*clauses[: k + 1]) for k in layers], 1)
    chances[COIN] = torch.full_like(chances[OWN], 0.5)
    return Scrubbing(baseline=chance(misled), intact=chance(batch), chances=chances)


def _check(hypotheses: Mapping[str, Hypothesis], layers: int) -> None:
    for name, clauses in hypotheses.items():
        if name in (OWN, COIN):
            raise ValueError(f"{name!r} is the name of a control. Give the hypothesis another.")
        if len(clauses) != layers or not all(isinstance(clause, Clause) for clause in clauses):
            raise ValueError(
                f"The hypothesis {name!r} needs a Clause for each of the model's {layers} layers. "
                "Give NOTHING for a layer that does not matter."
            )
