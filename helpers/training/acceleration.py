"""Gradients on this machine, by the fastest route that a probe finds to work."""

import hashlib
import os
import platform
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial, reduce
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from helpers import files
from helpers.models.transformer import Block, Transformer
from helpers.training.packing import Packed, next_token_loss
from helpers.training.tied import Tied

Item = TypeVar("Item")
Result = TypeVar("Result")


def best_time(work: Callable[[], object], repeats: int = 5) -> float:
    """Seconds for the fastest of several calls, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times[1:])


def matmul_rate(dtype: torch.dtype, size: int) -> float:
    square = torch.rand(size, size, generator=torch.Generator()).to(dtype)
    return 2 * size**3 / best_time(lambda: square @ square)


def remembered(question: str, probe: Callable[[], bool]) -> bool:
    """Probe once a machine: a close call must fall the same way when a run resumes."""
    machine = f"{platform.node()} {torch.backends.cpu.get_cpu_capability()} {torch.__version__}"
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "planning-circuits"
    path = folder / hashlib.sha256(f"{machine} {question}".encode()).hexdigest()[:16]
    if not path.exists():
        answer = probe()
        try:
            if not path.exists():  # another run may have answered meanwhile
                files.write(path, str(answer))
        except OSError:
            print(f"Could not remember the probe in {folder}; the next run will repeat it.")
            return answer
    return path.read_text() == "True"


def pick_device(name: str) -> torch.device:
    """`auto` is CUDA where present. Apple's MPS has given wrong logits, so it is opt-in."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError):
        raise ValueError(f"device {name!r} is not available here. Use 'auto' or 'cpu'.") from None


def place_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"CPU x{torch.get_num_threads()}"
    return torch.cuda.get_device_name() if device.type == "cuda" else device.type


@cache
def bf16_helps(device: torch.device) -> bool:
    if device.type != "cpu":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return remembered(
        "bf16", lambda: matmul_rate(torch.bfloat16, 384) > 1.3 * matmul_rate(torch.float32, 384)
    )


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    """Kept for good, since a thread holds the kernels that it has compiled."""
    return ThreadPoolExecutor(threads)


def side_by_side(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Give each core whole items. These matrices are too small for cores to share one well."""
    threads = torch.get_num_threads()
    share = max(1, threads // len(items))

    def alone(item: Item) -> Result:
        torch.set_num_threads(share)
        return work(item)

    try:
        return list(_pool(min(threads, len(items))).map(alone, items))
    finally:
        torch.set_num_threads(threads)


class Backprop:
    """Call it on a batch to set the model's gradients. One serves one stage's shapes and depth."""

    def __init__(
        self, net: Transformer | Tied, bf16: bool, example: Sequence[Packed], speed_up: bool
    ) -> None:
        self.net, self.bf16, self.device = net, bf16, next(net.parameters()).device
        self.run: Callable[..., Tensor] = net
        self.graph: torch.cuda.CUDAGraph | None = None
        self.mode = "eager"
        if speed_up and self.device.type == "cuda":
            self._record(example)
        elif speed_up and self.device.type == "cpu":
            self._compile(example)

    def __str__(self) -> str:
        return f"{self.mode} {'bf16' if self.bf16 else 'fp32'} on {place_name(self.device)}"

    def __call__(self, groups: Sequence[Packed]) -> Float[Tensor, ""]:
        if self.graph is None:
            return self._eager([group.to(self.device) for group in groups])
        for inputs, group in zip(self.inputs, groups, strict=True):
            for recorded, new in zip(inputs[:-1], group[:-1], strict=True):
                recorded.copy_(new, non_blocking=True)
        self.graph.replay()
        return self.loss

    def _eager(self, groups: Sequence[Packed]) -> Float[Tensor, ""]:
        weights = list(self.net.parameters())
        total_weight = sum(group.targets.sum() for group in groups)

        def one(group: Packed) -> tuple[Tensor, tuple[Tensor | None, ...]]:
            skip = group.tokens.shape[1] - group.targets.shape[1]
            with torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
                logits = self.run(group.tokens, group.position_ids, group.visible(), skip)
            loss = next_token_loss(logits, group.targets) / total_weight
            return loss.detach(), torch.autograd.grad(loss, weights, allow_unused=True)

        spread = len(groups) > 1 and self.device.type == "cpu"
        losses, gradients = zip(*(side_by_side if spread else map)(one, groups), strict=True)
        for weight, parts in zip(weights, zip(*gradients, strict=True), strict=True):
            weight.grad = None if parts[0] is None else reduce(torch.add, parts)
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        return torch.stack(losses).sum()

    def _compile(self, example: Sequence[Packed]) -> None:
        """One block serves every layer, so it compiles in a fraction of the whole model's time."""
        compiled = partial(self.net, run=torch.compile(Block.forward, dynamic=False))

        def helps() -> bool:
            # Neighbouring steps are compared, since a shared machine's speed drifts within seconds.
            clock = [time.process_time()]
            for candidate in (self.net, compiled) * 10:
                self.run = candidate
                self(example)
                clock.append(time.process_time())
            eager, fused = np.diff(clock).reshape(-1, 2)[1:].T  # the first pair compiles
            return bool(np.median(fused / eager) < 1)

        try:
            question = f"compile {self} {self.net.config} {tuple(example[0].tokens.shape)}"
            if remembered(question, helps):
                self.run = compiled
                self(example)
                self.mode = "compiled"
                return
        except Exception as error:  # a missing compiler surfaces as many kinds of error
            print(f"Compilation failed ({type(error).__name__}); falling back to {self}.")
        self.run = self.net

    def _record(self, example: Sequence[Packed]) -> None:
        """On a GPU, so small a model is bound by kernel launches: replay them as one graph."""
        self.inputs = [group.to(self.device) for group in example]
        with torch.cuda.stream(torch.cuda.Stream()):  # capture needs a warm-up off the main stream
            torch.cuda.synchronize()
            for _ in range(3):
                self._eager(self.inputs)
        torch.cuda.synchronize()
        self.net.zero_grad()
        self.graph, self.mode = torch.cuda.CUDAGraph(), "CUDA graph"
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            self.loss = self._eager(self.inputs)
