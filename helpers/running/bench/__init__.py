"""Speed, as ratios to plain TransformerLens in the same run. Run it on an idle machine."""

from pathlib import Path

import torch

from helpers import files
from helpers.analysis import pairs
from helpers.limits import keep_freed_memory
from helpers.running.bench import analysis, circuits, language, training
from helpers.running.bench.timing import Figures
from helpers.training.acceleration import bf16_helps


def report(out: Path, minutes: float, scaling: bool) -> None:
    if not 0 <= minutes < float("inf"):
        raise ValueError(f"--headline is {minutes}. Give a number of minutes.")
    keep_freed_memory()  # for the peers too
    results: dict[str, Figures] = {}

    def show(name: str, figures: Figures) -> None:
        results[name] = figures
        lines = [f"  {key:34}{value:10.4g}" for key, value in figures.items()]
        print(name, *lines, sep="\n", flush=True)

    for n in (1000, 10_000) if scaling else ():  # first, since peak memory never falls
        show(f"a population of {n} pairs", analysis.population(n))
    for change in ("other goal", "one edge changed"):
        show(f"a patching map, {change}", analysis.patching_map(change))
    for name in ("trees", "scc"):
        show(f"an edit at the query's positions, {name}", analysis.query_edit(name))
        show(f"a map of heads, {name}, other goal", analysis.head_map(name, pairs.change_goal))
        show(
            f"a map of heads, {name}, one edge changed", analysis.head_map(name, pairs.change_edge)
        )
        show(f"the circuit finder, {name}", circuits.finder(name))
    bf16 = bf16_helps(torch.device("cpu"))
    for task in ("trees", "scc"):
        show(f"training, {task}", training.training(task, bf16))
    show("training, graphs", training.training("graphs", bf16=False))
    show("training, graphs, untied", training.training("graphs", bf16, init="graphs"))
    if bf16:
        show("training, graphs, untied, in fp32", training.training("graphs", False, init="graphs"))
    try:
        show("tuning GPT-2", language.tuning(bf16))
        if bf16:
            show("tuning GPT-2, in fp32", language.tuning(bf16=False))
    except OSError as error:
        print(f"Tuning was not timed. {error}")
    if minutes:
        show("accuracy against time", training.headline(out, minutes, results["training, trees"]))
    files.write_record(out / "bench.json", threads=torch.get_num_threads(), results=results)
