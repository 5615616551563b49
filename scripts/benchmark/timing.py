"""Timing rivals fairly on a machine whose speed drifts."""

import time
from collections.abc import Callable

import psutil

Figures = dict[str, float]


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def best_times(*works: Callable[[], object], rounds: int) -> list[float]:
    """Each one's fastest call. They take turns, so that all meet the same drifts in speed."""
    timed = [[_seconds(work) for work in works] for _ in range(rounds)]
    return [min(times) for times in zip(*timed, strict=True)]


def peak_gigabytes() -> float:
    """The most memory that this process has held."""
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024) / 1e9
