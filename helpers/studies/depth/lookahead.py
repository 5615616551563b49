"""How far ahead a model plans: accuracy against the distance from the deciding fork to the goal.

Path length flatters, because on most graphs a branch's shape gives the answer away. Here it never
does: the arms of a star are alike, and two rival routes differ by one edge.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from helpers.inputs.arguments import Size, Whole, checked, choose, read
from helpers.inputs.samples import check_count
from helpers.models.planner import Planner
from helpers.stats import proportion
from helpers.tasks import forks
from helpers.tasks.problems import Problem, Shape
from helpers.tasks.sampling import ORDERS

if TYPE_CHECKING:
    from helpers.drawing.canvas import Figure

ARMS = range(2, 6)
KINDS = (
    *(f"{k} arms{more}" for more in ("", ", extras") for k in ARMS),
    "rival routes",
    "rival routes, closed",
)


class Cell(NamedTuple):
    graphs: str
    distance: int
    draw: Callable[[Random], Shape]
    chance: float  # of a guess at the fork


@dataclass(frozen=True)
class Lookahead:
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

    def figure(self) -> "Figure":
        """A panel for each kind of graph, with a line for each edge order."""
        from helpers.studies.depth.figures import lookahead_figure

        return lookahead_figure(self)

    def _repr_png_(self) -> bytes:
        return self.figure()._repr_png_()


def cells(nodes: int, edges: int) -> Iterator[Cell]:
    """Every kind of graph, at every distance that fits in so many nodes and edges."""
    room = min(nodes - 1, edges)
    for arms in ARMS:
        for distance in range(1, room // arms + 1):
            draw = partial(forks.star, arms=arms, length=distance)
            yield Cell(f"{arms} arms", distance, draw, 1 / arms)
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


def _takes(planner: Planner, cell: Cell) -> bool:
    """Extras are hung on at random, so one draw that happens to be a tree would not tell."""
    rng = Random(0)
    return not any(planner.task.fault(Problem(*cell.draw(rng))) for _ in range(50))


def _score(planner: Planner, cell: Cell, order: str, n: int, nodes: int, seed: int) -> dict:
    own_seed = f"{seed} {cell.graphs} {cell.distance}"
    problems = planner.sample(cell.draw, n, seed=own_seed, order=order, nodes=nodes, labels=nodes)
    solved = list(zip(problems, planner.solve(problems), strict=True))
    whole = proportion(sum(problem.is_shortest(path) for problem, path in solved), n)
    return {
        "graphs": cell.graphs,
        "order": order,
        "distance": cell.distance,
        "accuracy": whole.value,
        "low": whole.low,
        "high": whole.high,
        "n": n,
        "first step": sum(path[:2] == problem.path[:2] for problem, path in solved) / n,
        "chance": cell.chance,
    }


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
        distances: Only these. For rival routes, it is the length of the shorter. The graphs
            model and language models take longer ones than their usual size allows.

    >>> result = lookahead(helpers.load("trees"), 10, graphs="2 arms", orders="shuffled")
    >>> int(result.reach().loc["2 arms", "shuffled"])
    7
    """
    largest = planner.largest  # first, since only a planner has it
    graphs, orders, config = _several(graphs), _several(orders), planner.config
    for name, chosen, known in (("graphs", graphs, KINDS), ("order", orders, ORDERS)):
        for value in chosen:
            choose(name, value, known)
    wanted = {read("distances", k, Whole) for k in _several(distances) if k is not None}
    fitting = {cell[:2]: cell for cell in cells(config.nodes, config.edges)}
    if distances is not None:  # some models take larger graphs than those of their usual size
        room = 2 * max(ARMS) * max(wanted, default=0) + 3  # for the longest arms, with extras
        larger = cells(min(room, largest.nodes), min(room, largest.edges))
        fitting = {cell[:2]: cell for cell in larger} | fitting
    check_count(n, config.edges)

    rows = []
    for cell in fitting.values():
        asked_for = cell.graphs in graphs and (distances is None or cell.distance in wanted)
        if asked_for and _takes(planner, cell):
            nodes = max(config.nodes, len(Problem(*cell.draw(Random(0))).children))
            rows += [_score(planner, cell, order, n, nodes, seed) for order in orders]
    if not rows:
        raise ValueError(f"{planner} takes no such graphs. Choose other `graphs` or `distances`.")
    return Lookahead(pd.DataFrame(rows))


def reach(planner: Planner, n: int = 100) -> int:
    """The longest lookahead up to which two shuffled arms are 90% right, on `n` graphs a length."""
    result = lookahead(planner, n, graphs="2 arms", orders="shuffled")
    return int(result.reach().iloc[0, 0])
