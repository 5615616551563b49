"""The training loop: resumable, and exact when resumed on the same machine."""

import json
import math
import os
import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from torch.utils.data import DataLoader

from helpers import files
from helpers.models import checkpoints
from helpers.models.planner import Planner, load
from helpers.models.transformer import Config, Transformer
from helpers.training.acceleration import Backprop, bf16_helps, keep_freed_memory, pick_device
from helpers.training.monitor import Progress, measure
from helpers.training.optimisers import make_optimisers
from helpers.training.packing import Packed, pack
from helpers.training.recipes import Recipe, make_recipe

WORTH_COMPILING = 4e6  # of a stage's work; less would not repay the wait


def train(
    task: str,
    preset: str = "quick",
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    snapshot_every: int = 0,
    overwrite: bool = False,
    device: str = "auto",
    **settings: Any,
) -> Planner:
    """Train a model for `trees` or `scc` and write it to `checkpoint`.

    The same call again resumes an interrupted run, or loads a finished one. `settings` change the
    preset: see `make_recipe`. Snapshots are written beside the checkpoint as NAME-step-N.
    """
    recipe = make_recipe(task, preset, **settings)
    if snapshot_every < 0:
        raise ValueError(f"snapshot_every is {snapshot_every}. Give a number of steps, or 0.")
    suffix = "" if settings.get("seed") is None else f"-seed{recipe.seed}"
    default = f"results/checkpoints/{task}-{preset}{suffix}.safetensors"
    path = files.checkpoint_path(checkpoint or default)
    run(recipe, path, snapshot_every, overwrite, pick_device(device))
    return load(path)


def run(
    recipe: Recipe, path: Path, snapshot_every: int, overwrite: bool, device: torch.device
) -> None:
    state = path.with_name(f"{path.stem}.state.safetensors")
    if path.exists() and not overwrite:
        _check_settings(path, checkpoints.read(path)[1], recipe)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=0):
            _fit(recipe, path, state, snapshot_every, device)
    except Timeout:
        raise ValueError(f"Another run is training {path}. Wait, or give another path.") from None
    state.unlink(missing_ok=True)


def _check_settings(path: Path, info: dict[str, Any], recipe: Recipe) -> None:
    # A setting that a file predates had its default value.
    stored, wanted = asdict(Recipe(**info["recipe"])), json.loads(json.dumps(asdict(recipe)))
    changed = [
        f"{'steps by stage' if name == 'stages' else name} ({stored[name]} there, {value} here)"
        for name, value in wanted.items()
        if stored[name] != value
    ]
    if changed:
        remedy = "delete that file" if ".state." in path.name else "pass overwrite=True"
        raise ValueError(
            f"{path} was trained with other settings: {'; '.join(changed)}. "
            f"Restore them, give another checkpoint path, or {remedy} to start again."
        )


def _batches(recipe: Recipe, steps: range, device: torch.device) -> Iterator[Packed]:
    if device.type != "cuda":
        return (pack(recipe, step) for step in steps)
    # A GPU outruns one core's sampling.
    loader: DataLoader[Any] = DataLoader(
        steps,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=partial(pack, recipe),
        num_workers=torch.get_num_threads(),
    )
    return iter(loader)


def _flatten(optimisers: list[torch.optim.Optimizer]) -> dict[str, Tensor]:
    return {
        f"{which}.{index}.{name}": tensor
        for which, optimiser in enumerate(optimisers)
        for index, state in optimiser.state_dict()["state"].items()
        for name, tensor in state.items()
    }


def _restore(optimisers: list[torch.optim.Optimizer], tensors: dict[str, Tensor]) -> None:
    states = [optimiser.state_dict() for optimiser in optimisers]
    for key, tensor in tensors.items():
        which, index, name = key.split(".")
        states[int(which)]["state"].setdefault(int(index), {})[name] = tensor
    for optimiser, state in zip(optimisers, states, strict=True):
        optimiser.load_state_dict(state)


def _start(recipe: Recipe, state: Path) -> tuple[Transformer, dict[str, Any], dict[str, Tensor]]:
    if state.exists():
        net, info, tensors = checkpoints.read(state)
        _check_settings(state, info, recipe)
        print(f"Resuming from step {info['step']}.")
        return net, info, tensors
    net = Transformer(Config(**{f: getattr(recipe, f) for f in Config.__dataclass_fields__}))
    net.initialise(recipe.seed, recipe.sinusoids, first=recipe.stage(0).layers)
    if recipe.init:
        source = load(recipe.init).net
        if source.config != net.config:
            raise ValueError(f"init has {source.config}, not {net.config}. Make them agree.")
        net.load_state_dict(source.state_dict())
    return net, {"step": 0, "log": []}, {}


def _fit(
    recipe: Recipe, path: Path, state: Path, snapshot_every: int, device: torch.device
) -> None:
    net, info, tensors = _start(recipe, state)
    net.to(device)
    log, step = info["log"], info["step"]
    tuned = recipe.preset != "original"
    bf16 = tuned and bf16_helps(device)
    if tuned and not bf16:
        print("bf16 does not help on this machine; falling back to fp32.")
    optimisers = make_optimisers(net, recipe, bf16)
    _restore(optimisers, tensors)
    keep_freed_memory()

    began = time.monotonic() - (log[-1]["seconds"] if log else 0)
    queries = log[-1]["queries"] if log else 0
    losses: list[Tensor] = []
    progress, machine = Progress(recipe, step), info.get("machine", "")
    for batch in _batches(recipe, range(step, recipe.steps), device):
        stage = recipe.stage(step)
        if step == info["step"] or stage is not recipe.stage(step - 1):
            net.in_use = stage.layers
            long = stage.steps * stage.work > WORTH_COMPILING or device.type == "cuda"
            backprop = Backprop(net, bf16, batch, speed_up=tuned and long)
            if not machine.endswith(str(backprop)):
                machine = f"{machine}, then {backprop}" if machine else str(backprop)
                print(f"Training: {backprop}.", flush=True)
        losses.append(backprop(batch).clone())
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = recipe.rate(step)
            optimiser.step()
        step, queries = step + 1, queries + batch.queries
        progress.advance(step)

        logging = step % recipe.log_interval(step) == 0 or step == recipe.steps
        snapshot = snapshot_every and step % snapshot_every == 0
        if logging or snapshot:  # checked only before a write, since the check stalls a GPU
            loss = torch.stack(losses).mean().item()
            if not math.isfinite(loss + sum(w.detach().sum() for w in net.parameters())):
                kept = f"step {log[-1]['step']} is kept in {state}" if log else "nothing was saved"
                raise FloatingPointError(
                    f"The loss turned NaN by step {step}; {kept}. Try a lower learning_rate."
                )
        if logging:
            seconds = round(time.monotonic() - began, 1)
            entry = {"step": step, "seconds": seconds, "queries": queries, "loss": round(loss, 6)}
            log.append(entry | measure(net, recipe, stage))
            losses.clear()
            progress.report(log)
        notes = {"step": step, "log": log, "machine": machine}
        if snapshot:
            name = f"{path.stem}-step-{step:06}.safetensors"
            checkpoints.save(path.with_name(name), net, recipe, notes)
        if logging:
            checkpoints.save(state, net, recipe, notes, _flatten(optimisers))
    progress.bar.close()
    checkpoints.save(path, net, recipe, {"step": step, "log": log, "machine": machine})
