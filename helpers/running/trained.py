"""The steps that the training notebooks share: get a model, describe it, and check it."""

from collections.abc import Mapping, Sequence

import pandas as pd

from helpers.analysis import evaluation
from helpers.models.loading import load
from helpers.models.planner import Planner
from helpers.running import parameters
from helpers.running.train import default_path, train
from helpers.tasks.catalogue import find_task
from helpers.tasks.problems import Path, Problem
from helpers.training.settings import Options


def load_or_train(task: str, values: Mapping[str, object]) -> Planner:
    """The model that a training notebook's parameters ask for. Give `globals()` as the values.

    With the preset `shipped` this calls `helpers.load`, and with any other `helpers.train`.

    >>> load_or_train("scc", {"preset": "shipped"}).config.heads
    Loaded a trained model. To train one, with a seed of your own, set `preset`.
    4
    """
    preset, options = str(values["preset"]), Options.among(values)
    if preset == "shipped":
        planner = _load_for(task, options.checkpoint or task)
        print("Loaded a trained model. To train one, with a seed of your own, set `preset`.")
        return planner
    settings = parameters.settings(values)
    default = default_path(task, preset, settings.get("seed"), str(values["out"]))
    return train(
        task,
        preset,
        checkpoint=options.checkpoint or default,
        snapshot_every=options.snapshot_every,
        overwrite=options.overwrite,
        device=options.device,
        **settings,  # type: ignore[arg-type]  # `train` checks each
    )


def _load_for(task: str, checkpoint: str) -> Planner:
    planner = load(checkpoint)
    if not {*find_task(task).families} <= {*planner.task.families}:
        raise ValueError(
            f"{checkpoint} holds a model for the task {planner.task.name!r}, and this notebook is "
            f"for {task!r}. Name another checkpoint, or use train-{planner.task.name}."
        )
    return planner


def describe(planner: Planner) -> str:
    """A model's size, and how long and where it was trained, if its file says.

    >>> describe(helpers.load("trees").untrained())
    "Planner(task='trees', ...): it has no training log, so there are no curves to draw."
    """
    if not (log := planner.info.get("log")):
        return f"{planner}: it has no training log, so there are no curves to draw."
    length = f"{log[-1]['step']:,} steps, {log[-1]['queries']:,} queries"
    return f"{planner}: {length}\n{planner.info['machine']}"


def repeat_evaluation(planner: Planner, stored: pd.DataFrame, n: int) -> pd.DataFrame:
    """Accuracy measured now on `n` problems a set, beside that of the `stored` counts.

    >>> planner = helpers.load("trees")
    >>> list(repeat_evaluation(planner, evaluation.stored_evaluation(planner, 10_000), 2))
    ['model', 'low', 'high', 'n', 'stored']
    """
    repeated = evaluation.accuracy(evaluation.evaluate(planner, n))
    return repeated[["model", "low", "high", "n"]].assign(
        stored=evaluation.accuracy(stored)["model"]
    )


def wrong_answers(planner: Planner, problems: Sequence[Problem]) -> list[tuple[Problem, Path]]:
    """Each problem on which the model writes no shortest path, with the path that it writes.

    >>> planner = helpers.load("trees")
    >>> len(wrong_answers(planner.untrained(), planner.sample("deep", 3)))
    3
    """
    answers = zip(problems, planner.solve(problems), strict=True)
    return [(problem, path) for problem, path in answers if not problem.is_shortest(path)]
