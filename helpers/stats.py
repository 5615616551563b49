"""Estimates with 95% intervals, and checks of them against a threshold."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from helpers.limits import require_memory

ROUNDS = 1000  # of the bootstrap


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    n: int

    def __str__(self) -> str:
        return f"{self.value:z.2f} [{self.low:z.2f}, {self.high:z.2f}]"


UNDEFINED = Estimate(math.nan, math.nan, math.nan, 0)


def proportion(hits: int, n: int) -> Estimate:
    """With Wilson's interval, which stays honest near 100%."""
    if not n:
        return UNDEFINED
    from scipy.stats import binomtest  # it takes most of a second, which `load` need not wait for

    low, high = binomtest(int(hits), int(n)).proportion_ci(method="wilson")
    return Estimate(float(hits / n), float(low), float(high), int(n))


def _one_a_graph(name: str, values: ArrayLike) -> np.ndarray:
    if hasattr(values, "detach"):  # a tensor: on any device, in any precision, with gradients
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values  # type: ignore[union-attr]
    array = np.asarray(values)
    array = np.asarray(array.tolist()) if array.dtype == object else array
    if array.ndim == 0 or array.size != len(array) or array.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} has shape {array.shape} and type {array.dtype}. Give one value a graph, a "
            "number or true or false: pick a column, or average over the other axes first."
        )
    return array.reshape(-1) if array.dtype == bool else array.reshape(-1).astype(float)


@lru_cache(maxsize=2)
def _resamples(n: int) -> np.ndarray:
    """How often each of `n` graphs is drawn, in each of the bootstrap's rounds."""
    rng = np.random.default_rng(0)
    return np.array(
        [np.bincount(rng.integers(n, size=n), minlength=n) for _ in range(ROUNDS)], np.uint8
    )


def estimate(values: ArrayLike, per: ArrayLike | None = None) -> Estimate:
    """The mean of one value a graph, or with `per` the ratio of two means, and its 95% interval.

    The interval is Wilson's for true and false, and otherwise from a seeded bootstrap.

    >>> str(estimate([True] * 90 + [False] * 10))
    '0.90 [0.83, 0.94]'
    """
    top = _one_a_graph("values", values)
    if top.dtype == bool and per is None:
        return proportion(top.sum(), len(top))
    bottom = np.ones(len(top)) if per is None else _one_a_graph("per", per)
    if len(bottom) != len(top):
        raise ValueError(f"Got {len(top)} values and {len(bottom)} of `per`. Give one a graph.")
    if not bottom.sum():
        return UNDEFINED
    if not np.isfinite(top + bottom).all():
        return UNDEFINED._replace(n=len(top))
    require_memory(2 * ROUNDS * len(top), "The bootstrap", "Estimate from fewer values.")
    both = np.stack([top, bottom], 1).astype(float)
    sums = np.concatenate([part @ both for part in np.split(_resamples(len(top)), 20)])
    with np.errstate(invalid="ignore", divide="ignore"):
        low, high = np.nanpercentile(sums[:, 0] / sums[:, 1], [2.5, 97.5])
    return Estimate(float(top.sum() / bottom.sum()), float(low), float(high), len(top))


@dataclass(frozen=True)
class Check:
    """A measurement that a claim needs to be at least `threshold`, or at most if `upper`."""

    name: str
    measured: Estimate
    threshold: float
    upper: bool = False
    control: Estimate = UNDEFINED
    beat_control: bool = True  # not where the claim is of what a control does too

    @property
    def margin(self) -> float:
        """1 or more if the whole interval passes, and 0.5 or more if it comes half way."""
        if not self.measured.n:
            return 0
        if self.upper:
            return self.threshold / max(self.measured.high, 1e-9)
        if self.beat_control and self.measured.low <= self.control.value:
            return 0
        return self.measured.low / self.threshold

    @property
    def criterion(self) -> str:
        bound = (
            "at most" if self.upper else "above the control and " * self.beat_control + "at least"
        )
        return f"{self.name}: {bound} {self.threshold}"


def check_record(check: Check) -> dict[str, object]:
    """A check's figures, as claims.json stores them.

    >>> check_record(Check("paths right", proportion(9, 10), 0.8))["interval"]
    [0.5958, 0.9821]
    """

    def rounded(number: float) -> float | None:
        return round(number, 4) if math.isfinite(number) else None

    return {
        "value": rounded(check.measured.value),
        "interval": [rounded(check.measured.low), rounded(check.measured.high)],
        "control": rounded(check.control.value),
        "criterion": check.criterion,
        "n": check.measured.n,
    }


def verdict(checks: list[Check]) -> str:
    """By version 1 of the rule, for copies of release 0.1's notebook. See `analysis.verdicts`."""
    passed = sum(check.margin >= 1 for check in checks)
    if passed == len(checks):
        return "supported" if checks else "not applicable"
    half_way = all(check.margin >= 0.5 for check in checks)
    return "partly" if half_way or passed > len(checks) / 2 else "refuted"


def claim_record(id: str, claim: str, checks: list[Check]) -> dict[str, object]:
    """A claim as version 1 stores it. Its own figures are those of its weakest check."""
    details = [check_record(check) for check in sorted(checks, key=lambda check: check.margin)]
    absent = {"value": None, "interval": None, "control": None, "n": 0}
    weakest = (
        details[0]
        if checks
        else absent | {"criterion": "needs a model, layer or graph not at hand"}
    )
    return {"id": id, "claim": claim, "verdict": verdict(checks), **weakest, "checks": details}
