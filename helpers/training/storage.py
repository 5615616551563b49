"""The files of one run, and the rules that keep two runs from being mixed."""

import re
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from helpers import files
from helpers.models import checkpoints
from helpers.models.checkpoints import Damaged, Info, Stored
from helpers.models.formats import Format
from helpers.training.presets import DEFAULTS
from helpers.training.recipes import Recipe, by_name, read_init
from helpers.training.settings import Settings

STATE = ".state.safetensors"


def as_begun(settings: Settings, checkpoint: Path, overwrite: bool) -> tuple[Settings, bool | None]:
    """What a call leaves to `init`, and whether the model is looped, as when the run began.

    Since then that file may have been deleted, and another release may read it in another way.
    """
    state = files.beside(checkpoint, STATE)
    path = checkpoint if checkpoint.is_file() and not overwrite else state
    if not (settings.init and path.is_file()):
        return settings, None
    try:
        begun = checkpoints.read_stored(path).info["recipe"]
    except Damaged:  # the run refuses it, or passes over it
        return settings, None
    if not (begun and begun.get("init")) or DEFAULTS[begun["task"]].pretrained:
        return settings, None
    inherited = {name: begun[name] for name in ("layers", "heads", "width")}
    if begun.get("format"):
        inherited["format"] = Format(**begun["format"])
    if DEFAULTS[begun["task"]].first_reach:  # only a curriculum asks how far `init` has got
        inherited["grow"] = begun["grow"]
    return settings.model_copy(update=inherited | settings.given()), begun.get("looped", False)


def init_digest(recipe: Recipe) -> str | None:
    """Of the weights that the run starts from, if that file is still there."""
    if not (start := read_init(recipe.task, recipe.init)):
        return None
    return checkpoints.digest(start.model().state_dict() if start.is_ordinary else start.weights)


def differences(info: Info, recipe: Recipe) -> list[str]:
    """How the run that wrote a file differs from this one."""
    if not info["recipe"]:
        return ["it was saved, not trained here"]
    here = recipe.stored()
    # A setting that a file predates had its default.
    there = {name: getattr(Recipe, name, None) for name in here} | info["recipe"]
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

    def snapshot(self, step: int) -> Path:
        return files.beside(self.checkpoint, f"-step-{step:06}.safetensors")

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
