"""A sweep's results.csv: a row for each run. docs/formats.md lists the columns."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from helpers import drawing, files, registry
from helpers.analysis.evaluation import accuracy, stored_evaluation
from helpers.interop.loading import load
from helpers.running import grids, notebooks
from helpers.running.sweep_run import MODEL, RESULT


def verdict_columns(claims: Sequence[Mapping[str, object]]) -> dict[str, object]:
    """From a claims.json. Version 1 of the tests stored no version, and no causal verdicts.

    >>> verdict_columns([{"id": "C1", "verdict": "partly"}])
    {'C1': 'partly', 'claims_version': 1}
    """
    columns = {f"{claim['id']}": claim["verdict"] for claim in claims}
    columns |= {f"causal {claim['id']}": claim["causal"] for claim in claims if "causal" in claim}
    return columns | {"claims_version": claims[0].get("version", 1)}


def write_row(run: grids.Run, folder: Path) -> None:
    """Gather what the run's notebooks left into result.json, which marks it as finished."""
    run, task, planner = grids.with_sample_sizes(run), grids.task(run), load(folder / MODEL)
    recipe, size = planner.info["recipe"], run["evaluation_size"]
    # A language model's layers, heads and width are not settings, and its recipe has 0 for them.
    unset = ("layers", "heads", "width", "sinusoids") if task == "language" else ()
    row = {key: recipe[key] for key in grids.KEYS if key in recipe and key not in unset}
    row |= {key: run[key] for key in grids.SAMPLE_SIZES}
    scores = accuracy(stored_evaluation(planner, size))["model"]
    row |= {f"accuracy {name} {order}": value for (name, order), value in scores.items()}
    for name in registry.SWEEP_MEASURES:
        row[name] = registry.find(registry.SWEEP_MEASURES, name)(planner, math.ceil(size / 10))
    if task in notebooks.PAPERS_TASKS:
        row |= verdict_columns(json.loads((folder / "claims.json").read_text(encoding="utf-8")))
        row |= files.read_record(folder / "circuit.json")[task]
    row |= {key: planner.info[key] for key in ("machine", "commit")}
    files.write_record(folder / RESULT, row=row)


def summarise(runs: Mapping[Path, grids.Run], out: Path) -> pd.DataFrame:
    """Write results.csv and summary.png, from the runs by folder."""
    rows = []
    for folder, run in runs.items():
        found = files.read_record(folder / RESULT)["row"] if (folder / RESULT).exists() else {}
        rows.append({"run": folder.name, "status": "done" if found else "failed"} | run | found)
    table = pd.DataFrame(rows).assign(format_version=files.FORMAT_VERSION).convert_dtypes()
    (out / "summary.png").unlink(missing_ok=True)  # it shows an earlier table
    files.write(out / "results.csv", table.to_csv(index=False, lineterminator="\n"))
    if (table["status"] == "done").any():
        files.write(out / "summary.png", drawing.sweep_summary(table).encode(dpi=120))
    return table
