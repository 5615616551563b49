"""The training loop: resumable, and exact when resumed on the same machine."""

import math
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from helpers import files
from helpers.models.checkpoints import Info, Stored
from helpers.training import batches, monitor, optimisers
from helpers.training.acceleration import allow_forks, bf16_helps, pick_device
from helpers.training.learners import Learner, LoopedModel, SmallModel, check_memory
from helpers.training.lora import LanguageModel
from helpers.training.packing import PADDING, Packed
from helpers.training.presets import Stage
from helpers.training.progress import Progress, Show
from helpers.training.recipes import Recipe
from helpers.training.settings import Options
from helpers.training.storage import RunFiles, init_digest


def make_learner(
    recipe: Recipe, device: torch.device, bf16: bool, state: Stored | None = None
) -> Learner:
    """The recipe's model as it begins, or as it was in an unfinished run's `state`."""
    kind = LanguageModel if recipe.in_words else LoopedModel if recipe.looped else SmallModel
    return kind(recipe, state, device, bf16)


def run(recipe: Recipe, path: Path, options: Options, show: Show | None = None) -> None:
    """Leave the recipe's model at `path`: train it, resume it, or find it finished."""
    stored = RunFiles(path, recipe)
    if path.is_dir():
        raise ValueError(f"checkpoint is the folder {path}. Name a file, such as {path}/model.")
    if path.exists() and not options.overwrite:
        stored.check_finished()
        return
    files.protect_shipped(path)
    stored.check_name()
    device = pick_device(options.device)
    check_memory(recipe, device)
    allow_forks()
    # Notebooks that follow TransformerLens's demos begin by switching gradients off.
    with stored.locked(), torch.inference_mode(False), torch.enable_grad():
        _Run(stored, options, device).fit(show)
        stored.state.unlink(missing_ok=True)


class _Run:
    """One sitting of a run: from its start or its last saved state, to its end."""

    def __init__(self, stored: RunFiles, options: Options, device: torch.device) -> None:
        self.stored, self.recipe, self.options = stored, stored.recipe, options
        saved = stored.unfinished(options.overwrite)
        info: Info = saved.info if saved else {"init_digest": init_digest(self.recipe)}
        self.step, self.log = info.get("step", 0), info.get("log", [])
        self.machine, self.init_digest = info.get("machine", ""), info.get("init_digest")
        self.has_written = self.step > 0
        if self.step:
            print(f"Resuming from step {self.step}.")
        wanted = self.recipe.preset != "original" and not self.recipe.looped
        bf16 = wanted and bf16_helps(device)
        self.fell_back = wanted and not bf16
        self.learner = make_learner(self.recipe, device, bf16, saved)
        weights = self.learner.matrices, self.learner.rest
        self.optimisers = optimisers.make_optimisers(*weights, self.recipe.weight_decay, bf16)
        optimisers.restore(self.optimisers, saved.optimiser if saved else {})
        last = self.log[-1] if self.log else {}
        self.began, self.queries = time.monotonic() - last.get("seconds", 0), last.get("queries", 0)
        self.tokens = last.get("tokens", 0)
        self.reach = self.recipe.first_reach | last.get("reach", {})

    def fit(self, show: Show | None) -> None:
        recipe, stage, losses = self.recipe, None, []
        progress = Progress(recipe, self.step, show)
        encoder, device = self.learner.encoder, self.learner.device
        for groups in batches.each_batch(recipe, encoder, self.step, lambda: self.reach, device):
            if stage is not recipe.stage(self.step):
                stage = recipe.stage(self.step)
                self._begin(stage, groups)
            losses.append(self.learner.backprop(groups))
            for optimiser in self.optimisers:
                optimiser.param_groups[0]["lr"] = recipe.rate(self.step)
                optimiser.step()
            self.step += 1
            self.queries += sum(group.queries for group in groups)
            self.tokens += sum(int((group.segments != PADDING).sum()) for group in groups)
            progress.advance(self.step)

            logging = self.step % recipe.log_interval(self.step) == 0 or self.step == recipe.steps
            snapshot = self.options.snapshot_every and self.step % self.options.snapshot_every == 0
            if logging or snapshot:  # checked only before a write, since the check stalls a GPU
                loss = self._finite_mean(losses)
            if logging:
                self._measure(recipe.stage(self.step - 1), loss)
                losses.clear()
                progress.report(self.log)
            if snapshot:
                self._save(self.stored.snapshot(self.step))
            if logging:
                self._save(self.stored.state, optimisers.flatten(self.optimisers))
        progress.bar.close()
        self._save(self.stored.checkpoint)

    def _begin(self, stage: Stage, example: Sequence[Packed]) -> None:
        self.learner.begin(stage, example)
        if not self.machine.endswith(how := str(self.learner)):
            self.machine = f"{self.machine}, then {how}" if self.machine else how
            why = " bf16 does not help on this machine; falling back to fp32." * self.fell_back
            print(f"Training: {how}.{why}", flush=True)

    def _finite_mean(self, losses: list[Tensor]) -> float:
        loss = torch.stack(losses).mean().item()
        if not math.isfinite(loss + sum(weight.detach().sum() for weight in self.learner.weights)):
            kept = "nothing was saved"
            if self.log:
                kept = f"step {self.log[-1]['step']} is kept in {self.stored.state}"
            raise FloatingPointError(
                f"The loss turned NaN by step {self.step}; {kept}. Try a lower learning_rate."
            )
        return loss

    def _measure(self, stage: Stage, loss: float) -> None:
        seconds = round(time.monotonic() - self.began, 1)
        entry: monitor.Entry = {"step": self.step, "seconds": seconds, "queries": self.queries}
        entry |= {"tokens": self.tokens} if self.recipe.asks_prosqa else {}
        entry |= {"loss": round(loss, 6)} | monitor.measure(self.learner, stage, self.reach)
        self.reach = entry.get("reach", self.reach)
        self.log.append(entry)

    def _save(self, path: Path, optimiser: dict[str, Tensor] | None = None) -> None:
        if not self.has_written:  # not sooner, so that a run that fails at once costs nothing
            self.stored.clear_snapshots(self.options.overwrite)
            self.has_written = True
        notes = {
            "recipe": self.recipe.stored(),
            "seed": self.recipe.seed,
            "step": self.step,
            "log": self.log,
            "machine": self.machine,
            "init_digest": self.init_digest,
        }
        self.learner.save(path, notes, optimiser)
