"""One run of a sweep: train a model in a folder, test it, and keep a row of results there."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from helpers import files
from helpers.analysis.evaluation import accuracy, reach, stored_evaluation
from helpers.analysis.verdicts import sweep_columns
from helpers.models import checkpoints
from helpers.models.loading import load
from helpers.running import grids, parameters, runner
from helpers.training.recipes import ARCHITECTURE
from helpers.training.storage import differences

MODEL, STATE, EVALUATION = "model.safetensors", "model.state.safetensors", "model.evaluation.json"
RESULT, ERROR = "result.json", "error.txt"
FEW = 100  # problems a set for a language model, which is a hundred times as slow


def _with_sample_sizes(run: grids.Run) -> grids.Run:
    usual = runner.SMOKE_SIZES if run["preset"] == "smoke" else dict(parameters.Study())
    if grids.recipe(run).in_words and run["preset"] != "smoke":
        usual["evaluation_size"] = FEW
    return {name: usual[name] for name in grids.SAMPLE_SIZES} | run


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
    evaluation, size = best.with_name(EVALUATION), _with_sample_sizes(run)["evaluation_size"]
    with suppress(OSError, ValueError):
        if files.read_record(evaluation)["n"] == size:
            files.write(folder / EVALUATION, evaluation.read_bytes())


def _row(run: grids.Run, folder: Path) -> dict[str, object]:
    task, planner = grids.task(run), load(folder / MODEL)
    counts = stored_evaluation(planner, run["evaluation_size"])
    scores = accuracy(counts)["model"]
    recipe = planner.info["recipe"]
    # A language model's layers, heads and width are not settings, and its recipe has 0 for them.
    unset = ARCHITECTURE if planner.task.in_words else ()
    row = {key: recipe[key] for key in grids.KEYS if key in recipe and key not in unset}
    row |= {key: run[key] for key in grids.SAMPLE_SIZES}
    row |= {f"accuracy {name} {order}": value for (name, order), value in scores.items()}
    row |= {"reach": reach(counts)} if "two bare chains" in planner.task.extra_sets else {}
    if task in runner.PAPERS_TASKS:
        row |= sweep_columns(json.loads((folder / "claims.json").read_text(encoding="utf-8")))
        row |= files.read_record(folder / "circuit.json")[task]
    return row | {"machine": planner.info["machine"], "commit": planner.info["commit"]}


def run_one(run: grids.Run, folder: Path) -> None:
    """Training resumes by itself; result.json, written last, marks the run as finished."""
    run, checkpoint = _with_sample_sizes(run), str(folder / MODEL)
    training = {"checkpoint": checkpoint, "sample_size": min(100, run["evaluation_size"])}
    models = {"trees": None, "scc": None, grids.task(run): checkpoint}
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):  # a Slurm job can outlive the sweep that submitted it
        if (folder / RESULT).exists():
            return
        (folder / ERROR).unlink(missing_ok=True)
        with (folder / "log.txt").open("a", buffering=1, encoding="utf-8") as log:
            runner.execute(run["notebook"], folder, run | training, log)
            if grids.task(run) in runner.PAPERS_TASKS:
                runner.execute("claims", folder, run | models, log)
        files.write_record(folder / RESULT, row=_row(run, folder))
