"""Memory: how much is free, and refusing work that would not fit before it is allocated."""

import ctypes
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

SMALL = 50e6  # bytes; less is not worth asking about


def free_memory() -> float:
    """Bytes that this process may still take: under `ulimit -v`, a container's cap, or none."""
    process = psutil.Process()
    used = process.memory_info()
    free = [psutil.virtual_memory().available]
    if psutil.LINUX:
        cap, _ = process.rlimit(psutil.RLIMIT_AS)
        if cap != psutil.RLIM_INFINITY:
            free.append(cap - used.vms)
        with suppress(OSError, IndexError):
            own = Path("/proc/self/cgroup").read_text().split("0::/")[1].strip()
            for group in (Path(own), *Path(own).parents):
                with suppress(OSError, ValueError):  # the file says "max" if there is no cap
                    cap = int(Path("/sys/fs/cgroup", group, "memory.max").read_text())
                    free.append(cap - used.rss)
    return max(0, min(free))


@cache
def keep_freed_memory() -> None:
    """Stop glibc returning activations to the system after each step, only to fault them in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 25)


def require_memory(size: float, what: str, remedy: str) -> None:
    if size > SMALL and size > (free := free_memory()):
        raise ValueError(
            f"{what} would take about {size / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is "
            f"free. {remedy}"
        )
