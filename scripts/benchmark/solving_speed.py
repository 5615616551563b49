"""The speed of `solve` on large graphs, against the expanded model in plain TransformerLens."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

import helpers
from scripts.benchmark.timing import Figures, best_times, peak_gigabytes

NODES = 128


def _memory_to_solve(n: int) -> float:
    planner = helpers.load("graphs")
    planner.solve(planner.sample("scc", n, nodes=NODES))
    return peak_gigabytes()


@torch.no_grad()
def solving() -> Figures:
    """The peer is timed on a single pass over the true path, which is less than decoding takes."""
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # this one's peak holds other work
        peak = fresh.submit(_memory_to_solve, 20).result()
    planner, expanded = helpers.load("graphs"), helpers.load("graphs", nodes=NODES)
    problems = planner.sample("scc", 2, nodes=NODES)
    tokens, model = expanded.encode(problems).tokens, expanded.model
    ours, theirs = best_times(lambda: planner.solve(problems), lambda: model(tokens), rounds=2)
    return {
        "graphs a second": len(problems) / ours,
        "plain TransformerLens": len(problems) / theirs,
        "ratio": theirs / ours,
        "peak memory (GB)": peak,
    }
