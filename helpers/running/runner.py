"""Running notebooks headlessly: one, a pool of them, or all of them for the report."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

import papermill
import psutil
from traitlets.config import Config

from helpers import files
from helpers.running import report

TRAINING = ("train-trees", "train-scc")
ANALYSIS = ("claims", "mechanism", "patching", "attention-viz", "recurrence")  # longest first
NOTEBOOKS = (*ANALYSIS, *TRAINING)
SMOKE_SIZES = {"n": 8, "sample_size": 8, "evaluation_size": 8}


class NotebookError(RuntimeError):
    """A notebook failed; the message names it and the cell."""


def execute(name: str, out: Path, parameters: dict[str, Any], log: TextIO | None = None) -> None:
    """Run notebooks/NAME.ipynb, with those of the parameters that it takes, to OUT/NAME.ipynb."""
    source, target = files.ROOT / "notebooks" / f"{name}.ipynb", out / f"{name}.ipynb"
    takes = papermill.inspect_notebook(str(source))
    given = {key: value for key, value in ({"out": str(out)} | parameters).items() if key in takes}
    out.mkdir(parents=True, exist_ok=True)
    running = out / f"{name}.running.ipynb"  # papermill writes in place, cell after cell
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # this Python's kernel, not the user's default
    with TemporaryDirectory() as sockets:
        # Over TCP, kernels that start together race for ports.
        local = {"transport": "ipc", "ip": f"{sockets}/kernel"} if os.name == "posix" else {}
        options = {"kernel_name": "python3", "config": Config(KernelManager=local)}
        try:
            papermill.execute_notebook(
                source,
                running,
                given,
                progress_bar=False,
                stdout_file=log,
                start_timeout=180,
                shutdown_kernel="immediate",  # a graceful one sometimes logs its own interrupt
                **options,
            )
        except papermill.PapermillExecutionError as error:
            failed = running.replace(out / f"{name}.failed.ipynb")
            raise NotebookError(
                f"{name}.ipynb failed in cell [{error.exec_count}], which begins "
                f"{error.source.splitlines()[0]!r}\n{error.ename}: {error.evalue}\nSee {failed}"
            ) from None
        except RuntimeError as error:
            raise NotebookError(f"{name}.ipynb lost its kernel: {error}. See {running}") from None
    running.replace(target)
    (out / f"{name}.failed.ipynb").unlink(missing_ok=True)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start_worker(threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends workers and kernels together
    os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))
    # Kernels inherit these, which stop glibc from returning activations' memory after each use.
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(1 << 28), MALLOC_MMAP_THRESHOLD_=str(1 << 25))


@contextmanager
def pool(jobs: Sequence[Callable[[], Any]], workers: int = 0) -> Iterator[list[Future]]:
    """Start jobs on workers that divide the cores. Leaving early ends them and their kernels."""
    workers = max(1, min(len(jobs), workers or cores()))
    threads, spawn = max(1, cores() // workers), multiprocessing.get_context("spawn")
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workers, spawn, _start_worker, (threads,)) as executor:
        try:
            yield [executor.submit(job) for job in jobs]
        except BaseException:
            # Kernels have their own process group, so neither Ctrl-C nor SIGTERM reaches them.
            for worker in set(multiprocessing.active_children()) - others:
                with suppress(psutil.NoSuchProcess):
                    (parent := psutil.Process(worker.pid)).suspend()
                    for process in (*parent.children(recursive=True), parent):
                        with suppress(psutil.NoSuchProcess):
                            process.kill()
            raise


def _announced(name: str, out: Path, parameters: dict[str, Any]) -> None:
    print(f"Running {name}", flush=True)
    execute(name, out, parameters, sys.stdout if "checkpoint" in parameters else None)


def _run_all(notebooks: dict[str, dict[str, Any]], out: Path, workers: int = 0) -> None:
    jobs = [partial(_announced, name, out, values) for name, values in notebooks.items()]
    with pool(jobs, workers) as futures:
        for future in as_completed(futures):
            future.result()


def reproduce(out: Path, preset: str | None = None) -> None:
    """Run every notebook, on the shipped models or on new ones, and write the report."""
    if preset is None:
        _run_all(dict.fromkeys(NOTEBOOKS, {}), out)
    else:
        smoke = preset == "smoke"
        shared = {"preset": preset} | (SMOKE_SIZES if smoke else {})
        models = {t: str(out / "checkpoints" / f"{t}-{preset}.safetensors") for t in files.SHIPPED}
        training = {f"train-{t}": shared | {"checkpoint": path} for t, path in models.items()}
        _run_all(training, out, workers=0 if smoke else 1)
        _run_all(dict.fromkeys(ANALYSIS, shared | models), out)
    report.write(out, NOTEBOOKS)
    print(f"Wrote {out / 'paper.html'}, {out / 'claims.json'} and {out / 'figures'}")
