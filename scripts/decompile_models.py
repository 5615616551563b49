"""Decompile models, test their programs, and store both in data/programs/.

    python scripts/decompile_models.py [RUN ...]

A RUN is one of the names below, and by default all are done. Those that are not shipped are first
trained into results/checkpoints/, which resumes.
"""

import sys
from typing import Any

import helpers
from helpers import files
from helpers.inputs.arguments import choose
from helpers.stats import estimate
from helpers.studies.programs import evidence, stored
from helpers.studies.programs.program import Program

# The other runs come first, since the shipped models' tests take their programs as a control.
TRAINED: dict[str, dict[str, Any]] = {
    **{f"trees-quick-seed{seed}": {"task": "trees", "seed": seed} for seed in range(5)},
    "trees-quick-no-growth": {"task": "trees", "seed": 0, "grow": False},
    "scc-quick-seed0": {"task": "scc", "seed": 0},
}


def main_terms(program: Program) -> list[str]:
    """For each layer, the term of matching with the largest positive weight."""
    matches = program.terms.query("kind == 'match' and weight > 0").sort_values("weight")
    largest = {term.layer: f"{term.mine} @ {term.theirs}" for term in matches.itertuples()}
    return [largest.get(layer, "") for layer in range(program.planner.config.layers)]


def store(name: str) -> None:
    if name in TRAINED:
        checkpoint = files.ROOT / "results" / "checkpoints" / f"{name}{files.SUFFIX}"
        planner = helpers.train(preset="quick", checkpoint=checkpoint, **TRAINED[name])
    else:
        planner = helpers.load(name)
    program = helpers.decompile(planner)
    exam = evidence.Exam(program)
    scores = {"program": exam.scores(program)}
    if name in stored.SHIPPED:
        scores |= evidence.controls(program, exam)
    stored.write(
        stored.FOLDER / f"{name}.json",
        program,
        scores,
        accuracy=estimate([answer.fault is None for answer in planner.solve(exam.paths)]),
        attention=exam.attention(program),
        main_terms=main_terms(program),
    )
    print(
        name, evidence.table(planner.task.name, scores).map(str).to_string(), sep="\n", flush=True
    )


if __name__ == "__main__":
    every = [*TRAINED, *stored.SHIPPED]
    for run in sys.argv[1:]:
        choose("run", run, every)
    for run in sys.argv[1:] or every:
        store(run)
