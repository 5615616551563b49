"""From measurements to verdicts: version 2 of the rule, and the records that store its results.

A claim gets two verdicts. `verdict` is on what the paper says or shows, and `causal` on whether the
model uses it. Version 1, which gave one verdict and had no "inconclusive", is in `helpers.stats`.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from helpers.analysis.pairs import MIN_GAP, NoGap
from helpers.models.planner import Planner
from helpers.stats import UNDEFINED, Check, check_record
from helpers.tasks.sampling import NoSuchProblem

VERSION = 2
VERDICT, CAUSAL, BOTH, NEITHER = ("verdict",), ("causal",), ("verdict", "causal"), ()
NOT_AT_HAND = "needs a model, layer or graph not at hand"
Measure = Callable[[Planner, int], list[Check]]  # of a model and a number of graphs


def _progress(check: Check, value: float) -> float:
    """1 or more if `value` passes, and 0.5 or more if it comes half way from the control."""
    if not math.isfinite(value):
        return 0
    if check.upper:
        return check.threshold / max(value, 1e-9)
    floor = check.control.value if check.beat_control and check.control.value > 0 else 0
    if value <= floor:
        return 0
    return (value - floor) / max(check.threshold - floor, 1e-9)


def _worst(check: Check) -> float:
    return _progress(check, check.measured.high if check.upper else check.measured.low)


def _best(check: Check) -> float:
    return _progress(check, check.measured.low if check.upper else check.measured.high)


def _word(progress: Sequence[float]) -> str:
    passed = sum(share >= 1 for share in progress)
    if passed == len(progress):
        return "supported"
    return "partly" if min(progress) >= 0.5 or passed > len(progress) / 2 else "refuted"


def verdict(checks: Sequence[Check]) -> str:
    """The verdict on which the two ends of the intervals agree, or else "inconclusive".

    It is "supported" if every check passes, "partly" if all come half way or most pass, and
    otherwise "refuted". So a wider interval can make a verdict inconclusive, but not reverse it.

    >>> from helpers.stats import proportion
    >>> [verdict([Check("right", proportion(0.9 * n, n), 0.8)]) for n in (10, 100)]
    ['inconclusive', 'supported']
    """
    if not checks:
        return "not applicable"
    at_worst = _word([_worst(check) for check in checks])
    at_best = _word([_best(check) for check in checks])
    return at_worst if at_worst == at_best else "inconclusive"


def _run(measure: Measure, planner: Planner, n: int) -> list[Check]:
    try:
        return measure(planner, n)
    except NoGap:  # the model ignores the change that the test makes, and so has failed it
        return [Check("logit gap", UNDEFINED, MIN_GAP)]
    except NoSuchProblem:  # its graphs are too small to pose the test
        return []


def run(measure: Measure, planner: Planner, n: int, untrained: Planner) -> list[Check]:
    """A test's checks. If it brings no controls, they are `untrained`'s, on a quarter of `n`.

    >>> from helpers.analysis.claims import solves_backward_order
    >>> planner = helpers.load("trees")
    >>> run(solves_backward_order, planner, 8, planner.untrained())[0].control.value
    0.0
    """
    checks = _run(measure, planner, n)
    if all(check.control.n for check in checks):
        return checks
    controls = _run(measure, untrained, max(8, n // 4))
    controlled = [
        replace(check, control=control.measured)
        for check, control in zip(checks, controls, strict=False)
    ]
    return controlled + checks[len(controlled) :]  # the untrained model may give fewer checks


class Test(NamedTuple):
    """A question about a claim, which verdicts it decides, and the function that answers it."""

    question: str
    decides: tuple[str, ...]  # VERDICT, CAUSAL, BOTH or NEITHER
    measure: Measure


class Claim(NamedTuple):
    """One of the paper's claims, with each test and the checks that it gave.

    >>> Claim("C0", "It plans.", [], note="Too vague to test.").record()["causal"]
    'not applicable'
    """

    id: str
    text: str
    results: Sequence[tuple[Test, list[Check]]]
    note: str = ""  # why a verdict has no test
    calibrated: Collection[str] = ()  # the verdicts whose tests have a known-answer control

    def deciding(self, kind: str) -> list[Check]:
        """The checks behind the `verdict`, or behind `causal`."""
        return [check for test, checks in self.results if kind in test.decides for check in checks]

    def weakest(self, kind: str) -> dict[str, object]:
        """The figures of the check that comes least far toward passing, or why there is none."""
        if checks := self.deciding(kind):
            return check_record(min(checks, key=_worst))
        was_run = any(checks for _, checks in self.results)
        reason = self.note if was_run and self.note else NOT_AT_HAND
        return {"value": None, "interval": None, "control": None, "criterion": reason, "n": 0}

    def record(self) -> dict[str, object]:
        """As claims.json stores it. Its own figures are those of the verdict's weakest check."""
        tested = {kind for test, _ in self.results for kind in test.decides}
        return {
            "id": self.id,
            "claim": self.text,
            "verdict": verdict(self.deciding("verdict")),
            "causal": verdict(self.deciding("causal")),
            "version": VERSION,
            "known_answer_control": bool(tested) and tested <= set(self.calibrated),
            "calibrated": [kind for kind in BOTH if kind in self.calibrated],
            "note": self.note,
            **self.weakest("verdict"),
            "checks": [
                check_record(check) | {"question": test.question, "decides": list(test.decides)}
                for test, checks in self.results
                for check in sorted(checks, key=_worst)
            ],
        }


def sweep_columns(records: Sequence[Mapping[str, object]]) -> dict[str, object]:
    """The claims of a claims.json, as columns of a sweep's row. Version 1 stored no version.

    >>> sweep_columns([{"id": "C1", "verdict": "partly"}])
    {'C1': 'partly', 'claims_version': 1}
    """
    columns = {f"{claim['id']}": claim["verdict"] for claim in records}
    columns |= {f"causal {claim['id']}": claim["causal"] for claim in records if "causal" in claim}
    return columns | {"claims_version": records[0].get("version", 1) if records else VERSION}


def versions(table: pd.DataFrame) -> pd.Series:
    """Which version of the tests judged each row of a sweep's table.

    >>> versions(pd.DataFrame({"claims_version": [None, 2]})).tolist()
    [1, 2]
    """
    return table.reindex(columns=["claims_version"])["claims_version"].fillna(1).astype(int)
