"""What makes a step quick on each kind of hardware."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.training.packing import Packed

Result = TypeVar("Result")
Backprop = Callable[[Sequence[Packed]], Float[Tensor, ""]]  # sets the gradients; gives the loss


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
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def bf16_helps(device: torch.device) -> bool:
    """Only where the hardware has instructions for it: emulated, it is many times slower."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@cache
def allow_forks() -> None:
    """torch's threads do not survive a fork, and a child that used them would wait for ever."""
    if hasattr(os, "register_at_fork"):  # Windows cannot fork
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def side_by_side(
    pool: ThreadPoolExecutor, work: Callable[[Packed], Result], groups: Sequence[Packed]
) -> list[Result]:
    """Give each core whole groups. A small model's matrices are too small for cores to share."""
    threads = torch.get_num_threads()

    def alone(group: Packed) -> Result:
        torch.set_num_threads(max(1, threads // len(groups)))
        return work(group)

    # With the longest first, the cores finish at nearly the same time.
    order = sorted(range(len(groups)), key=lambda index: -groups[index].tokens.numel())
    try:
        running = {index: pool.submit(alone, groups[index]) for index in order}
        return [running[index].result() for index in range(len(groups))]
    finally:
        torch.set_num_threads(threads)


def cuda_graph(backprop: Backprop, example: Sequence[Packed], net: torch.nn.Module) -> Backprop:
    """On a GPU, so small a model is bound by kernel launches: replay them as one graph."""
    device = next(net.parameters()).device
    inputs = [group.to(device) for group in example]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    with torch.cuda.device(device):  # torch records on the current device, not on the tensors'
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # capture needs a warm-up off the main stream
            for _ in range(3):
                backprop(inputs)
        torch.cuda.synchronize()
        net.zero_grad()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            loss = backprop(inputs)

    def replay(groups: Sequence[Packed]) -> Float[Tensor, ""]:
        for recorded, group in zip(inputs, groups, strict=True):
            for old, new in zip(recorded.tensors, group.tensors, strict=True):
                old.copy_(new, non_blocking=True)
        with torch.cuda.device(device):
            graph.replay()
        return loss.clone()

    return replay
