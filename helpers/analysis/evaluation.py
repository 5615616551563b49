"""Whole-path accuracy on the fixed evaluation sets, beside what simple rules score."""

from collections.abc import Callable, Sequence
from math import comb

import pandas as pd

from helpers import files
from helpers.models.planner import Planner
from helpers.stats import proportion
from helpers.tasks.evaluation_sets import Sets
from helpers.tasks.problems import Path, Problem, distances
from helpers.tasks.sampling import ORDERS

# Each rule scores a child by the distances to the nodes that it leads to.
RULES: dict[str, Callable[[list[int]], int]] = {
    "random walk": lambda below: 0,
    "deeper branch": max,
    "larger subtree": len,
}


def rule_score(problem: Problem, rule: str, path: Path | None = None) -> float:
    """The chance that a rule, breaking ties at random and never revisiting, is right.

    It is told when to stop, which flatters it.
    """
    path = path or [problem.start]
    if path[-1] == problem.goal:
        return 1.0
    best = [child for child in problem.children[path[-1]] if child not in path]
    if len(best) > 1:
        ahead = {n: [c for c in below if c not in path] for n, below in problem.children.items()}
        scores = {child: RULES[rule](list(distances(ahead, child).values())) for child in best}
        best = [child for child in best if scores[child] == max(scores.values())]
    right = [child for child in best if child in problem.right_steps(path[-1])]
    return sum(rule_score(problem, rule, [*path, child]) for child in right) / len(best)


def _sets(planner: Planner, n: int, seed: int) -> Sets:
    for family in planner.task.families:
        for order in ORDERS:
            yield family, order, planner.sample(family, n, order=order, seed=seed)
    for sets in planner.task.extra_sets:
        yield from sets(planner, n)


def evaluate(planner: Planner, n: int, seed: int = 0) -> pd.DataFrame:
    """Counts of problems and of right paths, by set, edge order and path length."""
    rows = []
    for name, order, problems in _sets(planner, n, seed):
        rules = RULES if order == "shuffled" and name in planner.task.families else ()
        for problem, path in zip(problems, planner.solve(problems), strict=True):
            key = {"set": name, "order": order, "length": len(problem.path) - 1}
            scores = {rule: rule_score(problem, rule) for rule in rules}
            rows.append(key | {"n": 1, "right": int(problem.is_shortest(path))} | scores)
    groups = pd.DataFrame(rows).groupby(["set", "order", "length"], sort=False)
    return groups.sum(min_count=1).reset_index()


def stored_evaluation(planner: Planner, n: int) -> pd.DataFrame:
    """The evaluation kept beside a checkpoint, made first if it is missing, stale or smaller.

    A model that has no file, or has been changed since it was loaded, is evaluated afresh.
    """
    if planner.path is None or not planner.is_as_stored:
        return evaluate(planner, n)
    path, digest = files.beside(planner.path, ".evaluation.json"), files.sha256(planner.path)
    record = files.read_record(path) if path.exists() else {}
    if record.get("checkpoint_sha256") != digest or record["n"] < n:
        counts = evaluate(planner, n).round(3)
        rows = [row.dropna().to_dict() for _, row in counts.iterrows()]
        files.write_record(path, checkpoint_sha256=digest, n=n, counts=rows)
        return counts
    return pd.DataFrame(record["counts"])


def accuracy(counts: pd.DataFrame, by: tuple[str, ...] = ("set", "order")) -> pd.DataFrame:
    """Percentages with Wilson intervals, and the rules' scores on the same problems."""
    totals = counts.groupby(list(by), sort=False)[["n", "right", *RULES]].sum(min_count=1)
    estimates = [proportion(row.right, row.n)[:3] for row in totals.itertuples()]
    table = pd.DataFrame(estimates, totals.index, ["model", "low", "high"])
    table[list(RULES)] = totals[list(RULES)].div(totals["n"], axis=0)
    return (100 * table).round(2).assign(n=totals["n"])


def recheck(planner: Planner, counts: pd.DataFrame, n: int) -> pd.DataFrame:
    """Accuracy on a new sample, beside that of stored `counts`. It raises if the two disagree."""
    fresh = evaluate(planner, n, seed=2)  # the families' stored problems have 0, and training's 1
    sums = [table.groupby(["set", "order"])[["right", "n"]].sum() for table in (fresh, counts)]
    for name, right, size, stored, total in pd.concat(sums, axis=1, join="inner").itertuples():
        # Fisher's chance that the right paths split just so. There are at most size + 1 splits.
        chance = comb(size, right) * comb(total, stored) / comb(size + total, right + stored)
        if chance * (size + 1) < 1e-6:  # so true counts fail less than once in a million
            found = f"{right} of {size} paths are right in {name}, against {stored} of {total}"
            raise ValueError(f"{found} stored. Delete the model's .evaluation.json to remake it.")
    return accuracy(fresh)[["model", "low", "high", "n"]].assign(stored=accuracy(counts)["model"])


def hardest(planner: Planner, counts: pd.DataFrame) -> tuple[pd.Series, list[Problem]]:
    """The family, order and length with the largest share of errors: its counts, and problems."""
    main = counts[counts["set"].isin(planner.task.families)]
    worst = main.loc[(main["right"] / main["n"]).idxmin(), ["set", "order", "length", "n", "right"]]
    n = main["n"][(main["set"] == worst["set"]) & (main["order"] == worst["order"])].sum()
    drawn = planner.sample(worst["set"], int(n), order=worst["order"])
    return worst, [problem for problem in drawn if len(problem.path) - 1 == worst["length"]]


def mistakes(planner: Planner, problems: Sequence[Problem]) -> list[tuple[Problem, Path]]:
    """Each problem for which the model writes no shortest path, with what it writes."""
    answers = zip(problems, planner.solve(problems), strict=True)
    return [(problem, path) for problem, path in answers if not problem.is_shortest(path)]
