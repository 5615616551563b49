"""The speed of training, against a plain TransformerLens loop."""

from collections.abc import Callable
from functools import partial
from itertools import chain, count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import torch
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from helpers import drawing
from helpers.inputs.recipes import make_recipe
from helpers.models.planner import Planner
from helpers.models.transformer import Transformer
from helpers.running.train import train
from helpers.tasks.problems import Problem
from helpers.training.batches import GraphRecipe
from helpers.training.optimisers import make_optimisers
from helpers.training.rows import EDGES, Packed
from scripts.benchmark.timing import Figures, best_times

STEPS = 4  # different batches, timed together
FUSED = "_scaled_dot_product_flash_attention_for_cpu"
CPU_ATTENTION = {  # torch counts the matmuls inside fused attention on a GPU only
    getattr(torch.ops.aten, FUSED): lambda *shapes, **_: sdpa_flop_count(*shapes[:3]),
    getattr(torch.ops.aten, f"{FUSED}_backward"): (
        lambda *shapes, **_: 2 * sdpa_flop_count(*shapes[1:4])
    ),
}


def _decisions(groups: list[Packed]) -> int:
    """Forks have a weight of 1 in the loss, and other steps less."""
    return sum(int((group.weights.sum(-1) > 0.99).sum()) for group in groups)


def _plain_step(recipe: GraphRecipe) -> tuple[Callable[[], None], int, int]:
    """The authors' loop: TransformerLens, fp32, AdamW, and 64 sequences of one whole query each.

    The graphs are those of our own batches. With it come its queries and its fork decisions.
    """
    planner = Planner(Transformer.random(recipe.config, 0))
    model, vocab = planner.model.train(), planner.vocab
    problems: list[Problem] = []
    batches = (recipe.batch(recipe.config.encoder, step) for step in count(recipe.steps))
    groups = chain.from_iterable(batches)
    while len(problems) < 64:
        group = next(groups)
        for tokens, segments in zip(group.tokens, group.segments, strict=True):
            listed = (segments == EDGES) | (segments == 1)
            problems.append(planner.check("".join(vocab[token] for token in tokens[listed])))
    batch = planner.encode(Random(0).sample(problems, 64))
    optimiser = torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.99), weight_decay=0.01)

    def step() -> None:
        logits = model(batch.tokens)[:, :-1]
        answers = batch.part("step")[:, 1:]
        optimiser.zero_grad()
        cross_entropy(logits[answers], batch.tokens[:, 1:][answers]).backward()
        optimiser.step()

    forks = sum(len(p.children[node]) > 1 for p in batch.problems for node in p.path[:-1])
    return step, len(batch), forks


def training(task: str, bf16: bool) -> Figures:
    """Full-size steps of `quick`, sampling and optimiser included."""
    recipe = make_recipe(task, "quick")
    learner = recipe.learner(None, torch.device("cpu"), bf16)
    optimisers = make_optimisers(learner.matrices, learner.rest, recipe.weight_decay, bf16)

    def batches() -> list[list[Packed]]:
        return [recipe.batch(recipe.config.encoder, recipe.steps + n) for n in range(STEPS)]

    def steps() -> None:
        for groups in batches():
            learner.backprop(groups)
            for optimiser in optimisers:
                optimiser.step()

    example = batches()
    with FlopCounterMode(display=False, custom_mapping=CPU_ATTENTION) as counter:
        for groups in example:
            for group in groups:  # one at a time, since the counter does not see other threads
                learner.backprop([group])
            for optimiser in optimisers:
                optimiser.step()
    learner.begin(recipe.stages[-1], example[0])  # only now, since nor does it see compiled code
    print(f"{task}: {learner}")
    plain_step, plain_queries, plain_forks = _plain_step(recipe)
    squares = [torch.rand(n, n).to(torch.bfloat16 if bf16 else torch.float32) for n in (1024, 2048)]
    matmuls = [partial(torch.matmul, square, square) for square in squares]
    ours, theirs, sampling, *times = best_times(steps, plain_step, batches, *matmuls, rounds=4)
    peak = max(2 * len(square) ** 3 / t for square, t in zip(squares, times, strict=True))
    queries = sum(group.queries for groups in example for group in groups)
    forks = sum(_decisions(groups) for groups in example)
    return {
        "queries a second": queries / ours,
        "plain TransformerLens": plain_queries / theirs,
        "ratio": queries / ours / (plain_queries / theirs),
        "fork decisions a second": forks / ours,
        "ratio of fork decisions": forks / ours / (plain_forks / theirs),
        "matmul rate (GFLOP/s)": peak / 1e9,
        "share of it used (%)": 100 * counter.get_total_flops() / ours / peak,
        "sampling's share of a step (%)": 100 * sampling / ours,
    }


def accuracy_against_time(out: Path, minutes: float, rates: Figures) -> Figures:
    """Accuracy against wall time, with both schedules cut to about `minutes`."""
    quick = make_recipe("trees")
    queries = quick.batch(quick.config.encoder, quick.steps)[0].queries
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
