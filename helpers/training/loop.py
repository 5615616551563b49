"""The training loop. It serves every task, and a run that is resumed ends with the same weights."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from helpers.storage.optimisers import flatten, restore
from helpers.storage.runs import Run
from helpers.training.learner import Learner
from helpers.training.optimisers import make_optimisers
from helpers.training.recipe import Recipe


def train(recipe: Recipe, learner: Learner, run: Run, on_step: Callable[[Run], None]) -> None:
    """From `run.step` to the recipe's end. `run` keeps the log, and writes the files."""
    optimisers = make_optimisers(learner.matrices, learner.rest, recipe.weight_decay, learner.bf16)
    restore(optimisers, run.saved.optimiser if run.saved else {})
    stage, losses = None, []

    for groups in recipe.batches(learner, run.step, run.log):
        if stage is not recipe.stage(run.step):
            stage = recipe.stage(run.step)
            learner.begin(stage, groups)
            run.note_machine(str(learner))

        losses.append(learner.backprop(groups))
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = recipe.rate(run.step)
            optimiser.step()
        run.advance(recipe.count(groups))

        logging = run.step % recipe.log_interval(run.step) == 0 or run.step == recipe.steps
        if logging or run.wants_snapshot:  # checked only before a write, since that stalls a GPU
            loss = _finite_mean(losses, learner, run)
        if logging:
            with torch.no_grad():
                run.record(loss, recipe.measure(learner, recipe.stage(run.step - 1), run.log))
            losses.clear()
        if run.wants_snapshot:
            run.write(run.snapshot, learner)
        if logging:
            run.write(run.state, learner, flatten(optimisers))
        on_step(run)

    run.write(run.checkpoint, learner)


def _finite_mean(losses: list[Tensor], learner: Learner, run: Run) -> float:
    loss = torch.stack(losses).mean().item()
    if not math.isfinite(loss + sum(weight.detach().sum() for weight in learner.weights)):
        kept = (
            f"step {run.log[-1]['step']} is kept in {run.state}" if run.log else "nothing is saved"
        )
        raise FloatingPointError(
            f"The loss turned NaN by step {run.step}; {kept}. Try a lower learning_rate."
        )
    return loss
