"""Store the graphs model's slow scores in data/graphs.json, for the `depth` notebook.

    python scripts/score_graphs.py prosqa_valid.json

The file is ProsQA's validation set (Hao et al., 2024), from facebookresearch/coconut.

    python scripts/score_graphs.py --failures

prints its scores on some kinds of graph that it often gets wrong, and stores nothing.
"""

import math
import sys
from functools import partial
from itertools import combinations
from random import Random

import networkx as nx
import pandas as pd

import helpers
from helpers import files
from helpers.models.planner import Planner
from helpers.studies.language import prosqa
from helpers.studies.looped.planner import LoopedPlanner
from helpers.studies.looped.reach import reach_by_loops
from helpers.tasks.forks import star

N = 200  # graphs a cell
RIVALS = ("rival routes", "rival routes, closed")


def count_right(planner: Planner, problems: list[helpers.Problem]) -> dict[str, int]:
    right = sum(map(helpers.Problem.is_shortest, problems, planner.solve(problems)))
    return {"right": right, "n": len(problems)}


def lookaheads(planner: LoopedPlanner) -> pd.DataFrame:
    shuffled = partial(helpers.lookahead, planner, orders="shuffled")
    results = (
        helpers.lookahead(planner, N, graphs="2 arms", distances=[20, 60]),
        shuffled(N, graphs="2 arms", distances=120),
        shuffled(N, graphs=["2 arms, extras", "5 arms"], distances=[8, 19]),
        shuffled(2 * N, graphs=RIVALS, distances=[12, 16, 19]),
    )
    return pd.concat(result.table for result in results)


def large_graphs(planner: LoopedPlanner) -> dict[str, dict[str, int]]:
    sets = {name: planner.sample(name, N, nodes=128) for name in ("dag", "scc", "maze")}
    sets["8 arms of 20"] = planner.sample(partial(star, arms=8, length=20), N, nodes=161)
    return {name: count_right(planner, problems) for name, problems in sets.items()}


def road_map(rng: Random, towns: int) -> nx.Graph:
    """Random points, of which two are joined unless a third lies nearer to both."""
    points = [(rng.random(), rng.random()) for _ in range(towns)]
    apart = [[math.dist(one, other) for other in points] for one in points]
    return nx.Graph(
        (a, b)
        for a, b in combinations(range(towns), 2)
        if not any(max(apart[a][c], apart[b][c]) < apart[a][b] for c in range(towns))
    )


def shuffled_problem(rng: Random, graph: nx.Graph, start: int, goal: int) -> helpers.Problem:
    edges = list(graph.to_directed().edges)
    rng.shuffle(edges)
    return helpers.Problem(edges, start, goal)


def failures(planner: Planner, n: int = 50) -> dict[str, dict[str, int]]:
    rng = Random(0)
    posed = {
        "barbell, end to end": [(nx.barbell_graph(6, 10), 0, 21)] * n,
        "ring of 41, 19 steps round": [(nx.cycle_graph(41), 0, 19)] * n,
        "roads, 120 towns": [(road_map(rng, 120), 0, 1) for _ in range(n)],
    }
    return {
        name: count_right(planner, [shuffled_problem(rng, *one) for one in each])
        for name, each in posed.items()
    }


def main(questions: str) -> None:
    planner = helpers.load("graphs")
    assert isinstance(planner, LoopedPlanner)
    scores = {
        "prosqa": count_right(planner, [question.problem for question in prosqa.read(questions)]),
        "lookahead": lookaheads(planner).to_dict("records"),
        "large": large_graphs(planner),
        "loops": reach_by_loops(planner, N // 4).to_dict("records"),
    }
    sha256 = files.sha256(files.checkpoint_path("graphs"))
    files.write_record(files.ROOT / "data" / "graphs.json", sha256=sha256, **scores)
    for name, table in scores.items():
        print(name, table if name == "prosqa" else pd.DataFrame(table).to_string(), sep="\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if sys.argv[1] == "--failures":
        print(pd.DataFrame(failures(helpers.load("graphs"))).T)
    else:
        main(sys.argv[1])
