"""The tests, tried on models whose answer is known: hand-built ones, and an untrained one."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import pandas as pd

from helpers.models.planner import Planner
from helpers.studies.handbuilt.variants import VARIANTS, handbuilt

from .verdicts import Claim, run, verdict

OPTIONS: dict[str, dict[str, Any]] = {
    **VARIANTS,
    "layer 4 only": {"back": (4,)},
    "stops in MLP 3": {"copy": 3, "back": (4,)},  # the MLP of `copy` is the one that ends a path
}


@cache
def known_model(name: str) -> Planner:
    if name == "untrained":
        return known_model("plain").untrained(seed=1)  # other weights than its control's
    return handbuilt(**OPTIONS[name])


def calibrate(claims: Iterable[Claim]) -> pd.DataFrame:
    """A row for each test and model, with the verdict `expected` and the one `found`."""
    control, rows = known_model("plain").untrained(), []
    for claim in claims:
        for test, decides in claim.tests.items():
            if not test.known or claim.model != "trees":  # the hand-built models take only trees
                continue
            (has, lacks, n), measure = test.known, cache(test.measure)  # one control for all three
            for name, expected in {
                has: "supported",
                lacks: "refuted",
                "untrained": "refuted",
            }.items():
                checks = run(measure, known_model(name), n, control)
                rows.append(
                    {
                        "claim": claim.id,
                        "decides": " and ".join(decides),
                        "model": name,
                        "expected": expected,
                        "found": verdict(checks),
                        "measured": "; ".join(str(check.measured) for check in checks),
                        "n": min(check.measured.n for check in checks),
                    }
                )
    return pd.DataFrame(rows)
