"""The programs in data/programs/, which scripts/decompile_models.py writes."""

import math
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from helpers import files
from helpers.inputs.arguments import choose
from helpers.interop.loading import load as load_planner
from helpers.models.planner import Planner
from helpers.stats import UNDEFINED, Estimate
from helpers.studies.programs.machine import Machine, Shape
from helpers.studies.programs.naming import Name
from helpers.studies.programs.program import Program

FOLDER = files.ROOT / "data" / "programs"
SHIPPED = ("trees", "scc")


def write(path: Path, program: Program, scores: dict[str, list[Estimate]], **more: object) -> None:
    weights = program.machine.state_dict()
    files.write_record(
        path,
        config=program.planner.config.stored(),
        fitted_to=program.fitted_to,
        steps=program.fitted_for,
        shapes=program.machine.shapes,
        names=program.names,
        weights={name: w.double().round(decimals=5).tolist() for name, w in weights.items()},
        scores=_as_stored(scores),
        **more,
    )


def _as_stored(scores: dict[str, list[Estimate]]) -> dict[str, list[Estimate | None]]:
    return {who: [None if math.isnan(e.value) else e for e in each] for who, each in scores.items()}


def add_scores(name: str, scores: dict[str, list[Estimate]]) -> None:
    path = FOLDER / f"{name}.json"
    record = files.read_record(path)
    record["scores"] |= _as_stored(scores)
    files.write_record(path, **{key: record[key] for key in record if key != "format_version"})


def _program(record: dict[str, Any], planner: Planner) -> Program:
    weights, shapes = record["weights"], [Shape(*shape) for shape in record["shapes"]]
    sizes = len(weights["stop"]), planner.config.heads, len(weights["layer0.gain"][0])
    with torch.random.fork_rng([]):
        machine = Machine(*sizes, shapes)
    empty = machine.state_dict()
    machine.load_state_dict({n: torch.tensor(w).view(empty[n].shape) for n, w in weights.items()})
    return Program(planner, machine, [Name(*name) for name in record["names"]], record["steps"])


def _scores(record: dict[str, Any]) -> dict[str, list[Estimate]]:
    return {
        who: [Estimate(*e) if e else UNDEFINED for e in each]
        for who, each in record["scores"].items()
    }


def load(name: str) -> Program:
    """What `helpers.decompile` gave for a shipped model, with its `tests`."""
    from helpers.studies.programs.evidence import table

    choose("stored program", name, SHIPPED)
    record = files.read_record(FOLDER / f"{name}.json")
    program = _program(record, load_planner(name))
    if program.fitted_to != record["fitted_to"]:
        raise ValueError(f"The weights of {name} have changed. Run scripts/decompile_models.py.")
    program.tests = table(name, _scores(record))
    return program


def _records() -> dict[str, dict[str, Any]]:
    """The shipped models' come first."""
    paths = sorted(FOLDER.glob("*.json"), key=lambda path: (path.stem not in SHIPPED, path.stem))
    return {path.stem: files.read_record(path) for path in paths}


def of_another_model(planner: Planner) -> Program | None:
    """A stored program of other weights, from a model of this shape and with our usual recipe."""
    for name, record in _records().items():
        is_alike = record["config"] == planner.config.stored() and "no-growth" not in name
        if is_alike and record["fitted_to"] != planner.checksum():
            return _program(record, planner)
    return None


def runs() -> pd.DataFrame:
    """For each stored run: its model's own score, the five tests, and each layer's main term."""
    from helpers.studies.programs.evidence import TARGETS

    rows = {}
    for name, record in _records().items():
        tests = dict(zip(TARGETS, _scores(record)["program"], strict=True))
        main = {f"layer {layer}": term for layer, term in enumerate(record["main_terms"])}
        rows[name] = {"the model's whole paths": Estimate(*record["accuracy"]), **tests, **main}
    return pd.DataFrame.from_dict(rows, orient="index")


def attention() -> pd.DataFrame:
    """For each stored run and layer, the share of the model's attention that is foretold."""
    rows = {name: [Estimate(*e) for e in each["attention"]] for name, each in _records().items()}
    return pd.DataFrame.from_dict(rows, orient="index").add_prefix("layer ")


def with_heads_off(name: str) -> pd.DataFrame:
    """For each head of the last test: how often the model is right without it, and the program."""
    rates = _records()[name]["with_heads_off"]
    columns = {f"head {head}": [Estimate(*e) for e in pair] for head, pair in rates.items()}
    return pd.DataFrame(columns, ["the model", "its program"])
