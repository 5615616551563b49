"""Jobs that divide the cores. Each has its own process, so that one death spares the rest."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from threading import Thread

import psutil

Job = Callable[[], object]


class Killed(RuntimeError):
    """A job's process ended without a result or an error of its own."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _threads_each(workers: int) -> int:
    share = max(1, cores() // workers)
    allowed = os.environ.get("OMP_NUM_THREADS", "")  # a user's or a cluster's limit
    return min(share, int(allowed) or share) if allowed.isdecimal() else share


def _kill_with_descendants(pid: int) -> None:
    """Kernels have their own process group, so neither Ctrl-C nor SIGTERM reaches them."""
    with suppress(psutil.NoSuchProcess):
        worker = psutil.Process(pid)
        if pid != os.getpid():
            worker.suspend()  # or it could start another kernel meanwhile
        for process in (*worker.children(recursive=True), worker):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _end_with_parent() -> None:
    """Left alone, a worker would write on into a folder whose lock has been released."""
    if parent := multiprocessing.parent_process():
        parent.join()
        _kill_with_descendants(os.getpid())


def _start_worker(threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends workers and kernels together
    Thread(target=_end_with_parent, daemon=True).start()
    # jsonschema takes two seconds to import this optional checker, which no notebook needs.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))
    # Kernels inherit these, which stop glibc from returning activations' memory after each use.
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(1 << 28), MALLOC_MMAP_THRESHOLD_=str(1 << 25))


def _block_time_warning() -> None:
    """Slurm sends SIGUSR2 to all of a job's processes, and only the first knows how to requeue."""
    if os.name == "posix":  # this thread's processes inherit the mask
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})


def _in_own_process(job: Job, threads: int) -> object:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _start_worker, (threads,)) as process:
        try:
            return process.submit(job).result()
        except BrokenProcessPool:  # its kernel notices, and exits within a second
            raise Killed(
                "A worker process was killed, perhaps for want of memory. "
                "The same command resumes any training."
            ) from None


@contextmanager
def pool(jobs: Sequence[Job], workers: int = 0) -> Iterator[list[Future]]:
    """Start the jobs in order, by default one a core. An error ends them and their kernels.

    >>> with pool([os.getpid]) as futures:
    ...     futures[0].result() == os.getpid()
    False
    """
    workers = max(1, min(len(jobs), workers or cores()))
    others = set(multiprocessing.active_children())
    futures: list[Future] = []
    with ThreadPoolExecutor(workers, initializer=_block_time_warning) as queue:
        try:
            for job in jobs:
                futures.append(queue.submit(_in_own_process, job, _threads_each(workers)))
            yield futures
        except BaseException:
            queue.shutdown(wait=False, cancel_futures=True)
            while running := [future for future in futures if not future.done()]:
                for worker in set(multiprocessing.active_children()) - others:
                    if worker.pid:
                        _kill_with_descendants(worker.pid)
                wait(running, timeout=0.1)  # one may have been about to start its process
            raise
