"""The optimisers' state as named tensors, for a file."""

import torch
from torch import Tensor


def flatten(optimisers: list[torch.optim.Optimizer]) -> dict[str, Tensor]:
    return {
        f"{which}.{index}.{name}": tensor
        for which, optimiser in enumerate(optimisers)
        for index, state in optimiser.state_dict()["state"].items()
        for name, tensor in state.items()
    }


def restore(optimisers: list[torch.optim.Optimizer], tensors: dict[str, Tensor]) -> None:
    states = [optimiser.state_dict() for optimiser in optimisers]
    for key, tensor in tensors.items():
        which, index, name = key.split(".")
        states[int(which)]["state"].setdefault(int(index), {})[name] = tensor
    for optimiser, state in zip(optimisers, states, strict=True):
        optimiser.load_state_dict(state)
