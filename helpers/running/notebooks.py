"""The notebooks, and running them headlessly."""

from collections.abc import Mapping
from concurrent.futures import as_completed
from contextlib import nullcontext
from pathlib import Path
from typing import TextIO

import jupytext
import papermill
from joblib import cpu_count
from nbformat import NotebookNode

from helpers import files
from helpers.running import kernels

# In reading order, which is the report's.
EVERY = (
    "from-scratch",
    "train-trees",
    "train-scc",
    "attention-viz",
    "patching",
    "claims",
    "program",
    "goals",
    "circuits",
    "train-graphs",
    "shortcuts",
    "train-language",
    "language",
)
ONLINE = ("train-language", "language")  # these download GPT-2
PAPERS_TASKS = ("trees", "scc")
SMOKE_SIZES = {"n": 8, "sample_size": 8, "evaluation_size": 8, "min_gap": 0}
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}

Parameters = Mapping[str, object]


class NotebookError(RuntimeError):
    """A notebook failed; the message names it and the cell."""


def pair(name: str) -> tuple[Path, Path]:
    """A notebook's script, and its twin that holds the outputs."""
    return files.ROOT / "notebooks" / f"{name}.py", files.ROOT / "notebooks" / f"{name}.ipynb"


def read(name: str, only: str | None = None) -> NotebookNode:
    """The twin that was edited last. `only` is a tag: other cells, but the set-up, are left out."""
    script, stored = pair(name)
    is_newer = stored.exists() and stored.stat().st_mtime > script.stat().st_mtime
    notebook = jupytext.read(stored if is_newer else script)
    notebook.metadata = METADATA
    if only:
        needed = {"setup", "parameters", only}
        notebook.cells = [c for c in notebook.cells if needed & {*c.metadata.get("tags", ())}]
    return notebook


def execute(
    name: str,
    out: files.Location,
    parameters: Parameters,
    log: TextIO | None = None,
    *,
    only: str | None = None,
    kernel: kernels.Kernel | None = None,
) -> None:
    """Run a notebook, with those of the parameters that it takes, to OUT/NAME.ipynb.

    Args:
        log: Receives what the cells print.
        only: A tag. Only the cells that have it are run, for the files that they write, and the
            executed notebook is not kept.
        kernel: One that is running already.

    >>> execute("patching", "results", {"n": 100})  # doctest: +SKIP
    """
    out, notebook = files.expand(out), read(name, only)
    takes = papermill.inspect_notebook(notebook)
    given = {key: value for key, value in {"out": str(out), **parameters}.items() if key in takes}
    out.mkdir(parents=True, exist_ok=True)
    running = out.absolute() / f"{name}.running.ipynb"  # papermill writes in place, cell by cell
    template = str(running).replace("{", "{{").replace("}", "}}")
    failed = out / f"{name}.failed.ipynb"
    try:
        with nullcontext(kernel) if kernel else kernels.started() as own:
            papermill.execute_notebook(
                notebook,
                template,
                given,
                km=own,
                progress_bar=False,
                stdout_file=log,
                start_timeout=180,
            )
    except papermill.PapermillExecutionError as error:
        running.replace(failed)
        raise NotebookError(
            f"{name}.ipynb failed in cell [{error.exec_count}], which begins "
            f"{error.source.splitlines()[0]!r}\n{error.ename}: {error.evalue}\nSee {failed}"
        ) from None
    except RuntimeError as error:
        raise NotebookError(
            f"{name}.ipynb lost its kernel ({error}), perhaps for want of memory. "
            f"The same command resumes any training. See {running}"
        ) from None
    if only:
        running.unlink()
    else:
        running.replace(out / f"{name}.ipynb")
    failed.unlink(missing_ok=True)


def execute_all(
    notebooks: Mapping[str, Parameters],
    out: Path,
    log: TextIO | None = None,
    *,
    workers: int = 0,
    only: str | None = None,
) -> None:
    """`execute` each with its parameters, in order, on a kernel a core. A failure stops all."""
    waiting = iter(notebooks.items())

    def take_turns(kernel: kernels.Kernel) -> None:
        for name, parameters in waiting:
            print(f"Running the {only} of {name}" if only else f"Running {name}", flush=True)
            execute(name, out, parameters, log, only=only, kernel=kernel)

    workers = min(len(notebooks), workers or cpu_count())
    with kernels.pool([take_turns] * workers, workers) as futures:
        for future in as_completed(futures):
            future.result()
