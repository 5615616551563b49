"""Store the graphs model's slow scores in data/graphs.json, for the `depth` notebook.

    python scripts/score_graphs.py prosqa_valid.json

The file is ProsQA's validation set (Hao et al., 2024), from facebookresearch/coconut.
"""

import sys
from functools import partial

import pandas as pd

import helpers
from helpers import files
from helpers.studies.language import prosqa
from helpers.studies.looped.planner import LoopedPlanner
from helpers.studies.looped.reach import reach_by_loops
from helpers.tasks.forks import star

N = 200  # graphs a cell
RIVALS = ("rival routes", "rival routes, closed")


def count_right(planner: LoopedPlanner, problems: list[helpers.Problem]) -> dict[str, int]:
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
    main(sys.argv[1])
