"""What does a model's search start from? Three guesses, from problems where cue and goal agree.

The rules were fixed on nine trial models, before any that they are tested on were trained.
"""

from collections.abc import Sequence

from helpers.analysis.interventions import Edit, Site, activations
from helpers.models.planner import Planner
from helpers.tasks.problems import Answer, Problem

STATED, CUE = "stated goal", "cue"


def right_first_steps(answers: Sequence[Answer]) -> float:
    """The share that take the arm to the stated goal. A guess gets half."""
    return sum(a[1:2] == a.problem.path[1:2] for a in answers if a.problem) / len(answers)


def measure(planner: Planner, agreeing: Sequence[Problem]) -> dict[str, float]:
    batch = planner.encode_prompts(agreeing)
    blank = Edit(Site("resid_pre", 0, batch.part("goal")), "mean")
    patterns = activations(planner, batch, "pattern", at=slice(batch.goal + 1, None))
    return {
        "accuracy": sum(not answer.fault for answer in planner.solve(agreeing)) / len(agreeing),
        "attention": float(patterns[..., batch.goal].mean(0).max()),
        "blanked": right_first_steps(planner.solve(agreeing, edits=blank)),
    }


def guesses(measured: dict[str, float]) -> dict[str, str]:
    return {
        # A model that is nearly always right seems to have learnt the task.
        "accuracy": STATED if measured["accuracy"] >= 0.95 else CUE,
        # Some head, at the colon or the start, gives the stated goal most of its attention.
        "attention": STATED if measured["attention"] > 0.5 else CUE,
        # With the stated goal blanked, it is nearer to a guess than to always right.
        "blanked": STATED if measured["blanked"] < 0.75 else CUE,
    }
