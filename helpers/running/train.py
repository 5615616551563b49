"""`train`: from a user's arguments to a planner, with live curves where someone is watching."""

import sys
from pathlib import Path

from helpers import files
from helpers.arguments import checked
from helpers.models.loading import load
from helpers.models.planner import Planner
from helpers.tasks.catalogue import find_task
from helpers.tasks.families import Source
from helpers.training import loop
from helpers.training.monitor import Entry
from helpers.training.progress import Show
from helpers.training.recipes import make_recipe
from helpers.training.settings import Options, Settings


@checked
def train(
    task: str,
    preset: str = "quick",
    *,
    checkpoint: files.Location | None = None,
    snapshot_every: int = 0,
    overwrite: bool = False,
    device: str = "auto",
    seed: int | None = None,
    layers: int | None = None,
    heads: int | None = None,
    width: int | None = None,
    nodes: int | None = None,
    edges: int | None = None,
    family: Source | None = None,
    order: str | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    grow: bool | None = None,
    sinusoids: bool | None = None,
    init: files.Location | None = None,
) -> Planner:
    """Train a model and write it to `checkpoint`.

    The same call again resumes an interrupted run, or loads a finished one. The keywords from
    `seed` on change the preset, and `None` keeps its value. docs/parameters.md describes them all.

    Args:
        task: `trees`, `scc`, `graphs` or `language`.
        preset: `smoke`, `quick`, `full` or `original`.
        checkpoint: A file. For `language` it may be a folder, which is then a peft adapter.
        family: One of the task's families, or your own generator or list of problems.
        init: A checkpoint to train on from. It may take fewer nodes and edges than the new model.
            For `language`, an adapter, or the name or folder of a model to tune in place of GPT-2.

    >>> train("trees", "smoke", checkpoint="results/try.safetensors", layers=2)
    Training: ...
    Planner(task='trees', layers=2, heads=1, width=128, nodes=16, edges=15)
    """
    given = dict(locals(), device=str(device))
    settings, options = Settings.among(given), Options.among(given)
    recipe = make_recipe(task, preset, **settings.given())
    path = files.checkpoint_path(options.checkpoint or default_path(task, preset, settings.seed))
    if recipe.in_words and path.suffix != files.SUFFIX:
        path /= files.ADAPTER
    loop.run(recipe, path, options, _live_curves())
    return load(path)


def default_path(task: str, preset: str, seed: int | None, out: files.Location = "results") -> Path:
    """A file for a small model, and a folder for a language model's adapter."""
    name = f"{task}-{preset}" if seed is None else f"{task}-{preset}-seed{seed}"
    return Path(out, "checkpoints", name if find_task(task).in_words else name + files.SUFFIX)


def _live_curves() -> Show | None:
    """Redraws one figure in Jupyter. Headless runners such as papermill ask for no input."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not getattr(getattr(shell, "kernel", None), "_allow_stdin", False):
        return None
    from IPython.display import DisplayHandle

    from helpers import drawing

    handle, shown = DisplayHandle(), False

    def show(log: list[Entry]) -> None:
        nonlocal shown
        (handle.update if shown else handle.display)(drawing.learning_curves(log))
        shown = True

    return show
