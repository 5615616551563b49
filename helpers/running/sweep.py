"""Train and test a model at every point of a grid, on this machine or through Slurm."""

from collections import defaultdict
from concurrent.futures import as_completed
from functools import partial
from pathlib import Path

import pandas as pd

from helpers import files
from helpers.inputs.arguments import choose
from helpers.running import grids, kernels, sweep_table
from helpers.running import slurm as cluster
from helpers.running.sweep_run import ERROR, RESULT, adopt_weights, train_and_test

Runs = dict[Path, grids.Run]  # by folder


def _here(runs: Runs, workers: int) -> None:
    """A run that fails, or is killed, leaves its reason and does not stop the rest."""
    jobs = [partial(train_and_test, run, folder) for folder, run in runs.items()]
    with kernels.pool(jobs, workers) as futures:
        folders = dict(zip(futures, runs, strict=True))
        for future in as_completed(futures):
            folder = folders[future]
            try:
                future.result()
                sweep_table.write_row(runs[folder], folder)
                print(f"{folder.name}: done", flush=True)
            except Exception as error:
                files.write(folder / ERROR, f"{type(error).__name__}: {error}\n")
                print(f"{folder.name}: FAILED", flush=True)


def _on_slurm(runs: Runs, out: Path, options: cluster.Options) -> None:
    jobs = [partial(_here, {folder: run}, 1) for folder, run in runs.items()]
    cluster.run(jobs, out.name, out / "slurm", options)
    for folder in runs:
        if not (folder / RESULT).exists() and not (folder / ERROR).exists():
            reason = "It was cancelled, or ran out of memory, or ran out of time too often."
            files.write(folder / ERROR, f"Slurm ended the job. {reason} See {out / 'slurm'}\n")


def _rounds(runs: Runs) -> list[Runs]:
    """One run of each model first, so that the others can take its weights."""
    first: Runs = {}
    later: Runs = {}
    models = set()
    for folder, run in runs.items():
        model = grids.model_name(folder.name)
        (later if model in models else first)[folder] = run
        models.add(model)
    return [part for part in (first, later) if part]


def _prepare(runs: Runs, out: Path) -> None:
    folders_of = defaultdict(list)  # earlier grids' folders too
    for folder in sorted(out.iterdir()):
        folders_of[grids.model_name(folder.name)].append(folder)
    for folder, run in runs.items():
        adopt_weights(run, folder, folders_of[grids.model_name(folder.name)])
        (folder / ERROR).unlink(missing_ok=True)


def sweep(
    grid: files.Location,
    out: files.Location,
    executor: str = "local",
    workers: int = 0,
    slurm: cluster.Options | None = None,
) -> pd.DataFrame:
    """Finish every run of the grid, and write results.csv and summary.png to `out`.

    Args:
        executor: `local` or `slurm`.
        workers: How many runs this machine takes at once; 0 is one a core.
        slurm: Options for sbatch.

    >>> sweep("mine.yaml", "results/mine", "slurm", slurm={"time": "1:00:00"})  # doctest: +SKIP
    """
    choose("executor", executor, ("local", "slurm"))
    out = files.expand(out).resolve()
    runs = {out / name: run for name, run in grids.read(grid).items()}
    with files.alone_in(out):
        left = {folder: run for folder, run in runs.items() if not (folder / RESULT).exists()}
        for folder in runs.keys() - left.keys():
            files.read_record(folder / RESULT)  # a damaged one stops the sweep now, not at its end
        print(f"{len(runs)} runs, {len(runs) - len(left)} already finished.", flush=True)
        for part in _rounds(left):
            _prepare(part, out)
            if executor == "slurm":
                _on_slurm(part, out, slurm or {})
            else:
                _here(part, workers)
        return sweep_table.summarise(runs, out)
