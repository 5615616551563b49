"""What makes a step quick on each kind of hardware."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import TYPE_CHECKING, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.data import DataLoader

from helpers.inputs.limits import require_memory
from helpers.models.transformer import Block, Config, Transformer
from helpers.training.rows import Packed

if TYPE_CHECKING:
    from helpers.training.learner import SmallModel
    from helpers.training.recipe import Stage

WORTH_COMPILING = 4e6  # of a stage's work; less would not repay the wait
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


def side_by_side(device: torch.device) -> Callable[..., Iterable]:
    """A `map` that gives each core whole groups, whose matrices are too small to share."""
    pool = ThreadPoolExecutor(torch.get_num_threads())  # kept, since a thread keeps its kernels

    def each_group(work: Callable[[Packed], Result], groups: Sequence[Packed]) -> Iterable[Result]:
        if device.type != "cpu" or len(groups) == 1:
            return map(work, groups)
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

    return each_group


def drawn_ahead(
    batch: Callable[[int], Result], steps: range, device: torch.device
) -> Iterator[Result]:
    """Each step's batch. A GPU outruns one core, so others draw ahead for it.

    They are forked. Started in any other way, they would run the user's script again.
    """
    if device.type != "cuda" or sys.platform != "linux":
        return map(batch, steps)
    loader: DataLoader[int] = DataLoader(
        steps,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=batch,  # type: ignore[arg-type]
        num_workers=torch.get_num_threads(),
        multiprocessing_context="fork",
    )
    return iter(loader)


def check_memory(config: Config, stages: Sequence["Stage"], device: torch.device) -> None:
    """Refuse to train a transformer that would not fit."""
    weights = sum(weight.numel() for weight in Transformer.outline(config).parameters())
    rows, tokens = max(stage.batch for stage in stages), config.positions + 2 * config.nodes
    per_token = config.layers * (20 * config.width + 2 * config.heads * tokens)
    require_room(weights, rows * tokens * per_token, device)


def require_room(weights: int, activations: int, device: torch.device) -> None:
    # A weight is held with its gradient and momentum, and twice more while the state is written.
    what = f"Training {weights / 1e6:,.0f} million weights"
    remedy = "Lower width, layers, heads or nodes."
    require_memory(4 * (7 * weights + activations), what, remedy, device)


def specialise(learner: "SmallModel", stage: "Stage", example: Sequence[Packed]) -> None:
    """Make a learner quicker on batches of the example's shape."""
    if learner.device.type == "cuda":
        learner.replay = cuda_graph(learner.backprop, example, learner.net)
        learner.mode = "CUDA graph"
    elif learner.device.type == "cpu" and stage.steps * stage.work > WORTH_COMPILING:
        try:  # one block serves every layer, so it compiles in a fraction of the model's time
            learner.forward = partial(learner.net, run=torch.compile(Block.forward, dynamic=False))
            learner.backprop(example)
            learner.mode = "compiled"
        except Exception as error:  # a missing compiler surfaces as many kinds of error
            learner.forward = learner.net
            print(f"Compilation failed ({type(error).__name__}); falling back to {learner}.")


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
            for old, new in zip(recorded.tensors.values(), group.tensors.values(), strict=True):
                old.copy_(new, non_blocking=True)
        with torch.cuda.device(device):
            graph.replay()
        return loss.clone()

    return replay
