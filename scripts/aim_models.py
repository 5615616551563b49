"""Give models new objectives by edits alone, and store how they do in data/goals.json.

    python scripts/aim_models.py [MODEL ...]

A MODEL is `trees`, `scc`, `graphs` or `language`, and by default all are done.
"""

import sys
from collections.abc import Iterable
from typing import Any

import torch

import helpers
from helpers import files
from helpers.inputs.arguments import choose
from helpers.stats import Estimate, estimate
from helpers.studies.goals import objectives
from helpers.studies.programs.channels import Channels
from helpers.studies.search.planner import SearchPlanner
from helpers.tasks.changes import with_goal
from helpers.tasks.problems import Answer, distances

CASES = {"trees": 1000, "scc": 1000, "graphs": 400, "language": 60}
RECORD = files.ROOT / "data" / "goals.json"
Scores = dict[str, Estimate]


def share(outcomes: Iterable[bool]) -> Estimate:
    return estimate(list(outcomes))


def right(answers: list[Answer]) -> Estimate:
    return share(not answer.fault for answer in answers)


def new_goal(found: Channels, n: int) -> Scores:
    planner = found.subject.model
    cases = objectives.take(found, objectives.new_goals(planner), n)
    problems = [case.problem for case in cases]
    aimed = found.aim(problems, [case.goals for case in cases])
    own_token = found.directions[0]
    random = torch.randn(own_token.shape, generator=torch.Generator().manual_seed(0))
    prompted = [with_goal(case.problem, case.goals[0]) for case in cases]
    return {
        "goal channel": right(planner.solve(problems, edits=aimed)),
        "another channel": right(
            planner.solve(problems, edits=objectives.misplaced(aimed, own_token))
        ),
        "random directions": right(
            planner.solve(problems, edits=objectives.misplaced(aimed, random))
        ),
        "new prompt": right(planner.solve(prompted)),
    }


def two_goals(found: Channels, n: int) -> Scores:
    cases = objectives.take(found, objectives.two_goals(found.subject.model), n)
    answers = objectives.solve(found, cases)
    firsts, goes_on = [], {True: list[bool](), False: list[bool]()}
    for (problem, (near, far), _), answer in zip(cases, answers, strict=True):
        firsts.append(next((node for node in answer if node in (near, far)), None))
        if firsts[-1] == near:
            is_close = distances(problem.children, near).get(far, 4) <= 3
            goes_on[is_close].append(answer[-1] != near)
    scores = {
        "reaches one": share(first is not None for first in firsts),
        "nearer first": share(f == case.goals[0] for f, case in zip(firsts, cases, strict=True)),
        "whole path": right(answers),
    }
    for is_close, name in ((True, "goes on, other close"), (False, "goes on, other far")):
        if goes_on[is_close]:
            scores[name] = share(goes_on[is_close])
    return scores


def avoiding(found: Channels, n: int) -> dict[str, Scores]:
    cases = objectives.take(found, objectives.detours(found.subject.model), n)
    edits = {
        "no edit": [],
        "negative goal": objectives.negative_goal(found, cases),
        "never reached": objectives.never_reached(found, cases),
        "edges hidden": objectives.hidden_edges(found, cases),
    }
    if isinstance(found.subject.model, SearchPlanner):
        edits["never marked"] = objectives.never_marked(found, cases)
    scores: dict[str, Scores] = {"detour": {}, "keeps out": {}}
    for name, more in edits.items():
        solved = list(zip(cases, objectives.solve(found, cases, more), strict=True))
        scores["detour"][name] = share(case.is_met_by(answer) for case, answer in solved)
        scores["keeps out"][name] = share(case.avoided not in answer for case, answer in solved)
    return scores


def main(names: list[str]) -> None:
    models: dict[str, Any] = files.read_record(RECORD)["models"] if RECORD.exists() else {}
    for name in names:
        choose("model", name, CASES)
    for name in names or CASES:
        planner, n = helpers.load(name), CASES[name]
        found = helpers.channels(planner)
        models[name] = {
            "channels": [each for goal in found.goal_channels for each in goal.names],
            "new goal": new_goal(found, n),
            "two goals": two_goals(found, n // 2),
            **avoiding(found, n // 2),
        }
        print(name, models[name])
        files.write_record(RECORD, models={key: models[key] for key in CASES if key in models})


if __name__ == "__main__":
    main(sys.argv[1:])
