"""Timing rivals fairly on a machine whose speed drifts."""

from collections.abc import Callable

from helpers.training.acceleration import best_time

Figures = dict[str, float]


def best_times(*works: Callable[[], object], rounds: int = 6, repeats: int = 2) -> list[float]:
    """Each one's fastest call. They take turns, so that all meet the same drifts in speed."""
    timed = [[best_time(work, repeats) for work in works] for _ in range(rounds)]
    return [min(times) for times in zip(*timed, strict=True)]
