"""`train`: from a user's arguments to a planner, with live curves where someone is watching."""

import inspect
import sys
from pathlib import Path

import torch

from helpers import files
from helpers.inputs.arguments import misspelt
from helpers.inputs.recipes import recipe_for
from helpers.inputs.settings import Options, Settings
from helpers.interop.loading import load
from helpers.models.planner import Planner
from helpers.running.progress import Progress, Show
from helpers.speed.acceleration import allow_forks, bf16_helps, pick_device
from helpers.storage.runs import Run, RunFiles, as_begun
from helpers.tasks.catalogue import find_task
from helpers.training import loop
from helpers.training.recipe import Entry, Recipe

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
    if find_task(task).weights_file and path.suffix != files.SUFFIX:
        path /= find_task(task).weights_file
    begun = as_begun(path, options.overwrite) if settings.init else None
    carry_out(recipe_for(task, preset, settings, begun), path, options)
    return load(path)


def carry_out(recipe: Recipe, path: Path, options: Options) -> None:
    """Leave the recipe's model at `path`: train it, resume it, or find it finished."""
    stored = RunFiles(path, recipe)
    if path.is_dir():
        raise ValueError(f"checkpoint is the folder {path}. Name a file, such as {path}/model.")
    if path.exists() and not options.overwrite:
        stored.check_finished()
        return
    files.protect_shipped(path)
    stored.check_name()
    device = pick_device(options.device)
    recipe.check_memory(device)
    allow_forks()
    # Notebooks that follow TransformerLens's demos begin by switching gradients off.
    with stored.locked(), torch.inference_mode(False), torch.enable_grad():
        run = Run(stored, options)
        if run.step:
            print(f"Resuming from step {run.step}.")
        bf16 = recipe.may_use_bf16 and bf16_helps(device)
        if recipe.may_use_bf16 and not bf16:
            run.notice = " bf16 does not help on this machine; falling back to fp32."
        learner = recipe.learner(run.saved, device, bf16)
        progress = Progress(recipe, run.step, _live_curves())
        with progress.bar:
            loop.train(recipe, learner, run, progress.advance)
        stored.state.unlink(missing_ok=True)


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
    return Path(out, "checkpoints", name if find_task(task).weights_file else name + files.SUFFIX)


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
