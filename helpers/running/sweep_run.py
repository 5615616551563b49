"""One run of a sweep: a folder in which a model is trained and tested."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from helpers import files
from helpers.running import grids, notebooks
from helpers.running.kernels import Kernel
from helpers.storage import checkpoints
from helpers.storage.runs import differences

MODEL, STATE, EVALUATION = "model.safetensors", "model.state.safetensors", "model.evaluation.json"
RESULT, ERROR = "result.json", "error.txt"


def _steps_trained(path: Path, run: grids.Run) -> int:
    """Of the run's own recipe: a missing, damaged or different model has none."""
    try:
        info = checkpoints.read_stored(path).info
    except (OSError, ValueError):
        return 0
    return 0 if differences(info, grids.recipe(run)) else int(info["step"])


def adopt_weights(run: grids.Run, folder: Path, others: Iterable[Path]) -> None:
    """Copy in the furthest-trained weights of the same model, from other runs' folders."""
    if (folder / MODEL).exists():
        return
    found = [path for other in others for name in (MODEL, STATE) if (path := other / name).exists()]
    steps = {path: _steps_trained(path, run) for path in found}
    best = max(steps, key=lambda path: steps[path], default=None)
    if best is None or steps[best] <= _steps_trained(folder / STATE, run):
        return
    print(f"{folder.name}: reusing the weights of {best.parent.name}", flush=True)
    files.write(folder / best.name, best.read_bytes())
    if best.name == MODEL:
        (folder / STATE).unlink(missing_ok=True)
    # A larger evaluation would be used as it is, and reported under the size that was asked for.
    evaluation, size = best.with_name(EVALUATION), grids.with_sample_sizes(run)["evaluation_size"]
    with suppress(OSError, ValueError):
        if files.read_record(evaluation)["n"] == size:
            files.write(folder / EVALUATION, evaluation.read_bytes())


def train_and_test(run: grids.Run, folder: Path, kernel: Kernel) -> None:
    """Run the training notebook, which resumes by itself, and then `claims` if they apply."""
    run, checkpoint = grids.with_sample_sizes(run), str(folder / MODEL)
    training = {"checkpoint": checkpoint, "sample_size": min(100, run["evaluation_size"])}
    models = {"trees": None, "scc": None, grids.task(run): checkpoint}
    # A Slurm job can outlive the sweep that submitted it, so the sweep's own lock is not enough.
    with files.alone_in(folder), (folder / "log.txt").open("a", encoding="utf-8") as log:
        notebooks.execute(run["notebook"], folder, run | training, log, kernel=kernel)
        if grids.task(run) in notebooks.PAPERS_TASKS:
            notebooks.execute("claims", folder, run | models, log, kernel=kernel)
