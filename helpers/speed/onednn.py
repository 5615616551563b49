"""Quicker layers for inference on a CPU: torch's default is half as fast as oneDNN on AMD's."""

import platform

import torch
from torch import Tensor, nn

from helpers.models.transformer import MLP, NEURONS, Resid, Tap, Transformer, untouched

ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def _pays(x: Tensor) -> bool:
    plain_fp32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return ONEDNN and not torch.is_grad_enabled() and plain_fp32 and x.numel() >= 256 * 128


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _pays(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


class QuickLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class QuickMLP(MLP):
    def forward(self, x: Resid, tap: Tap) -> Resid:
        up, down = self["in"], self["out"]
        assert isinstance(down, nn.Linear)
        only_output = tap is untouched and not torch.is_grad_enabled()
        if only_output and not (down.weight[0].any() or down.weight.any()):
            return down.bias.expand_as(x)  # its neurons write nothing
        if not _pays(x):
            return super().forward(x, tap)
        kind, how = ("relu", "") if self.relu else ("gelu", self.gelu)
        neurons = torch.ops.mkldnn._linear_pointwise(x, up.weight, up.bias, kind, [], how)
        return down(tap(NEURONS, neurons))


def quicken(net: Transformer) -> Transformer:
    """Give the model's blocks these layers, with the weights that they have."""
    quicker: dict[type, type] = {nn.Linear: QuickLinear, MLP: QuickMLP}
    for module in net.blocks.modules():
        module.__class__ = quicker.get(type(module), type(module))
    return net
