"""The speed of tuning GPT-2, against a plain peft loop."""

from collections.abc import Callable
from random import Random

import torch
from transformers import AutoModelForCausalLM

from helpers.models import pretrained
from helpers.models.batches import Batch
from helpers.running.bench.timing import Figures, best_times
from helpers.tasks import forks, words
from helpers.tasks.problems import Problem
from helpers.training.optimisers import make_optimisers
from helpers.training.recipes import make_recipe
from helpers.training.tuning import Tuning, pack

REACH, STEPS, SEQUENCES = 4, 2, 8


def _plain_step(learner: Tuning) -> Callable[[], None]:
    """As peft's tutorials do it: fp32, AdamW, the model's own loss, and one proof a sequence."""
    rng, nouns = Random(0), words.nouns("trained")
    shapes = [words.in_words(rng, forks.star(rng, 2, REACH), nouns) for _ in range(SEQUENCES)]
    problems = [Problem(*shape) for shape in shapes]
    batch = Batch(learner.encoder, problems, [problem.path for problem in problems])
    labels = batch.tokens.masked_fill(~batch.part("step"), -100)
    model = AutoModelForCausalLM.from_pretrained(learner.recipe.init)
    tuned = pretrained.adapted(model, pretrained.new_settings(str(learner.recipe.init), model))
    optimiser = torch.optim.AdamW([w for w in tuned.parameters() if w.requires_grad], 1e-4)

    def step() -> None:
        optimiser.zero_grad()
        tuned(batch.tokens, attention_mask=batch.real, labels=labels).loss.backward()
        optimiser.step()

    return step


def tuning(bf16: bool) -> Figures:
    """Steps at a lookahead of 4, with sampling and the optimiser included."""
    recipe = make_recipe("language")
    learner = Tuning(recipe, None, torch.device("cpu"), bf16)
    (optimiser,) = make_optimisers(learner.matrices, learner.rest, recipe.weight_decay, bf16)
    queries: list[int] = []

    def steps() -> None:
        queries.clear()
        for step in range(STEPS):
            groups = pack(learner.encoder, recipe, step, {"arms": REACH})
            learner.backprop(groups)
            optimiser.step()
            queries.extend(group.queries for group in groups)

    ours, theirs = best_times(steps, _plain_step(learner), rounds=3)
    return {
        "queries a second": sum(queries) / ours,
        "plain peft": SEQUENCES / theirs,
        "ratio": sum(queries) / ours / (SEQUENCES / theirs),
    }
