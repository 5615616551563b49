"""The model that a training notebook's parameters ask for."""

from collections.abc import Mapping
from typing import Any

from helpers.models.loading import load
from helpers.models.planner import Planner
from helpers.running import parameters
from helpers.running.train import default_path, train
from helpers.tasks.catalogue import find_task


def load_or_train(task: str, values: Mapping[str, Any]) -> Planner:
    """`helpers.load` with the preset `shipped`, and otherwise `helpers.train`. Give `globals()`.

    >>> load_or_train("scc", {"preset": "shipped", "checkpoint": None}).config.heads
    Loaded a trained model. To train one, with a seed of your own, set `preset`.
    4
    """
    preset, checkpoint = values["preset"], values["checkpoint"]
    if preset != "shipped":
        settings = parameters.settings(values)
        checkpoint = checkpoint or default_path(task, preset, settings.get("seed"), values["out"])
        options = {name: values[name] for name in ("snapshot_every", "overwrite", "device")}
        return train(task, preset, checkpoint=checkpoint, **options, **settings)
    planner = load(checkpoint or task)
    if not {*find_task(task).families} <= {*planner.task.families}:
        raise ValueError(
            f"{checkpoint} holds a model for the task {planner.task.name!r}, and this notebook is "
            f"for {task!r}. Name another checkpoint, or use train-{planner.task.name}."
        )
    print("Loaded a trained model. To train one, with a seed of your own, set `preset`.")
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
