"""The graphs model's `solve`, against networkx's search and against plain TransformerLens."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import networkx as nx
import torch

import helpers
from helpers.inputs.graphs import MAX_EDGES, MAX_NODES
from scripts.benchmark.timing import Figures, best_times, peak_gigabytes

SIZES = {  # problems, and their family, nodes and edges
    "one graph of 128 nodes": (1, "scc", 128, 192),
    "200 graphs of 128 nodes": (200, "scc", 128, 192),
    "a maze of 900 cells": (1, "maze", 900, None),
    "a maze of 10,000 cells": (1, "maze", 10_000, None),
    "a graph at the limit": (1, "scc", MAX_NODES, MAX_EDGES),
}


def _beside_networkx(n: int, family: str, nodes: int, edges: int | None) -> Figures:
    """networkx gets its graphs ready-made, and searches from both ends."""
    planner = helpers.load("graphs")
    problems = planner.sample(family, n, nodes=nodes, edges=edges)
    graphs = [(problem.graph, problem.start, problem.goal) for problem in problems]
    ours, theirs = best_times(
        lambda: planner.solve(problems), lambda: [nx.shortest_path(*g) for g in graphs], rounds=3
    )
    return {
        "edges times depth": sum(len(p.edges) * max(p.distance.values()) for p in problems),
        "milliseconds": 1000 * ours,
        "networkx": 1000 * theirs,
        "ratio": theirs / ours,
        "peak memory (GB)": peak_gigabytes(),
    }


def against_networkx() -> Iterator[tuple[str, Figures]]:
    with ProcessPoolExecutor(
        1, get_context("spawn")
    ) as fresh:  # so as not to raise this one's peak
        for name, size in SIZES.items():
            yield name, fresh.submit(_beside_networkx, *size).result()


@torch.no_grad()
def against_transformer_lens() -> Figures:
    """The peer is timed on a single pass over the true path, which is less than decoding takes."""
    planner, unrolled = helpers.load("graphs"), helpers.load("graphs")
    problems = planner.sample("scc", 8)
    tokens, model = unrolled.encode(problems).tokens, unrolled.model
    ours, theirs = best_times(lambda: planner.solve(problems), lambda: model(tokens), rounds=2)
    return {
        "graphs a second": len(problems) / ours,
        "plain TransformerLens": len(problems) / theirs,
        "ratio": theirs / ours,
    }
