"""The third test: does the program foretell on which graphs the model fails?"""

from collections.abc import Sequence
from random import Random

import numpy as np

from helpers.stats import ROUNDS, UNDEFINED, Estimate
from helpers.studies.looped.planner import LoopedPlanner
from helpers.tasks.changes import with_goal
from helpers.tasks.problems import Edge, Problem
from program_tests.programs import FITTING, Program, Run, arms

MARK = 0.8  # the AUC that passes
MOVES = 500  # that are tried, in the search for an order of the edges


def both_goals(problems: Sequence[Problem]) -> list[Problem]:
    """Each graph twice. A model that guesses gets one of its goals right, but not both."""
    return [with_goal(p, leaf) for p in problems for leaf in p.children if not p.children[leaf]]


def both_right(planner: LoopedPlanner, problems: Sequence[Problem]) -> np.ndarray:
    posed = both_goals(problems)
    right = [path[1:2] == p.path[1:2] for p, path in zip(posed, planner.solve(posed), strict=True)]
    return np.array(right[::2]) & np.array(right[1::2])


def _points(problem: Problem, run: Run) -> int:
    """2 if the program finds the step, 1 for a lucky guess, or else 0."""
    return (run.step == problem.path[1]) * (2 - run.guessed)


def confidence(program: Program, problems: Sequence[Problem], loops: int) -> np.ndarray:
    """The program's points for each graph, over its two goals."""
    points = [_points(p, program(p, loops)) for p in both_goals(problems)]
    return np.reshape(points, (-1, 2)).sum(1)


def ordered_for(score: int, program: Program, problem: Problem, loops: int, rng: Random) -> Problem:
    """Move one edge at a time, until the program's `confidence` is `score` or we give up."""

    def distance(edges: list[Edge]) -> tuple[int, int]:
        """From the score. The sizes of the query's sets show the way while the score is flat."""
        posed = both_goals([Problem.unchecked(edges, problem.start, problem.goal)])
        runs = [program(p, loops) for p in posed]
        known = sum(len(run.sets[-1][-1]) for run in runs)
        return abs(sum(map(_points, posed, runs)) - score), -known if score > 2 else known

    order = list(problem.edges)
    best = distance(order)
    for _ in range(MOVES):
        if not best[0]:
            break
        moved = order.copy()
        moved.insert(rng.randrange(len(moved)), moved.pop(rng.randrange(len(moved))))
        if (new := distance(moved)) <= best:
            order, best = moved, new
    return Problem(order, problem.start, problem.goal)


def half_solved(planner: LoopedPlanner, n: int) -> int:
    """The length of arms on which the model gets both goals most nearly half of the time."""
    shares: dict[int, float] = {}
    for length in range(planner.loops + 1, 64):
        shares[length] = both_right(planner, arms(planner, length, max(n, FITTING), "fit")).mean()
        if shares[length] < 0.35:
            break
    return min(reversed(shares), key=lambda length: abs(shares[length] - 0.5))


def auc(scores: np.ndarray, right: np.ndarray) -> Estimate:
    """The chance that a solved graph scores above an unsolved one, with a bootstrap interval.

    >>> auc(np.array([0, 1, 1, 2]), np.array([False, False, True, True])).value
    0.875
    """
    wins = (np.sign(scores[right, None] - scores[~right]) + 1) / 2
    if not wins.size:
        return UNDEFINED._replace(n=len(scores))
    rng = np.random.default_rng(0)
    rows, columns = (rng.multinomial(k, np.full(k, 1 / k), ROUNDS) / k for k in wins.shape)
    low, high = np.percentile((rows @ wins * columns).sum(1), [2.5, 97.5])
    return Estimate(float(wins.mean()), float(low), float(high), len(scores))
