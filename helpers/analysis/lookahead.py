"""How far ahead a model plans: accuracy against the distance from the deciding fork to the goal.

Path length flatters, because on most graphs a branch's shape gives the answer away. Here it never
does: the arms of a star are alike, and two rival routes differ by one edge.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, NamedTuple

import pandas as pd

from helpers.arguments import Size, Whole, checked, choose, read
from helpers.display import DrawsItself
from helpers.models.planner import Planner
from helpers.stats import proportion
from helpers.tasks import forks
from helpers.tasks.curriculum import Draw
from helpers.tasks.problems import Node, Problem, distances, parents_of
from helpers.tasks.sampling import ORDERS, check_count, sample

ARMS = range(2, 6)
KINDS = (
    *(f"{k} arms{more}" for more in ("", ", extras") for k in ARMS),
    "rival routes",
    "rival routes, closed",
)


class Cell(NamedTuple):
    graphs: str
    distance: int
    draw: Draw
    chance: float  # of a guess at the fork


@dataclass(frozen=True)
class Lookahead(DrawsItself):
    """`table` has a row for each kind of `graphs`, edge `order` and `distance`.

    `accuracy` is the share of whole paths that are right, between `low` and `high` with 95%
    confidence. `first step` is the share of right choices at the fork, and `chance` a guess's.
    """

    table: pd.DataFrame

    def reach(self, accuracy: float = 0.9) -> pd.DataFrame:
        """The farthest distance up to which none that was tried falls below `accuracy`."""

        def farthest(cells: pd.DataFrame) -> int:
            cells = cells.sort_values("distance")
            return int(max(cells["distance"][(cells["accuracy"] >= accuracy).cummin()], default=0))

        groups = self.table.groupby(["graphs", "order"], sort=False)[["distance", "accuracy"]]
        return groups.apply(farthest).unstack(sort=False)


def cells(nodes: int, edges: int) -> Iterator[Cell]:
    """Every kind of graph, at every distance that fits in so many nodes and edges."""
    room = min(nodes - 1, edges)
    for arms in ARMS:
        for distance in range(1, room // arms + 1):
            yield Cell(
                f"{arms} arms", distance, partial(forks.star, arms=arms, length=distance), 1 / arms
            )
    for arms in ARMS:
        for distance in range(1, (room - 1) // arms + 1):
            extras = min(room - arms * distance, arms * distance)
            draw = partial(forks.star, arms=arms, length=distance, extras=extras)
            yield Cell(f"{arms} arms, extras", distance, draw, 1 / arms)
    for distance in range(1, (min(nodes, edges) - 1) // 2 + 1):
        yield Cell("rival routes", distance, partial(forks.rivals, length=distance), 1 / 2)
    for distance in range(1, min(nodes - 1, edges - 2) // 2 + 1):
        draw = partial(forks.rivals, length=distance, closed=True)
        yield Cell("rival routes, closed", distance, draw, 1 / 2)


def problems_of(
    cell: Cell, n: int, nodes: int, order: str = "shuffled", seed: int = 0
) -> list[Problem]:
    """Held-out problems, with labels below `nodes`."""
    return sample(cell.draw, n, **_choices(cell, nodes, order, seed))


def _choices(cell: Cell, nodes: int, order: str, seed: int) -> dict[str, Any]:
    own_seed = f"{seed} {cell.graphs} {cell.distance}"
    return {"seed": own_seed, "order": order, "nodes": nodes, "labels": nodes}


def _several(value: object) -> list:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


@checked
def lookahead(
    planner: Planner,
    n: Size = 100,
    *,
    graphs: str | Iterable[str] = KINDS,
    orders: str | Iterable[str] = ORDERS,
    distances: int | Iterable[int] | None = None,
    seed: Whole = 0,
) -> Lookahead:
    """Score a model at each distance that its size allows, on `n` held-out graphs a cell.

    Args:
        graphs: `2 arms` to `5 arms`; the same with `, extras`, which hangs sinks and sources on
            them; `rival routes`; and `rival routes, closed`, in which the goal leads back to the
            start. Kinds that the model cannot take are left out.
        orders: The edge orders: `shuffled`, `backward` and `forward`.
        distances: Only these. For rival routes, it is the length of the shorter. A language
            model can be given longer ones than it was trained on.

    >>> result = lookahead(helpers.load("trees"), 20, graphs="2 arms", orders="shuffled")
    >>> int(result.reach().loc["2 arms", "shuffled"])
    7
    """
    graphs, orders, config = _several(graphs), _several(orders), planner.config
    for name, chosen, known in (("graphs", graphs, KINDS), ("order", orders, ORDERS)):
        for value in chosen:
            choose(name, value, known)
    wanted = (
        None if distances is None else {read("distances", k, Whole) for k in _several(distances)}
    )
    nodes, edges = config.nodes, config.edges
    if wanted and planner.task.in_words:
        nodes, edges = max(nodes, 2 * max(wanted) + 1), max(edges, 2 * max(wanted))
    check_count(n, edges)

    rows = []
    for cell in cells(nodes, edges):
        if cell.graphs not in graphs or (wanted is not None and cell.distance not in wanted):
            continue
        if any(map(planner.task.fault, problems_of(cell, 50, nodes))):
            continue
        for order in orders:
            problems = planner.sample(cell.draw, n, **_choices(cell, nodes, order, seed))
            solved = list(zip(problems, planner.solve(problems), strict=True))
            whole = proportion(sum(problem.is_shortest(path) for problem, path in solved), n)
            first = sum(path[:2] == problem.path[:2] for problem, path in solved) / n
            rows.append((cell.graphs, order, cell.distance, *whole, first, cell.chance))
    if not rows:
        raise ValueError(f"{planner} takes no such graphs. Choose other `graphs` or `distances`.")
    columns = [
        "graphs",
        "order",
        "distance",
        "accuracy",
        "low",
        "high",
        "n",
        "first step",
        "chance",
    ]
    return Lookahead(pd.DataFrame(rows, columns=columns))


# Rules that do not search, as controls. Each scores a child of the start, and the best is taken.


def _two_ahead(problem: Problem, child: Node) -> float:
    """Takes a child from which the goal is in sight, and avoids a dead end that is."""
    ahead = distances(problem.children, child)
    if ahead.get(problem.goal, 3) <= 2:
        return 3 - ahead[problem.goal]
    return 0 if max(ahead.values()) >= 2 else -1


def _two_back(problem: Problem, child: Node) -> float:
    return -min(3, distances(parents_of(problem.edges), problem.goal).get(child, 3))


RULES: dict[str, Callable[[Problem, Node], float]] = {
    "deeper branch": lambda problem, child: max(distances(problem.children, child).values()),
    "larger branch": lambda problem, child: len(distances(problem.children, child)),
    "first listed": lambda problem, child: -problem.edges.index((problem.start, child)),
    "two edges ahead": _two_ahead,
    "two edges back": _two_back,
}


def rule_is_right(rule: str, problem: Problem, rng: Random) -> bool:
    """Whether a rule takes the right first step, with ties broken at random."""
    children = problem.children[problem.start]
    best = max(children, key=lambda child: (RULES[rule](problem, child), rng.random()))
    return best in problem.right_steps(problem.start)
