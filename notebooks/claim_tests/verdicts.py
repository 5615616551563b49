"""From measurements to verdicts, and to the records of claims.json.

A claim has up to two tests: whether we see what the paper says, and whether the model uses it.
A test gives one or more checks, and `verdict` turns those into a word.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from helpers.analysis.pairs import NO_GAP, NoGap
from helpers.models.planner import Planner
from helpers.stats import UNDEFINED, Estimate
from helpers.tasks.sampling import NoSuchProblem

VERSION = 3  # of the tests; CHANGELOG.md says which verdicts each version changed
NOT_AT_HAND = "needs a model, layer or graph not at hand"


@dataclass(frozen=True)
class Check:
    """A measurement that a claim needs to be at least `threshold`, or at most if `upper`."""

    name: str
    measured: Estimate
    threshold: float
    upper: bool = False
    control: Estimate = UNDEFINED
    beat_control: bool = True  # not where the claim is of what a control does too
    is_share: bool = True  # shares of graphs are shown as percentages; effects and attention not

    def progress(self, value: float) -> float:
        """1 or more if `value` passes, and 0.5 or more if it comes half way from the control."""
        if not math.isfinite(value):
            return 0
        if self.upper:
            return self.threshold / max(value, 1e-9)
        floor = self.control.value if self.beat_control and self.control.value > 0 else 0
        return max(value - floor, 0) / max(self.threshold - floor, 1e-9)

    def at_worst(self) -> float:
        return self.progress(self.measured.high if self.upper else self.measured.low)

    def at_best(self) -> float:
        return self.progress(self.measured.low if self.upper else self.measured.high)

    def __str__(self) -> str:
        def shown(number: float) -> str:
            return format(number, "z.0%" if self.is_share else "z.2f")

        if not self.measured.n:
            return f"{self.name}: none"
        value, low, high = map(shown, self.measured[:3])
        needs = f"needs {'at most' if self.upper else 'at least'} {shown(self.threshold)}"
        control = f"control {shown(self.control.value)}" if self.control.n else "no control"
        return f"{self.name}: {value} [{low}, {high}] ({needs}; {control}; n = {self.measured.n:,})"

    def record(self) -> dict[str, object]:
        def rounded(number: float) -> float | None:
            return round(number, 4) if math.isfinite(number) else None

        at_least = "above the control and at least" if self.beat_control else "at least"
        return {
            "value": rounded(self.measured.value),
            "interval": [rounded(self.measured.low), rounded(self.measured.high)],
            "control": rounded(self.control.value),
            "criterion": f"{self.name}: {'at most' if self.upper else at_least} {self.threshold}",
            "n": self.measured.n,
        }


def verdict(checks: Sequence[Check]) -> str:
    """The word on which the two ends of the intervals agree, or else "inconclusive".

    So a wider interval can make a verdict inconclusive, but not reverse it.

    >>> from helpers.stats import proportion
    >>> [verdict([Check("right", proportion(0.9 * n, n), 0.8)]) for n in (10, 100)]
    ['inconclusive', 'supported']
    """

    def word(progress: Sequence[float]) -> str:
        passed = sum(share >= 1 for share in progress)
        if passed == len(progress):
            return "supported"
        return "partly" if min(progress) >= 0.5 or passed > len(progress) / 2 else "refuted"

    if not checks:
        return "not applicable"
    at_worst = word([check.at_worst() for check in checks])
    return at_worst if at_worst == word([check.at_best() for check in checks]) else "inconclusive"


Measure = Callable[[Planner, int], list[Check]]  # of a model and a number of graphs


class Known(NamedTuple):
    """A hand-built model that has what a test looks for, and one that lacks it."""

    has: str
    lacks: str
    n: int = 32


class Test(NamedTuple):
    question: str
    measure: Measure
    known: Known | None = None


class Claim(NamedTuple):
    id: str
    text: str
    layers: int  # the fewest that a model must have
    verdict: Test | None = None
    causal: Test | None = None
    model: str = "trees"
    note: str = ""  # why a verdict has no test, or what it leaves out

    @property
    def tests(self) -> dict[Test, list[str]]:
        """Each test, with the verdicts that it decides: one test may decide both."""
        given = {"verdict": self.verdict, "causal": self.causal}
        return {test: [k for k in given if given[k] is test] for test in given.values() if test}


def run(measure: Measure, planner: Planner, n: int, untrained: Planner) -> list[Check]:
    """A test's checks. If it brings no controls, they are `untrained`'s, on a quarter of `n`."""

    def attempt(model: Planner, n: int) -> list[Check]:
        try:
            return measure(model, n)
        except NoGap:  # the model ignores the change that the test makes, and so has failed it
            return [Check("logit gap", UNDEFINED, NO_GAP)]
        except NoSuchProblem:  # its graphs are too small to pose the test
            return []

    checks = attempt(planner, n)
    if all(check.control.n for check in checks):
        return checks
    controls = attempt(untrained, max(8, n // 4))
    controlled = [
        replace(check, control=control.measured)
        for check, control in zip(checks, controls, strict=False)
    ]
    return controlled + checks[len(controlled) :]  # the untrained model may give fewer checks


class Result(NamedTuple):
    claim: Claim
    checks: Mapping[Test, list[Check]]  # empty if the model is missing or too shallow

    def deciding(self, kind: str) -> list[Check]:
        """The checks behind the `verdict`, or behind `causal`."""
        return self.checks.get(getattr(self.claim, kind), [])

    @property
    def weakest(self) -> Check:
        """Of the checks behind the `verdict`, if there are any."""
        return min(self.deciding("verdict"), key=Check.at_worst)

    def record(self) -> dict[str, object]:
        """As claims.json stores it. Its own figures are those of the verdict's weakest check."""
        tests, checks = self.claim.tests, self.deciding("verdict")
        reason = NOT_AT_HAND if self.claim.verdict else self.claim.note
        absent = {"value": None, "interval": None, "control": None, "criterion": reason, "n": 0}
        return {
            "id": self.claim.id,
            "claim": self.claim.text,
            "verdict": verdict(checks),
            "causal": verdict(self.deciding("causal")),
            "version": VERSION,
            "known_answer_control": bool(tests) and all(test.known for test in tests),
            "calibrated": [kind for test in tests if test.known for kind in tests[test]],
            "note": self.claim.note,
            **(self.weakest.record() if checks else absent),
            "checks": [
                check.record() | {"question": test.question, "decides": tests[test]}
                for test, its_checks in self.checks.items()
                for check in sorted(its_checks, key=Check.at_worst)
            ],
        }


def judge(claims: Sequence[Claim], models: Mapping[str, Planner], n: int) -> dict[str, Result]:
    """Each claim's result on `n` graphs, by its id."""
    untrained = {name: planner.untrained() for name, planner in models.items()}

    def checks(test: Test, model: str) -> list[Check]:
        return run(test.measure, models[model], n, untrained[model])

    results = {}
    for claim in claims:
        at_hand = claim.model in models and models[claim.model].config.layers >= claim.layers
        found = {test: checks(test, claim.model) for test in claim.tests if at_hand}
        results[claim.id] = Result(claim, found)
    return results
