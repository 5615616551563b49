"""Decompile models, test their programs, and store both in data/programs/.

    python scripts/decompile_models.py [RUN ...]

A RUN is `trees`, `scc`, `trees-controls`, `scc-controls`, `handbuilt` or a name below. By default
all are done. Models that are not shipped are first trained into results/checkpoints/.
"""

import sys
from functools import partial
from typing import Any

import torch

import helpers
from helpers import files
from helpers.inputs.arguments import choose
from helpers.stats import estimate
from helpers.studies.handbuilt.variants import VARIANTS
from helpers.studies.programs import evidence, observing, stored
from helpers.studies.programs.program import Program

TRAINED: dict[str, dict[str, Any]] = {
    **{f"trees-quick-seed{seed}": {"task": "trees", "seed": seed} for seed in range(5)},
    "trees-quick-no-growth": {"task": "trees", "seed": 0, "grow": False},
    "scc-quick-seed0": {"task": "scc", "seed": 0},
}


def layers_of(program: Program) -> dict[str, int]:
    """The layer that writes each variable. It is -1 for each form of a token's own node."""
    writers = zip(program.variables, program.machine.written_by(), strict=True)
    return {name: layer for name, (layer, _) in writers}


def main_terms(program: Program) -> list[str]:
    """For each layer, the term that most raises the scores of what the last token reads."""
    names = ["own" if layer < 0 else name for name, layer in layers_of(program).items()]
    found = []
    trace = next(program.traces(observing.at_forks(program.planner, 48, "main terms")))
    for layer, log_patterns in zip(program.machine.layers, trace.log_patterns, strict=True):
        x, looks = trace.variables[: layer.match.shape[1]], log_patterns[:, :, -1].exp()
        preference = looks - looks.mean(-1, keepdim=True)
        raised = torch.einsum("htm,mpl,tpkl,phk->tm", layer.match, x[:, :, -1], x, preference)
        theirs, mine = divmod(int(raised.argmax()), len(raised))
        found.append(f"{names[mine]} @ {names[theirs]}" if raised.max() > 0.1 * len(looks) else "")
    return found


def differences_from_design(program: Program, design: dict[str, Any]) -> list[str]:
    """Where a hand-built model's program is not the one in its weights."""
    written: dict[int, str] = {}
    for name, layer in layers_of(program).items():
        # The layer that copies the goal also gathers each edge, which may take a second variable.
        if "goal" not in written.get(layer, ""):
            written[layer] = name
    goal, back = written.get(design["copy"], ""), [written.get(n, "") for n in design["back"]]
    matches = program.terms.query("kind == 'match' and weight > 2")
    faults = [] if "goal" in goal else [f"layer {design['copy']} does not copy the goal"]
    for k, (layer, latest, found) in enumerate(
        zip(design["back"], [goal, *back], back, strict=False), 1
    ):
        if not (
            found.startswith(f"back_{k}") and latest in {*matches[matches.layer == layer].mine}
        ):
            faults.append(f"layer {layer} does not go back from {latest} to the node {k} back")
    asked = {*matches[matches.layer == design["pick"]].mine}
    handed_over = written.get(design["pick"] - 1) if design["colon"] else None
    if "own" not in asked or not (asked >= {*back} or handed_over in asked):
        faults.append(f"layer {design['pick']} does not pick a child that the search has found")
    used = {-1, design["copy"], *design["back"], design["pick"], design["pick"] - design["colon"]}
    return faults + [f"layer {layer} writes {written[layer]}" for layer in written.keys() - used]


def check_handbuilt() -> None:
    """Their programs are short, so a short fit does."""
    faults = {}
    for name, options in VARIANTS.items():
        planner = helpers.handbuilt(**options)
        program = helpers.decompile(planner, steps=600)
        faults[name] = differences_from_design(program, planner.info["design"])
        print(name, faults[name] or "is given back", flush=True)
    files.write_record(files.ROOT / "data" / "handbuilt-programs.json", differences=faults)


def store(name: str) -> None:
    if name in TRAINED:
        checkpoint = files.ROOT / "results" / "checkpoints" / f"{name}{files.SUFFIX}"
        planner = helpers.train(preset="quick", checkpoint=checkpoint, **TRAINED[name])
    else:
        planner = helpers.load(name)
    program = helpers.decompile(planner)
    exam = evidence.Exam(program)
    scores = {"program": exam.scores(program)}
    stored.write(
        stored.FOLDER / f"{name}.json",
        program,
        scores,
        accuracy=estimate([answer.fault is None for answer in planner.solve(exam.paths)]),
        attention=exam.attention(program),
        with_heads_off=exam.with_heads_off(program),
        main_terms=main_terms(program),
    )
    print(
        name, evidence.table(planner.task.name, scores).map(str).to_string(), sep="\n", flush=True
    )


def add_controls(name: str) -> None:
    """One is another run's stored program, so these come after all the runs."""
    program = stored.load(name)
    stored.add_scores(name, evidence.controls(program, evidence.Exam(program)))
    print(name, stored.load(name).tests.map(str).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    every = {name: partial(store, name) for name in [*TRAINED, *stored.SHIPPED]}
    every |= {f"{name}-controls": partial(add_controls, name) for name in stored.SHIPPED}
    every["handbuilt"] = partial(check_handbuilt)
    for run in sys.argv[1:]:
        choose("run", run, every)
    for run in sys.argv[1:] or every:
        every[run]()
