"""Store the graphs model's slow scores in data/graphs.json, for the `train-graphs` notebook.

    python -m scripts.score_graphs prosqa_valid.json maze-hard-test.txt

The files are ProsQA's validation set (Hao et al., 2024), from facebookresearch/coconut, and
Maze-Hard's 1,000 test mazes, one a line. The other seeds are first trained into
results/checkpoints/, which resumes.
"""

import sys
from collections import deque
from copy import deepcopy
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import torch

import helpers
from helpers import Problem, files
from helpers.studies.language import prosqa
from helpers.studies.search import explanation
from helpers.studies.search.model import Graphs, Search
from helpers.studies.search.planner import SearchPlanner
from helpers.studies.search.questions import Pool, crowd
from helpers.studies.search.recipe import best_try
from helpers.tasks.problems import Path as Steps
from scripts import graph_families as families

SEEDS = range(1, 5)  # the shipped model is seed 0
EXPLAINED = 5  # problems of each set on which the program is checked, loop by loop


def count_right(planners: list[SearchPlanner], problems: list[Problem]) -> list[int]:
    """As networkx judges them. Problems that are drawn in one graph share it."""
    counts, answers = [0] * len(planners), [planner.solve(problems) for planner in planners]
    listed, graph = None, nx.DiGraph()
    for problem, *paths in zip(problems, *answers, strict=True):
        if problem.edges is not listed:
            listed, graph = problem.edges, nx.DiGraph(problem.edges)
        length = nx.shortest_path_length(graph, problem.start, problem.goal)
        for index, path in enumerate(paths):
            counts[index] += _is_shortest(graph, problem, path, length)
    return counts


def _is_shortest(graph: nx.DiGraph, problem: Problem, path: Steps, length: int) -> bool:
    ends_are_right = (path[0], path[-1], len(path) - 1) == (problem.start, problem.goal, length)
    return ends_are_right and all(graph.has_edge(*edge) for edge in pairwise(path))


def accuracy(planners: list[SearchPlanner], groups: dict[str, families.Sets]) -> list[dict]:
    rows = []
    for group, sets in groups.items():
        for name, problems in sets:
            checked = problems[:: max(1, len(problems) // EXPLAINED)][:EXPLAINED]
            rows.append(
                {
                    "group": group,
                    "set": name,
                    "n": len(problems),
                    "right": count_right(planners, problems),
                    "checked": len(checked),
                    "explained": sum(explanation.agrees(planners[0], p) for p in checked),
                }
            )
            print(rows[-1], flush=True)
    return rows


# The predictions. They lie past the limits of `solve`, so the tied model is run directly.


def at_frontier(net: Search, width: float) -> dict[str, Any]:
    pool = Pool.of([shape := crowd(round(width))])
    states = list(net.until_settled(pool.graphs, pool.depth + 5))
    ladder = torch.arange(shape[1] - 9, shape[1] + 1)[None]
    scores = net.edge_scores(pool.graphs, states[-1].tally)
    logits = torch.cat([net.logits(pool.graphs, scores, at)[0] for at in ladder.T[:, None]])
    # A tie goes to the lower number, so a step is safe only if it is right under either numbering.
    steps = torch.stack([logits.argmax(-1), logits.shape[-1] - 1 - logits.flip(-1).argmax(-1)])
    return {
        "size": round(width),
        "exact marks": bool(states[2].marks[0, ladder[0, 0], explanation.REACHED] == 1),
        "right": bool((pool.distance[0, steps] == pool.distance[0, ladder] - 1).all()),
    }


def _corridor(nodes: int, dtype: torch.dtype) -> Graphs:
    """Two-way, with the goal at the end."""
    links = np.array(list(pairwise(range(nodes))))
    sources, targets, padding, goals = Graphs.of(
        [np.concatenate([links, links[:, ::-1]])], [nodes - 1], nodes
    )
    return Graphs(sources, targets, padding.to(dtype), goals.to(dtype))


def _walks_it(net: Search, graphs: Graphs, tally: torch.Tensor) -> bool:
    at = torch.arange(tally.shape[1])[None]
    return net.logits(graphs, net.edge_scores(graphs, tally), at).argmax(-1).equal(at + 1)


def on_path_in_bf16(net: Search, steps: float) -> dict[str, Any]:
    """With eight bits of precision, the break is near enough to be met on a whole path."""
    net, graphs = deepcopy(net).bfloat16(), _corridor(round(steps) + 1, torch.bfloat16)
    (last,) = deque(net.until_settled(graphs, round(steps) + 1), maxlen=1)
    return {"size": round(steps), "right": _walks_it(net, graphs, last.tally)}


def on_path_in_fp32(net: Search, steps: float) -> dict[str, Any]:
    """Only the path's last six nodes. Once their marks settle, every loop adds the same."""
    graphs = _corridor(6, torch.float32)
    last = next(islice(net.states(graphs), 6, None))
    tallies = []
    for begun, tick in zip(
        last.tally[0].tolist(), (last.marks[0] @ net.count).tolist(), strict=True
    ):
        additions = np.full(round(steps) - 5, tick, np.float32)
        additions[0] = begun
        tallies.append(np.add.accumulate(additions)[-1])  # in order, and not pairwise as `sum` is
    return {"size": round(steps), "right": _walks_it(net, graphs, torch.tensor(tallies)[None])}


@torch.no_grad()
def predictions(net: Search) -> dict[str, Any]:
    """Each break is tried at 5% to either side of where the weights put it."""
    fading, gone = explanation.widest_frontier(net)
    bf16, fp32 = (explanation.longest_path(net, kind) for kind in (torch.bfloat16, torch.float32))
    widths = [0.95 * fading, 1.05 * fading, 1.5 * fading, 1.05 * gone]
    return {
        "frontier": {"predicted": [fading, gone], "tried": [at_frontier(net, w) for w in widths]},
        "path, bf16": {
            "predicted": [bf16],
            "tried": [on_path_in_bf16(net, k * bf16) for k in (0.95, 1.05)],
        },
        "path, fp32": {
            "predicted": [fp32],
            "tried": [on_path_in_fp32(net, k * fp32) for k in (0.95, 1.05)],
        },
    }


def about_run(planner: SearchPlanner) -> dict[str, Any]:
    log = planner.info["log"]
    exams = [entry["exam"] for entry in log if "exam" in entry]
    kept = best_try(log)["try"]
    return {
        "seed": planner.info["seed"],
        "seconds": log[-1]["seconds"],
        "kept": kept,
        "exams": exams,
    }


def main(questions: Path, mazes: Path) -> None:
    runs = [helpers.load("graphs"), *(helpers.train("graphs", seed=seed) for seed in SEEDS)]
    planners = [planner for planner in runs if isinstance(planner, SearchPlanner)]
    published = {
        "ProsQA's validation proofs": [question.problem for question in prosqa.read(questions)],
        "Maze-Hard": families.read_mazes(mazes),
    }
    groups = {
        "forks": families.forks(300),
        "usual": families.usual(600),
        "2,000 nodes": families.large(2000, 100),
        "10,000 nodes": families.large(10_000, 40),
        "set aside": families.set_aside(200),
        "published": iter(published.items()),
    }
    files.write_record(
        files.ROOT / "data" / "graphs.json",
        sha256=files.sha256(files.checkpoint_path("graphs")),
        runs=[about_run(planner) for planner in planners],
        predictions=predictions(planners[0].tied_copy()),
        accuracy=accuracy(planners, groups),
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
