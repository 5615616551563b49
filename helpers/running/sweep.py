"""Train and test a model at every point of a grid, on this machine or through Slurm."""

import json
import subprocess
import time
from concurrent.futures import as_completed
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from helpers import drawing, files
from helpers.running import grids, runner


def run_one(run: grids.Run, folder: Path) -> None:
    """Training resumes by itself; result.json, written last, marks the run as finished."""
    from helpers.analysis.evaluation import accuracy, reach, stored_evaluation
    from helpers.models.loading import load

    task, checkpoint = grids.task(run), folder / "model.safetensors"
    values = (runner.SMOKE_SIZES if run["preset"] == "smoke" else {}) | run
    values["sample_size"] = min(100, values.get("evaluation_size", 100))
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "log.txt").open("a", buffering=1, encoding="utf-8") as log:
        runner.execute(run["notebook"], folder, values | {"checkpoint": str(checkpoint)}, log)
        models = {"trees": None, "scc": None, task: str(checkpoint)}
        runner.execute("claims", folder, values | models, log)

    planner = load(checkpoint)
    counts = stored_evaluation(planner, 1)
    scores = accuracy(counts)["model"]
    claims = json.loads((folder / "claims.json").read_text(encoding="utf-8"))
    recipe = planner.info["recipe"]
    row = {key: recipe[key] for key in grids.KEYS if key in recipe}
    row |= {"n": values.get("n", 1000), "evaluation_size": values.get("evaluation_size", 10_000)}
    row |= {f"accuracy {name} {order}": value for (name, order), value in scores.items()}
    row |= {"reach": reach(counts)} if task == "trees" else {}
    row |= {claim["id"]: claim["verdict"] for claim in claims}
    row |= files.read_record(folder / "circuit.json")[task]
    row |= {"machine": planner.info["machine"], "commit": planner.info["commit"]}
    files.write_record(folder / "result.json", row=row)


def _attempt(run: grids.Run, folder: Path) -> None:
    (folder / "error.txt").unlink(missing_ok=True)
    try:
        run_one(run, folder)
    except Exception as error:  # one failure must not stop the rest
        files.write(folder / "error.txt", f"{type(error).__name__}: {error}\n")
    done = (folder / "result.json").exists()
    print(f"{folder.name}: {'done' if done else 'FAILED'}", flush=True)


def _on_slurm(jobs: list[partial], out: Path, options: dict[str, Any]) -> None:
    try:
        import submitit
    except ImportError:
        raise ValueError(
            "The slurm executor needs submitit: run `pip install '.[slurm]'` in the checkout."
        ) from None
    try:
        executor = submitit.SlurmExecutor(out / "slurm")
    except RuntimeError:
        raise ValueError("Slurm's srun is not on the PATH. Use a login node, or 'local'.") from None
    options = {"time": "120", "cpus-per-task": "2"} | options
    executor.update_parameters(
        job_name=out.name,
        time=options.pop("time"),
        additional_parameters=options,
        setup=["export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK"],
    )
    submitted = executor.submit_array(jobs)
    print(f"Submitted {len(submitted)} jobs; their logs are in {out / 'slurm'}.", flush=True)
    try:
        while _queued(submitted[0].job_id.partition("_")[0]):
            time.sleep(10)
    except BaseException:
        for job in submitted:
            job.cancel(check=False)
        raise


def _queued(job_id: str) -> bool:
    """Ask squeue: on a cluster without accounting, submitit waits for ever on a killed job."""
    answer = subprocess.run(["squeue", "-h", "-j", job_id], capture_output=True, text=True)
    return "Invalid job id" not in answer.stderr if answer.returncode else bool(answer.stdout)


def sweep(
    grid: Path, out: Path, executor: str, workers: int, slurm: dict[str, str]
) -> pd.DataFrame:
    """Finish every run of the grid, and write results.csv and summary.png to `out`."""
    runs, out = grids.read(grid), out.resolve()
    for name in runs:  # a damaged or newer result should stop the sweep now, not at its end
        if (out / name / "result.json").exists():
            files.read_record(out / name / "result.json")
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock", timeout=0):
            left = [name for name in runs if not (out / name / "result.json").exists()]
            print(f"{len(runs)} runs, {len(runs) - len(left)} already finished.", flush=True)
            jobs = [partial(_attempt, runs[name], out / name) for name in left]
            if jobs and executor == "slurm":
                _on_slurm(jobs, out, slurm)
            elif jobs:
                with runner.pool(jobs, workers) as futures:
                    list(as_completed(futures))
    except Timeout:
        raise ValueError(
            f"Another sweep is writing to {out}. Wait, or give another --out."
        ) from None

    rows = []
    for name, run in runs.items():
        result = out / name / "result.json"
        found = files.read_record(result)["row"] if result.exists() else {}
        rows.append({"run": name, "status": "done" if found else "failed"} | run | found)
    table = pd.DataFrame(rows).assign(format_version=files.FORMAT_VERSION).convert_dtypes()
    files.write(out / "results.csv", table.to_csv(index=False, lineterminator="\n"))
    if (table["status"] == "done").any():
        files.write(out / "summary.png", drawing.sweep_summary(table).encode(dpi=120))
    return table
