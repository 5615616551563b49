"""`train`: from a user's arguments to a planner, with live curves where someone is watching."""

import inspect
import sys
from pathlib import Path

from helpers import files
from helpers.arguments import misspelt
from helpers.models.loading import load
from helpers.models.planner import Planner
from helpers.tasks.catalogue import find_task
from helpers.training import loop
from helpers.training.monitor import Entry
from helpers.training.progress import Show
from helpers.training.recipes import recipe_for
from helpers.training.settings import Options, Settings
from helpers.training.storage import as_begun

PARAMETERS = Options.model_fields | Settings.model_fields


def train(task: str, preset: str = "quick", **parameters: object) -> Planner:
    """Train a model and write it to `checkpoint`.

    The same call again resumes an interrupted run, or loads a finished one. The keywords from
    `seed` on change the preset, and `None` keeps its value. docs/parameters.md describes them all.

    Args:
        task: `trees`, `scc`, `graphs` or `language`.
        preset: `smoke`, `quick`, `full` or `original`; for `language`, also `prosqa`.
        checkpoint: A file. For `language` it may be a folder, which is then a peft adapter.
        family: One of the task's families, or your own generator or list of problems.
        init: A checkpoint to train on from. It may take fewer nodes and edges than the new model.
            For `language`, an adapter, or the name or folder of a model to tune in place of GPT-2.
        format: A `helpers.Format`, to write problems in. The checkpoint stores it.

    >>> train("trees", "smoke", checkpoint="results/try.safetensors", layers=2)
    Training: ...
    Planner(task='trees', layers=2, heads=1, width=128, nodes=16, edges=15)
    """
    for name in parameters.keys() - PARAMETERS.keys():
        raise TypeError(misspelt(name, PARAMETERS))
    given = parameters | {"device": str(parameters.get("device", "auto"))}
    settings, options = Settings.among(given), Options.among(given)
    path = files.checkpoint_path(options.checkpoint or default_path(task, preset, settings.seed))
    if find_task(task).in_words and path.suffix != files.SUFFIX:
        path /= files.ADAPTER
    recipe = recipe_for(task, preset, *as_begun(settings, path, options.overwrite))
    loop.run(recipe, path, options, _live_curves())
    return load(path)


# So that `help` and completion list the keywords, which are declared once, in `settings`.
train.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    list(inspect.signature(train).parameters.values())[:2]
    + [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
        for name, field in PARAMETERS.items()
    ]
)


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
