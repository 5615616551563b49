"""Whole-path accuracy on the fixed evaluation sets, beside what simple rules score."""

from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import pandas as pd

from helpers import files
from helpers.models.planner import Planner
from helpers.stats import proportion
from helpers.tasks.families import ORDERS, TASKS
from helpers.tasks.problems import Path, Problem, distances

# Each rule scores a child by the distances to the nodes that it leads to.
RULES: dict[str, Callable[[list[int]], int]] = {
    "random walk": lambda reach: 0,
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


def _sets(planner: Planner, n: int) -> Iterator[tuple[str, str, list[Problem]]]:
    config, rng = planner.config, Random(0)
    for family in TASKS[config.task]:
        for order in ORDERS:
            yield family, order, planner.sample(family, n, order=order)
    smaller: list[dict[str, Any]] = []
    for nodes in range(4, config.nodes + 1):
        most = min(config.edges - 1, nodes * (nodes - 1))
        for edges in range(nodes, most + 1) if config.task == "scc" else [nodes - 1]:
            for family in TASKS[config.task] if edges < config.edges else ():
                smaller.append({"family": family, "nodes": nodes, "edges": edges})
    share = -(-n // len(smaller))
    problems = [p for i, s in enumerate(smaller) for p in planner.sample(n=share, seed=-i, **s)]
    yield "smaller graphs", "shuffled", problems
    if config.task == "trees":
        for family in ("uniform", "deep"):
            trees = planner.sample(family, n)
            goals = [rng.choice(tree.edges)[1] for tree in trees]
            posed = [Problem(t.edges, t.start, goal) for t, goal in zip(trees, goals, strict=True)]
            yield f"{family}, any goal", "shuffled", posed
        starts = [Problem(p.edges, rng.choice(p.path[:-1]), p.goal) for p in posed]
        yield "deep, any start and goal", "shuffled", starts
        depths = range(2, (config.nodes + 1) // 2)
        each = [planner.sample("twin", -(-n // 10), nodes=2 * k + 1, lengths=[k]) for k in depths]
        yield "two bare chains", "shuffled", [problem for some in each for problem in some]
    elif (config.nodes, config.edges) == (16, 24):  # other sizes may have no such paths
        each = [planner.sample("scc", -(-n // 20), seed=k, lengths=[k]) for k in range(1, 11)]
        yield "scc, even lengths", "shuffled", [problem for some in each for problem in some]


def evaluate(planner: Planner, n: int) -> pd.DataFrame:
    """Counts of problems and of right paths, by set, edge order and path length."""
    rows = []
    for name, order, problems in _sets(planner, n):
        rules = RULES if order == "shuffled" and name in TASKS[planner.config.task] else ()
        for problem, path in zip(problems, planner.solve(problems), strict=True):
            key = {"set": name, "order": order, "length": len(problem.path) - 1}
            scores = {rule: rule_score(problem, rule) for rule in rules}
            rows.append(key | {"n": 1, "right": int(problem.is_shortest(path))} | scores)
    groups = pd.DataFrame(rows).groupby(["set", "order", "length"], sort=False)
    return groups.sum(min_count=1).reset_index()


def stored_evaluation(planner: Planner, n: int) -> pd.DataFrame:
    """The evaluation kept beside a checkpoint, made first if it is missing, stale or smaller."""
    if planner.path is None:
        raise ValueError("This model has no checkpoint. Use `evaluate` instead.")
    path, digest = planner.path.with_suffix(".evaluation.json"), files.sha256(planner.path)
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


def reach(counts: pd.DataFrame) -> int:
    """How far off a goal can be with 90% right, between two chains that differ in nothing else."""
    chains = counts[counts["set"] == "two bare chains"].sort_values("length")
    return 1 + int((chains["right"] >= 0.9 * chains["n"]).cumprod().sum())
