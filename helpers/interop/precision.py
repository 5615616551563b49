"""Running other people's models in fp64."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class FiniteScores(TorchFunctionMode):
    """Keeps the scores that enter a softmax within the range of fp32.

    Hugging Face models mask a score with their dtype's lowest number, and take the softmax in fp32.
    From fp64 that is minus infinity, so padding, which has every score masked, would spread NaN.
    """

    def __torch_function__(
        self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func in (torch.softmax, Tensor.softmax, torch.nn.functional.softmax) and args:
            args = args[0].clamp(min=torch.finfo(torch.float32).min), *args[1:]
        return func(*args, **kwargs or {})
