"""Jupyter kernels that divide the cores. Each is a process, so one's death spares the rest."""

import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

from joblib import cpu_count
from jupyter_client import AsyncKernelClient, KernelManager
from jupyter_client.kernelspec import KernelSpecManager

# These stop glibc from giving back activations' memory after each use, only to fault it in again.
KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**29), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
# Imports and figures make objects by the million, and each collection walks through all of them.
COLLECT_LESS = "__import__('gc').set_threshold(5000)"
# What outlives a notebook is mostly its imports, so later collections can pass over it.
RESET = "get_ipython().reset(); __import__('gc').collect(); __import__('gc').freeze()"


class Kernel(KernelManager):
    """A kernel that can run one notebook after another, and so imports torch only once."""

    process: subprocess.Popen
    latest: AsyncKernelClient | None = None

    def client(self, **options: Any) -> Any:
        """papermill asks for one for each notebook, which must not see the last one's variables."""
        is_used = self.latest is not None
        self.disconnect()  # papermill leaves it open
        self.latest = AsyncKernelClient(parent=self, **self.get_connection_info(session=True))
        if is_used:
            self.latest.execute(RESET, silent=True)
        return self.latest

    def disconnect(self) -> None:
        if self.latest:
            self.latest.stop_channels()


Job = Callable[[Kernel], object]


@contextmanager
def started(threads: int = 1) -> Iterator[Kernel]:
    """A kernel of this Python. It ends with the block, or with this process if that is killed."""
    posix = os.name == "posix"
    # Over TCP, kernels that start together race for ports. A socket file needs a short path.
    with TemporaryDirectory(dir="/tmp" if posix else None) as folder:
        sockets = {"transport": "ipc", "ip": f"{folder}/kernel"} if posix else {}
        kernel = Kernel(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **sockets)
        limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        kernel.start_kernel(
            env={**os.environ, **limits, **KEEP_FREED_MEMORY},
            extra_arguments=["--HistoryManager.hist_file=:memory:", "-c", COLLECT_LESS],
        )
        kernel.process = kernel.provisioner.process  # type: ignore[union-attr]
        try:
            yield kernel
        finally:
            kernel.process.kill()
            kernel.disconnect()
            kernel.shutdown_kernel(now=True)


def _threads_each(workers: int) -> int:
    share = max(1, cpu_count() // workers)
    allowed = os.environ.get("OMP_NUM_THREADS", "")  # a user's or a cluster's limit
    return min(share, int(allowed) or share) if allowed.isdecimal() else share


@contextmanager
def pool(jobs: Sequence[Job], workers: int = 0) -> Iterator[list[Future]]:
    """Start the jobs in order, by default one a core, and give each a new kernel.

    Leaving the block, as by Ctrl-C, ends the kernels of those that have not finished.
    """
    workers = max(1, min(len(jobs), workers or cpu_count()))
    kernels: list[Kernel] = []

    def run(job: Job) -> object:
        with started(_threads_each(workers)) as kernel:
            kernels.append(kernel)
            return job(kernel)

    with ThreadPoolExecutor(workers) as queue:
        futures = [queue.submit(run, job) for job in jobs]
        try:
            yield futures
        finally:
            queue.shutdown(wait=False, cancel_futures=True)
            while running := [future for future in futures if not future.done()]:
                for kernel in kernels:
                    kernel.process.kill()
                wait(running, timeout=0.1)  # one may have been about to start its kernel
