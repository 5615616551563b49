"""The claims' tests, run on models whose answers are known: hand-built and untrained ones."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pandas as pd

from helpers.analysis import backtracking, claims, verdicts
from helpers.analysis.pairs import Change, Pairs, change_edge, change_goal, population
from helpers.analysis.verdicts import BOTH, CAUSAL, VERDICT, Measure
from helpers.models.handbuilt import VARIANTS, handbuilt
from helpers.models.planner import Planner
from helpers.stats import Check

MODELS = VARIANTS | {"one step, in layer 4": {"back": (4,)}}
SAME_TESTS = {"C10": "C2"}  # C10 is the tests of C1 and C2, on another model


class KnownAnswer(NamedTuple):
    """A test, a hand-built model that has what it looks for, and one that lacks it."""

    id: str
    decides: tuple[str, ...]
    measure: Measure
    has: str
    lacks: str
    n: int = 32


def _on_pairs(change: Change, test: Callable[[Planner, Pairs], list[Check]]) -> Measure:
    return lambda planner, n: test(planner, population(planner, change, "deep", n))


KNOWN_ANSWERS = [
    KnownAnswer("C1", VERDICT, partial(backtracking.heads_attend, layers=[0]), "plain", "late"),
    KnownAnswer("C1", CAUSAL, partial(backtracking.heads_suffice, layers=[0]), "colon", "late"),
    KnownAnswer("C2", VERDICT, partial(backtracking.heads_attend, layers=[1, 2]), "plain", "gap"),
    KnownAnswer("C2", CAUSAL, partial(backtracking.heads_suffice, layers=[1, 2]), "colon", "gap"),
    KnownAnswer("C4", BOTH, _on_pairs(change_goal, claims.goal_moves_to_fork), "plain", "late"),
    KnownAnswer("C5b", CAUSAL, claims.mlp_0_ends_the_path, "plain", "late"),
    # The heads that search from the goal search from each edge too, though nothing reads that.
    KnownAnswer("C6a", VERDICT, claims.edges_attend_to_ancestors, "plain", "late"),
    KnownAnswer("C6b", VERDICT, claims.edges_hold_ancestors, "plain", "one step, in layer 4", n=80),
    KnownAnswer(
        "C8a",
        BOTH,
        _on_pairs(change_edge, claims.changed_edge_carries_effect),
        "plain",
        "neighbour",
    ),
    KnownAnswer(
        "C8b",
        BOTH,
        _on_pairs(change_edge, claims.layer_4_moves_effect),
        "one step, in layer 4",
        "plain",
    ),
]


def calibrated(id: str) -> list[str]:
    """Those of a claim's verdicts whose tests have a known answer.

    >>> calibrated("C10"), calibrated("C3")
    (['verdict', 'causal'], [])
    """
    id = SAME_TESTS.get(id, id)
    return [kind for known in KNOWN_ANSWERS if known.id == id for kind in known.decides]


def calibrate() -> pd.DataFrame:
    """A row for each test and model: the verdict `expected`, the one `found`, and its figures.

    >>> calibrate().query("expected != found")  # doctest: +SKIP
    """
    names = {name for known in KNOWN_ANSWERS for name in (known.has, known.lacks)}
    planners = {name: handbuilt(**MODELS[name]) for name in names}
    control = planners["plain"].untrained()
    planners["untrained"] = control.untrained(seed=1)  # other weights than its own control's
    rows = []
    for known in KNOWN_ANSWERS:
        answers = {known.has: "supported", known.lacks: "refuted", "untrained": "refuted"}
        for name, expected in answers.items():
            checks = verdicts.run(known.measure, planners[name], known.n, control)
            rows.append(
                {
                    "claim": known.id,
                    "decides": " and ".join(known.decides),
                    "model": name,
                    "expected": expected,
                    "found": verdicts.verdict(checks),
                    "measured": "; ".join(str(check.measured) for check in checks),
                    "n": min(check.measured.n for check in checks),
                }
            )
    return pd.DataFrame(rows)
