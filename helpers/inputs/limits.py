"""Memory: how much is free, and refusing work that would not fit before it is allocated."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    import torch

SMALL = 50e6  # bytes; less is not worth asking about


def _container_caps() -> Iterator[int]:
    """Of this process's control group and those above it, in version 2 or version 1."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
            group = Path(own.lstrip("/"))
            for folder in (group, *group.parents) if name else ():
                with suppress(OSError, ValueError):  # the file says "max" if there is no cap
                    yield int(Path("/sys/fs/cgroup", controllers, folder, name or "").read_text())


def free_memory() -> float:
    """Bytes that this process may still take: under `ulimit -v`, a container's cap, or none."""
    process = psutil.Process()
    used = process.memory_info()
    free = [psutil.virtual_memory().available]
    if psutil.LINUX:
        cap, _ = process.rlimit(psutil.RLIMIT_AS)
        if cap != psutil.RLIM_INFINITY:
            free.append(cap - used.vms)
        free += [cap - used.rss for cap in _container_caps()]
    return max(0, min(free))


def _free_on_gpu(device: "torch.device") -> float:
    """The driver counts torch's own cache as taken, though torch would use it again."""
    import torch

    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def require_memory(
    size: float, what: str, remedy: str, device: "torch.device | None" = None
) -> None:
    if size <= SMALL:
        return
    free = _free_on_gpu(device) if device and device.type == "cuda" else free_memory()
    if size > free:
        raise ValueError(
            f"{what} would take about {size / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is "
            f"free. {remedy}"
        )
