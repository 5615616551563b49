"""Estimates with 95% intervals."""

import math
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from helpers.inputs.limits import require_memory

ROUNDS = 1000  # of the bootstrap
Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    n: int

    def __str__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        """As in `f"{share:.0%}"`, which gives `77% [70%, 82%]`."""
        value, low, high = (format(number, spec or "z.2f") for number in self[:3])
        return f"{value} [{low}, {high}]"


UNDEFINED = Estimate(math.nan, math.nan, math.nan, 0)


def proportion(hits: int, n: int) -> Estimate:
    """With Wilson's interval, which stays honest near 100%."""
    if not n:
        return UNDEFINED
    hits, n = int(hits), int(n)
    centre = (hits + Z**2 / 2) / (n + Z**2)
    spread = Z * math.sqrt(hits * (n - hits) / n + Z**2 / 4) / (n + Z**2)
    return Estimate(
        hits / n, centre - spread if hits else 0.0, centre + spread if hits < n else 1.0, n
    )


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


@lru_cache(maxsize=16)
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
