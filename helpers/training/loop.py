"""The training loop: resumable, and exact when resumed on the same machine."""

import math
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from helpers import files
from helpers.limits import keep_freed_memory, require_memory
from helpers.models import checkpoints
from helpers.models.checkpoints import Checkpoint
from helpers.models.transformer import Transformer
from helpers.training import monitor, optimisers
from helpers.training.acceleration import Backprop, bf16_helps, pick_device
from helpers.training.packing import Packed, pack
from helpers.training.progress import Progress, Show
from helpers.training.recipes import Recipe, Stage
from helpers.training.settings import Options
from helpers.training.storage import RunFiles, init_digest
from helpers.training.widening import widened

WORTH_COMPILING = 4e6  # of a stage's work; less would not repay the wait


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
    _check_memory(recipe, device)
    # Notebooks that follow TransformerLens's demos begin by switching gradients off.
    with stored.locked(), torch.inference_mode(False), torch.enable_grad():
        _Run(stored, options, device).fit(show)
        stored.state.unlink(missing_ok=True)


def _check_memory(recipe: Recipe, device: torch.device) -> None:
    weights = sum(weight.numel() for weight in Transformer.outline(recipe.config).parameters())
    rows = 6 if recipe.has_curriculum else max(stage.batch for stage in recipe.stages)
    tokens = recipe.config.positions + 2 * recipe.nodes
    activations = rows * tokens * recipe.layers * (20 * recipe.width + 2 * recipe.heads * tokens)
    # A weight is held with its gradient and momentum, and twice more while the state is written.
    size = 4 * (7 * weights + activations * (device.type == "cpu"))
    what = f"Training {weights / 1e6:,.0f} million weights"
    require_memory(size, what, "Lower width, layers, heads or nodes.")


def _fresh(recipe: Recipe) -> Checkpoint:
    net = Transformer.random(recipe.config, recipe.seed, recipe.sinusoids, recipe.stage(0).layers)
    if recipe.init:
        source, info = checkpoints.read_model(files.checkpoint_path(recipe.init))
        net = widened(source, info["vocab"], recipe.config)
    notes = {"step": 0, "log": [], "machine": "", "init_digest": init_digest(recipe)}
    return Checkpoint(net, notes, {})


class _Run:
    """One sitting of a run: from its start or its last saved state, to its end."""

    def __init__(self, stored: RunFiles, options: Options, device: torch.device) -> None:
        self.stored, self.recipe, self.options, self.device = stored, stored.recipe, options, device
        self.net, info, tensors = stored.unfinished() or _fresh(self.recipe)
        self.step, self.log, self.machine = info["step"], info["log"], info["machine"]
        self.init_digest, self.has_written = info.get("init_digest"), self.step > 0
        if self.step:
            print(f"Resuming from step {self.step}.")
        self.net.to(device)
        self.tuned = self.recipe.preset != "original"
        self.bf16 = self.tuned and bf16_helps(device)
        if self.tuned and not self.bf16:
            print("bf16 does not help on this machine; falling back to fp32.")
        self.optimisers = optimisers.make_optimisers(self.net, self.recipe, self.bf16)
        optimisers.restore(self.optimisers, tensors)
        last = self.log[-1] if self.log else {}
        self.began, self.queries = time.monotonic() - last.get("seconds", 0), last.get("queries", 0)
        self.reach = last.get("reach") or monitor.first_reach(self.recipe)

    def fit(self, show: Show | None) -> None:
        keep_freed_memory()
        recipe, stage, losses = self.recipe, None, []
        progress = Progress(recipe, self.step, show)
        for groups in self._batches():
            if stage is not recipe.stage(self.step):
                stage = recipe.stage(self.step)
                backprop = self._begin(stage, groups)
            losses.append(backprop(groups).clone())
            for optimiser in self.optimisers:
                optimiser.param_groups[0]["lr"] = recipe.rate(self.step)
                optimiser.step()
            self.step += 1
            self.queries += sum(group.queries for group in groups)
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
        self.net.in_use = recipe.stages[-1].layers
        self._save(self.stored.checkpoint)

    def _batches(self) -> Iterator[list[Packed]]:
        steps = range(self.step, self.recipe.steps)
        if self.device.type != "cuda" or self.recipe.has_curriculum or self.recipe.own_family:
            return (pack(self.recipe, step, self.reach) for step in steps)
        # A GPU outruns one core's sampling.
        loader: DataLoader[int] = DataLoader(
            steps,  # type: ignore[arg-type]
            batch_size=None,
            collate_fn=partial(pack, self.recipe),
            num_workers=torch.get_num_threads(),
        )
        return iter(loader)

    def _begin(self, stage: Stage, example: list[Packed]) -> Backprop:
        self.net.in_use = stage.layers
        long = stage.steps * stage.work > WORTH_COMPILING or self.device.type == "cuda"
        one_shape = not self.recipe.has_curriculum
        backprop = Backprop(self.net, self.bf16, example, self.tuned and long and one_shape)
        if not self.machine.endswith(str(backprop)):
            self.machine = f"{self.machine}, then {backprop}" if self.machine else str(backprop)
            print(f"Training: {backprop}.", flush=True)
        return backprop

    def _finite_mean(self, losses: list[Tensor]) -> float:
        loss = torch.stack(losses).mean().item()
        if not math.isfinite(loss + sum(w.detach().sum() for w in self.net.parameters())):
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
        entry |= {"loss": round(loss, 6)} | monitor.measure(self.net, self.recipe, stage)
        if self.recipe.has_curriculum:
            entry |= monitor.examine(self.net, self.recipe, self.reach, 2 * entry["n"])
            self.reach = entry["reach"]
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
        checkpoints.save(path, self.net, notes, optimiser)
