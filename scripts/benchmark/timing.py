"""Timing rivals fairly on a machine whose speed drifts."""

import time
from collections.abc import Callable

Figures = dict[str, float]


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def best_times(*works: Callable[[], object], rounds: int) -> list[float]:
    """Each one's fastest call. They take turns, so that all meet the same drifts in speed."""
    timed = [[_seconds(work) for work in works] for _ in range(rounds)]
    return [min(times) for times in zip(*timed, strict=True)]
