"""Speed, as ratios to plain TransformerLens in the same run. Run it on an idle machine."""

import io
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from helpers import drawing, files
from helpers.analysis import pairs, patching
from helpers.models.planner import load
from helpers.training.acceleration import Backprop, best_time, bf16_helps, keep_freed_memory
from helpers.training.loop import train
from helpers.training.optimisers import make_optimisers
from helpers.training.packing import pack
from helpers.training.recipes import make_recipe

STEPS = 12


def _best_times(*works: Callable[[], object]) -> list[float]:
    """Each one's fastest call. They take turns, so that all meet the same drifts in speed."""
    rounds = [[best_time(work, 2) for work in works] for _ in range(6)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _plain_step(task: str) -> Callable[[], None]:
    """The authors' loop: TransformerLens, fp32, AdamW, 64 sequences of one query."""
    model, batch = load(task).untrained().model.train(), pack(make_recipe(task, "original"), 0)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.99), weight_decay=0.01)

    def step() -> None:
        logits = model(batch.tokens)[:, -batch.targets.shape[1] :]
        optimiser.zero_grad()
        (-(logits.log_softmax(-1) * batch.targets).sum() / batch.targets.sum()).backward()
        optimiser.step()

    return step


def training(task: str) -> dict[str, float]:
    """A full-size step of `quick`, sampling and optimiser included."""
    recipe, net = make_recipe(task), load(task).untrained().net
    bf16, steps = bf16_helps(torch.device("cpu")), count(recipe.steps)
    optimisers, batch = make_optimisers(net, recipe, bf16), pack(recipe, recipe.steps)

    def step() -> None:
        backprop(pack(recipe, next(steps)))
        for optimiser in optimisers:
            optimiser.step()

    backprop = Backprop(net, bf16, batch, speed_up=False)
    with FlopCounterMode(display=False) as counter:
        step()
    backprop = Backprop(net, bf16, batch, speed_up=True)
    print(f"{task}: {backprop}")
    squares = [torch.rand(n, n).to(torch.bfloat16 if bf16 else torch.float32) for n in (1024, 2048)]
    seconds, theirs, sampling, *matmuls = _best_times(
        step,
        _plain_step(task),
        lambda: pack(recipe, next(steps)),
        *(partial(torch.matmul, square, square) for square in squares),
    )
    queries = median(pack(recipe, next(steps)).queries for _ in range(STEPS))
    plain = 64 / theirs
    peak = max(2 * len(square) ** 3 / t for square, t in zip(squares, matmuls, strict=True))
    return {
        "queries a second": queries / seconds,
        "plain TransformerLens": plain,
        "ratio": queries / seconds / plain,
        "matmul rate (GFLOP/s)": peak / 1e9,
        "share of it used (%)": 100 * counter.get_total_flops() / seconds / peak,
        "sampling's share of a step (%)": 100 * sampling / seconds,
    }


@torch.no_grad()
def patching_map(change: str) -> dict[str, float]:
    from transformer_lens.patching import get_act_patch_resid_pre

    planner, prompts = load("trees"), (files.example("tree"), files.example(f"tree, {change}"))
    pair = pairs.line_up(planner, [prompts])

    def peer() -> torch.Tensor:
        _, cache = planner.model.run_with_cache(pair.clean.tokens)
        with redirect_stderr(io.StringIO()):  # its progress bar has no switch
            return get_act_patch_resid_pre(
                planner.model,
                pair.corrupted.tokens,
                cache,
                lambda logits: (pair.recovered(logits[:, -1]) / pair.gap)[0],
            )

    theirs, ours = _best_times(peer, lambda: patching.patch(planner, *prompts))
    error = (peer() - patching.patch(planner, *prompts).effect).abs().max()
    return {
        "ours (ms)": 1e3 * ours,
        "get_act_patch_resid_pre (ms)": 1e3 * theirs,
        "ratio": theirs / ours,
        "largest difference": float(error),
    }


def population(n: int) -> dict[str, float]:
    import resource  # not on Windows

    planner, began = load("trees"), time.perf_counter()
    some = pairs.population(planner, pairs.change_goal, "deep", n)
    patching.sweep(planner, some, torch.stack(list(patching.roles(some).values()), 1))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    return {"seconds": time.perf_counter() - began, "peak memory (GB)": peak / 1e9}


def headline(out: Path, minutes: float, rates: dict[str, float]) -> dict[str, float]:
    """Accuracy against wall time, with both schedules cut to about `minutes`."""
    queries = pack(make_recipe("trees"), 10**6).queries
    per_second = {
        "quick": 1.5 * rates["queries a second"] / queries,  # growth's steps are cheaper
        "original": rates["plain TransformerLens"] / 64,
    }
    series, final = {}, {}
    for preset, rate in per_second.items():
        with TemporaryDirectory() as folder:
            steps = max(1, round(60 * minutes * rate))
            log = train(
                "trees", preset, checkpoint=f"{folder}/model", steps=steps, device="cpu"
            ).info["log"]
        # While the model grows it is scored on smaller graphs, which would flatter it.
        grown = steps - make_recipe("trees", preset, steps=steps).stages[-1].steps
        for family in ("uniform", "deep"):
            points = {
                e["seconds"] / 60: 100 * e["accuracy"][family] for e in log if e["step"] > grown
            }
            series[f"{preset}, {family}"] = points
            final[f"{preset}, {family} (%)"] = points[max(points)]
        final[f"{preset} (minutes)"] = log[-1]["seconds"] / 60
    fig, ax = drawing.figure(size=(6, 3.6))
    drawing.curves(ax, series, xlabel="minutes", ylabel="whole path right (%)", xlim=0)
    fig.save(out, "headline")
    return final


def report(out: Path, minutes: float, scaling: bool) -> None:
    if not 0 <= minutes < float("inf"):
        raise ValueError(f"--headline is {minutes}. Give a number of minutes.")
    keep_freed_memory()
    results: dict[str, dict[str, float]] = {}

    def show(name: str, figures: dict[str, float]) -> None:
        results[name] = figures
        print(name, *(f"  {key:34}{value:10.4g}" for key, value in figures.items()), sep="\n")

    for n in (1000, 10_000) if scaling else ():  # first, since peak memory never falls
        show(f"a population of {n} pairs", population(n))
    for task in files.SHIPPED:
        show(f"training, {task}", training(task))
    for change in ("other goal", "one edge changed"):
        show(f"a patching map, {change}", patching_map(change))
    if minutes:
        show("accuracy against time", headline(out, minutes, results["training, trees"]))
    files.write_record(out / "bench.json", threads=torch.get_num_threads(), results=results)
