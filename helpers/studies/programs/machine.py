"""A program with free weights, which runs on many prompts at once and can be fitted.

Each token has *variables*, and each variable a number for every node. At first a token holds only
its own node. Then, as in the model, layer by layer:

- A head **matches**. It scores each earlier token by a sum of terms, each a weight times the overlap
  of one of its own variables with one of that token's; and by that token's role and place.
- It **copies** a weighted sum of the chosen tokens' variables into a new variable.
- A **gate** stands for the MLP. It acts on each node's own numbers: `relu(weighted sum - threshold)`.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from helpers.studies.programs.prompts import Inputs

PLACES = ("itself", "before_1", "before_2", "before_3", "first")  # that a head can tell apart
SHARP = 8  # scores and logits are so many times the weights, so that all weights are near 1
Variables = Float[Tensor, "prompt token variable label"]
Patterns = Float[Tensor, "prompt head query key"]
Head = tuple[int, int]  # its layer, and its number there


class Shape(NamedTuple):
    """What one layer writes."""

    heads: list[int]  # for each new variable, the head that writes it
    gates: int


class Trace(NamedTuple):
    logits: Float[Tensor, "prompt label_and_stop"]
    log_patterns: list[Patterns]
    copied: list[Variables]  # by layer, what its heads wrote
    variables: Variables


class Layer(nn.Module):
    def __init__(self, variables: int, heads: int, roles: int, shape: Shape) -> None:
        super().__init__()
        self.writers, copies = shape.heads, len(shape.heads)
        self.match = nn.Parameter(torch.zeros(heads, variables, variables))  # mine, then theirs
        self.bias = nn.Parameter(torch.zeros(heads, roles, roles + len(PLACES)))  # by my role
        self.copy = nn.Parameter(0.1 * torch.randn(copies, variables))
        self.gain = nn.Parameter(torch.ones(heads, roles))  # how much a role keeps of its copy
        self.gate = nn.Parameter(0.3 * torch.randn(shape.gates, variables + copies))
        self.threshold = nn.Parameter(torch.full([shape.gates], 0.1))

    def attend(self, x: Variables, inputs: Inputs, hidden: Tensor) -> Patterns:
        """As logarithms. Each token's role is matched like one more variable."""
        roles = F.one_hot(inputs.roles, self.gain.shape[1]).float()
        is_first = (inputs.real.cumsum(1) == 1)[..., None].float()
        by_role, by_place, by_first = (SHARP * self.bias[:, inputs.roles].transpose(0, 1)).split(
            [roles.shape[-1], len(PLACES) - 1, 1], -1
        )
        asked = torch.einsum("ptml,hmk->phtkl", x, SHARP * self.match).flatten(3)
        queries = torch.cat([asked, by_role, by_first], -1)
        keys = torch.cat([x.flatten(2), roles, is_first], -1)
        scores = (queries.flatten(1, 2) @ keys.mT).unflatten(1, queries.shape[1:3])
        position = torch.arange(x.shape[1])
        near = position[:, None] - torch.arange(len(PLACES) - 1)
        scores = scores.scatter_add(
            -1, near.clamp(min=0).expand_as(by_place), by_place * (near >= 0)
        )
        return (scores + hidden).log_softmax(-1)

    def copied(self, x: Variables, inputs: Inputs, patterns: Patterns) -> Variables:
        offered = torch.einsum("ptvl,cv->pctl", x, self.copy)
        if len(self.writers) != len(self.gain) or self.writers != sorted(set(self.writers)):
            patterns = patterns[:, self.writers]
        kept = self.gain[self.writers].T[inputs.roles] * inputs.real[..., None]
        return (patterns @ offered).transpose(1, 2) * kept[..., None]

    def gated(self, x: Variables) -> Variables:
        return F.relu(self.gate @ x - self.threshold.abs()[:, None])


class Machine(nn.Module):
    def __init__(self, forms: int, heads: int, roles: int, shapes: Sequence[Shape]) -> None:
        super().__init__()
        self.layers: list[Layer] = []
        variables = forms
        for index, shape in enumerate(shapes):
            self.layers.append(Layer(variables, heads, roles, shape))
            self.add_module(f"layer{index}", self.layers[-1])
            variables += len(shape.heads) + shape.gates
        self.step = nn.Parameter(0.1 * torch.randn(variables))  # a node's logit, from its numbers
        self.stop = nn.Parameter(torch.zeros(forms, variables))  # matched within the last token
        self.stop_bias = nn.Parameter(torch.zeros(()))

    def forward(
        self, inputs: Inputs, off: Collection[Head] = (), given: Sequence[Patterns] | None = None
    ) -> Trace:
        """The heads in `off` copy nothing. With patterns `given`, all copy by those."""
        x, forms = inputs.nodes.float(), len(self.stop)
        visible = (inputs.real[:, None, None] | torch.eye(x.shape[1]).bool()).tril()
        hidden = torch.zeros(visible.shape).masked_fill(~visible, -1e4)
        log_patterns, copied = [], []
        for index, layer in enumerate(self.layers):
            log_patterns.append(layer.attend(x, inputs, hidden))
            new = layer.copied(x, inputs, given[index] if given else log_patterns[-1].exp())
            if off:
                new = new * torch.tensor([(index, h) not in off for h in layer.writers])[:, None]
            copied.append(new)
            x = torch.cat([x, new], 2)
            if len(layer.gate):
                x = torch.cat([x, layer.gated(x)], 2)
        last = x[:, -1]
        stop = ((last[:, :forms] @ last.mT) * self.stop).sum((1, 2)) + self.stop_bias
        logits = SHARP * torch.cat([self.step @ last, stop[:, None]], 1)
        return Trace(logits, log_patterns, copied, x)

    def named(self, *kinds: str) -> list[nn.Parameter]:
        return [w for name, w in self.named_parameters() if name.split(".")[-1] in kinds]
