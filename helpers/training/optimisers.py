"""Muon (Jordan et al. 2024) on the blocks' matrices, and AdamW on the rest.

torch.optim.Muon orthogonalises one matrix at a time and always in bf16, which is very slow on
some CPUs; this one batches matrices of one shape and uses the run's own precision.
"""

from collections import defaultdict
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor


def orthogonalise(x: Float[Tensor, "batch rows columns"]) -> Float[Tensor, "batch rows columns"]:
    """Push every singular value toward 1 with five Newton-Schulz steps; rows <= columns."""
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: list[Tensor], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
        for (rows, columns), weights in by_shape.items():
            grads = [weight.grad for weight in weights]
            momenta = [self.state[weight]["momentum"] for weight in weights]
            torch._foreach_lerp_(momenta, grads, 0.05)
            torch._foreach_lerp_(grads, momenta, 0.95)  # Nesterov
            x = torch.stack(grads).to(self.dtype)
            update = orthogonalise(x) if rows <= columns else orthogonalise(x.mT.contiguous()).mT
            update = update.to(torch.float32, memory_format=torch.contiguous_format)
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            # This scale matches the size of an AdamW update, so that one rate serves both.
            size = 0.2 * max(rows, columns) ** 0.5
            torch._foreach_add_(weights, update.unbind(), alpha=-group["lr"] * size)


def make_optimisers(
    matrices: list[Tensor], rest: list[Tensor], weight_decay: float, bf16: bool
) -> list[torch.optim.Optimizer]:
    """Muon for the matrices and AdamW for the rest. Either list may be empty."""
    made: list[torch.optim.Optimizer] = []
    if rest:
        made.append(torch.optim.AdamW(rest, betas=(0.9, 0.99), weight_decay=0.01, fused=True))
    if matrices:
        made.append(Muon(matrices, weight_decay, torch.bfloat16 if bf16 else torch.float32))
    return made
