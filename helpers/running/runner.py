"""Running notebooks headlessly."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import as_completed
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

import nbformat
import papermill
from filelock import FileLock, Timeout
from traitlets.config import Config

from helpers import files
from helpers.running.workers import pool

PAPERS_TASKS = ("trees", "scc")
TRAINING = tuple(f"train-{task}" for task in PAPERS_TASKS)
# Longest first.
ANALYSIS = (
    "claims",
    "mechanism",
    "circuits",
    "depth",
    "patching",
    "attention-viz",
    "recurrence",
    "handbuilt",
)
NOTEBOOKS = (*ANALYSIS, *TRAINING)  # `reproduce` runs these
ONLINE = ("language", "train-language")  # these download GPT-2
EVERY = (*NOTEBOOKS, *ONLINE)
SMOKE_SIZES = {"n": 8, "sample_size": 8, "evaluation_size": 8}
LONGEST_SOCKET_FOLDER = 70  # bytes; a socket's whole path may have about 100

Parameters = Mapping[str, object]


class NotebookError(RuntimeError):
    """A notebook failed; the message names it and the cell."""


@contextmanager
def alone_in(out: Path) -> Iterator[None]:
    """Hold the folder against other commands. The lock goes with the process, however it ends."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"Another run is writing to {out}. Wait, or give another --out.") from None
    with lock:
        yield


@contextmanager
def _kernel_connection() -> Iterator[Config]:
    """Through socket files where possible: over TCP, kernels that start together race for ports."""
    for place in (tempfile.gettempdir(), "/tmp"):  # a cluster's TMPDIR may be too long
        short = len(os.fsencode(place)) <= LONGEST_SOCKET_FOLDER
        if os.name == "posix" and short and os.access(place, os.W_OK):
            with tempfile.TemporaryDirectory(dir=place) as sockets:
                yield Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"})
            return
    yield Config()


def _read(name: str, only: str | None) -> nbformat.NotebookNode:
    notebook = nbformat.read(files.ROOT / "notebooks" / f"{name}.ipynb", 4)
    tags = [set(cell.metadata.get("tags", ())) for cell in notebook.cells]
    if any(only in own for own in tags):  # a notebook without the tag has to run whole
        needed = {"setup", "parameters", only}
        notebook.cells = [c for c, own in zip(notebook.cells, tags, strict=True) if own & needed]
    return notebook


def execute(
    name: str,
    out: files.Location,
    parameters: Parameters,
    log: TextIO | None = None,
    *,
    only: str | None = None,
) -> None:
    """Run notebooks/NAME.ipynb, with those of the parameters that it takes, to OUT/NAME.ipynb.

    Args:
        log: Receives what the cells print.
        only: A tag. Only the cells that have it are run, for the files that they write, and the
            executed notebook is not kept.

    >>> execute("patching", "results", {"n": 100})  # doctest: +SKIP
    """
    out, notebook = files.expand(out), _read(name, only)
    takes = papermill.inspect_notebook(notebook)
    given = {key: value for key, value in {"out": str(out), **parameters}.items() if key in takes}
    out.mkdir(parents=True, exist_ok=True)
    running = out / f"{name}.running.ipynb"  # papermill writes in place, cell after cell
    failed = out / f"{name}.failed.ipynb"
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # this Python's kernel, not the user's default
    try:
        with _kernel_connection() as connection:
            papermill.execute_notebook(
                notebook,
                str(running).replace("{", "{{").replace("}", "}}"),  # it is read as a template
                given,
                kernel_name="python3",
                config=connection,
                progress_bar=False,
                stdout_file=log,
                start_timeout=180,
                shutdown_kernel="immediate",  # a graceful one sometimes logs its own interrupt
            )
    except papermill.PapermillExecutionError as error:
        running.replace(failed)
        raise NotebookError(
            f"{name}.ipynb failed in cell [{error.exec_count}], which begins "
            f"{error.source.splitlines()[0]!r}\n{error.ename}: {error.evalue}\nSee {failed}"
        ) from None
    except RuntimeError as error:
        raise NotebookError(f"{name}.ipynb lost its kernel: {error}. See {running}") from None
    if only:
        running.unlink()
    else:
        running.replace(out / f"{name}.ipynb")
    failed.unlink(missing_ok=True)


def _announced(name: str, out: Path, parameters: Parameters, only: str | None) -> None:
    print(f"Running the {only} of {name}" if only else f"Running {name}", flush=True)
    execute(name, out, parameters, sys.stdout if "checkpoint" in parameters else None, only=only)


def execute_all(
    notebooks: Mapping[str, Parameters], out: Path, *, workers: int = 0, only: str | None = None
) -> None:
    """`execute` each notebook with its parameters, side by side. A failure stops them all."""
    jobs = [partial(_announced, name, out, values, only) for name, values in notebooks.items()]
    with pool(jobs, workers) as futures:
        for future in as_completed(futures):
            future.result()
