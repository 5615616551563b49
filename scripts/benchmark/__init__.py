"""`make bench`: speed, as ratios to plain libraries in the same run. Use an idle machine."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from helpers import files
from helpers.analysis.pairs import change_edge, change_goal
from helpers.speed.acceleration import bf16_helps
from scripts.benchmark.finder_speed import finder
from scripts.benchmark.patching_speed import head_map, many_pairs, patching_map, query_edit
from scripts.benchmark.solving_speed import against_networkx, against_transformer_lens
from scripts.benchmark.timing import Figures
from scripts.benchmark.training_speed import accuracy_against_time, training
from scripts.benchmark.tuning_speed import quick_products, tuning


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="planning-circuits bench", description=__doc__)
    parser.add_argument("--out", type=files.expand, default="results", help="default: results")
    parser.add_argument(
        "--headline",
        type=float,
        default=0,
        metavar="MINUTES",
        help="also plot accuracy against time: `quick`, and `original` for about this long",
    )
    parser.add_argument("--scaling", action="store_true", help="also patch 1,000 and 10,000 pairs")
    args = parser.parse_args(argv)
    report(args.out, args.headline, args.scaling)


def report(out: Path, minutes: float, scaling: bool) -> None:
    if not 0 <= minutes < float("inf"):
        raise ValueError(f"--headline is {minutes}. Give a number of minutes.")
    results: dict[str, Figures] = {}

    def show(name: str, figures: Figures) -> None:
        results[name] = figures
        lines = [f"  {key:34}{value:10.4g}" for key, value in figures.items()]
        print(name, *lines, sep="\n", flush=True)

    # Those that measure memory come first: a peak never falls, and a new process inherits it.
    for name, figures in against_networkx():
        show(f"solving {name}", figures)
    for n in (1000, 10_000) if scaling else ():
        show(f"a population of {n} pairs", many_pairs(n))
    show("solving, against the unrolled model", against_transformer_lens())
    for change in ("other goal", "one edge changed"):
        show(f"a patching map, {change}", patching_map(change))
    for name in ("trees", "scc"):
        show(f"an edit at the query's positions, {name}", query_edit(name))
        show(f"a map of heads, {name}, other goal", head_map(name, change_goal))
        show(f"a map of heads, {name}, one edge changed", head_map(name, change_edge))
        show(f"the circuit finder, {name}", finder(name))
    bf16 = bf16_helps(torch.device("cpu"))
    for task in ("trees", "scc"):
        show(f"training, {task}", training(task, bf16))
    try:
        show("tuning GPT-2", tuning(bf16))
        if bf16:
            show("tuning GPT-2, in fp32", tuning(bf16=False))
        show("tuning GPT-2 on ProsQA's questions", quick_products(bf16))
    except OSError as error:
        print(f"Tuning was not timed. {error}")
    if minutes:
        rates = results["training, trees"]
        show("accuracy against time", accuracy_against_time(out, minutes, rates))
    files.write_record(out / "bench.json", threads=torch.get_num_threads(), results=results)
