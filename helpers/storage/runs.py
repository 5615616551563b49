"""The files of one run, and the rules that keep two runs from being mixed."""

import re
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from helpers import files
from helpers.inputs.recipes import by_name, read_init
from helpers.inputs.settings import Options
from helpers.storage import checkpoints
from helpers.storage.checkpoints import Info, Stored
from helpers.storage.sealed import Damaged, digest
from helpers.training.learner import Learner
from helpers.training.recipe import Entry, Recipe

STATE = ".state.safetensors"


def as_begun(checkpoint: Path, overwrite: bool) -> Info | None:
    """The metadata of the run at this path, if there is one and it began from another model.

    Since then `init` may have been deleted, and another release may read it in another way.
    """
    path = checkpoint if checkpoint.is_file() and not overwrite else files.beside(checkpoint, STATE)
    if not path.is_file():
        return None
    try:
        info = checkpoints.read_stored(path).info
    except Damaged:  # the run refuses it, or passes over it
        return None
    return info if info["recipe"] and info["recipe"].get("init") else None


def init_digest(recipe: Recipe) -> str | None:
    """Of the weights that the run starts from, if that file is still there."""
    if not (start := read_init(recipe.init)):
        return None
    return digest(start.weights if start.kind else start.model().state_dict())


def differences(info: Info, recipe: Recipe) -> list[str]:
    """How the run that wrote a file differs from this one."""
    if not info["recipe"]:
        return ["it was saved, not trained here"]
    here = recipe.stored()
    there = recipe.upgraded(dict(info["recipe"]))
    there["init"] = there["init"] and by_name(there["init"])
    if info.get("init_digest") and (now := init_digest(recipe)):
        if now == info["init_digest"]:  # the same weights, wherever they are now
            there["init"] = recipe.init
        elif there["init"] == recipe.init:
            return [f"init ({recipe.init} has other weights now)"]
    return [
        f"{'steps by stage' if name == 'stages' else name} ({old} there, {new} here)"
        for name in here | there
        if (old := there.get(name)) != (new := here.get(name))
    ]


@dataclass(frozen=True)
class RunFiles:
    checkpoint: Path
    recipe: Recipe

    @property
    def state(self) -> Path:
        return files.beside(self.checkpoint, STATE)

    def check(self, path: Path, info: Info) -> None:
        """Refuse the checkpoint or the state, if another run wrote it."""
        if changed := differences(info, self.recipe):
            remedy = "delete that file" if path == self.state else "pass overwrite=True"
            raise ValueError(
                f"{path} was trained with other settings: {'; '.join(changed)}. "
                f"Restore them, give another checkpoint path, or {remedy} to start again."
            )

    def check_finished(self) -> None:
        info = checkpoints.read_stored(self.checkpoint).info
        self.check(self.checkpoint, info)
        if info["step"] != self.recipe.steps:
            raise ValueError(
                f"{self.checkpoint} is a snapshot of step {info['step']} of {self.recipe.steps}. "
                "Move it, give another checkpoint path, or pass overwrite=True."
            )

    def check_name(self) -> None:
        """`m` and `m.safetensors` would share their state and snapshots."""
        for other in (files.beside(self.checkpoint, end) for end in ("", files.SUFFIX)):
            if other != self.checkpoint and other.is_file():
                raise ValueError(
                    f"{other} exists, and would share its snapshots with {self.checkpoint}. "
                    "Give that path, or another name."
                )

    def locked(self) -> AbstractContextManager[None]:
        name = files.beside(self.checkpoint, files.SUFFIX).name
        busy = f"Another run is training {self.checkpoint}. Wait, or give another path."
        return files.locked(self.checkpoint.with_name(f".{name}.lock"), busy)

    def unfinished(self, overwrite: bool) -> Stored | None:
        """The state to resume from. With `overwrite`, a damaged one is passed over."""
        # Release 0.1 cut any name at its last dot. Its files are those without a digest.
        cut = self.checkpoint.with_name(self.checkpoint.stem + STATE)
        with suppress(Damaged) if overwrite else nullcontext():
            if not self.state.exists() and cut.exists():
                info = checkpoints.read_stored(cut).info
                if "digest" not in info and not differences(info, self.recipe):
                    cut.replace(self.state)
            if self.state.exists():
                saved = checkpoints.read_stored(self.state)
                self.check(self.state, saved.info)
                return saved
        return None

    def clear_snapshots(self, overwrite: bool) -> None:
        """Keep a series to one run. An earlier run's are deleted on `overwrite`, or else moved."""
        pattern = re.escape(files.beside(self.checkpoint, "-step-").name) + r"\d{6,}\.safetensors"
        found = [p for p in self.checkpoint.parent.iterdir() if re.fullmatch(pattern, p.name)]
        start = files.checkpoint_path(self.recipe.init).resolve() if self.recipe.init else None
        for path in found:
            if overwrite and path.resolve() != start:
                path.unlink()
                continue
            folder = files.beside(self.checkpoint, "-earlier")
            folder.mkdir(exist_ok=True)
            moved = path.replace(folder / f"{path.stem}-{files.sha256(path)[:8]}{files.SUFFIX}")
            print(f"Moved a snapshot of an earlier run to {moved}.")


class Run:
    """One sitting of a run: from its start or its last saved state, to its end."""

    def __init__(self, stored: RunFiles, options: Options) -> None:
        self.stored, self.options = stored, options
        self.checkpoint, self.state = stored.checkpoint, stored.state
        self.saved = stored.unfinished(options.overwrite)
        info: Info = self.saved.info if self.saved else {"init_digest": init_digest(stored.recipe)}
        self.step: int = info.get("step", 0)
        self.log: list[Entry] = info.get("log", [])
        self.machine: str = info.get("machine", "")
        self.init_digest = info.get("init_digest")
        self.has_written = self.step > 0
        self.notice = ""  # printed after how it trains

        last = self.log[-1] if self.log else {}
        self.began = time.monotonic() - last.get("seconds", 0)
        self.totals = Counter(
            {name: last[name] for name in stored.recipe.count([]) if name in last}
        )

    @property
    def snapshot(self) -> Path:
        return files.beside(self.checkpoint, f"-step-{self.step:06}.safetensors")

    @property
    def wants_snapshot(self) -> bool:
        every = self.options.snapshot_every
        return every > 0 and self.step % every == 0

    def note_machine(self, how: str) -> None:
        if not self.machine.endswith(how):
            self.machine = f"{self.machine}, then {how}" if self.machine else how
            print(f"Training: {how}.{self.notice}", flush=True)

    def advance(self, counts: Mapping[str, int]) -> None:
        self.step += 1
        self.totals.update(counts)

    def record(self, loss: float, measured: Entry) -> None:
        seconds = round(time.monotonic() - self.began, 1)
        so_far = {"step": self.step, "seconds": seconds, **self.totals}
        self.log.append(so_far | {"loss": round(loss, 6)} | measured)

    def write(
        self, path: Path, learner: Learner, optimiser: Mapping[str, Tensor] | None = None
    ) -> None:
        if not self.has_written:  # not sooner, so that a run that fails at once costs nothing
            self.stored.clear_snapshots(self.options.overwrite)
            self.has_written = True
        notes = {
            "recipe": self.stored.recipe.stored(),
            "seed": self.stored.recipe.seed,
            "step": self.step,
            "log": self.log,
            "machine": self.machine,
            "init_digest": self.init_digest,
        }
        learner.save(path, notes, optimiser)
