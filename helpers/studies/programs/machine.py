"""A program with free weights, which runs on many prompts at once and can be fitted.

Each token has *variables*, and each variable a number for every node. At first a token holds only
its own node. Then, as in the model, layer by layer:

- A head **matches**. It scores each earlier token by its role, its place and a sum of terms. A term
  is a weight times the overlap of one of the reader's variables with one of that token's; or times
  the *size* of one variable, which is the sum of its numbers.
- It **copies** a weighted sum of the chosen tokens' variables into a new variable.
- **Gates** stand for an MLP. Each acts on a node's own numbers: `relu(weighted sum - threshold)`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from helpers.studies.programs.prompts import Inputs

PLACES = ("early", "late")  # in the prompt: see `places`
NEAR = ("itself", "before_1", "before_2", "before_3")  # the token that reads, and those before it
FADE, SPAN = 8, 50  # in tokens
FAINTEST = -25  # the logarithm of a weight of attention: arithmetic on underflows is very slow
SHARP = 8  # scores and logits are so many times the weights, so that all weights are near 1
Marks = Float[Tensor, "prompt token role_and_place"]
Variables = Float[Tensor, "variable prompt token label"]
Patterns = Float[Tensor, "prompt head query key"]
Queries = Int[Tensor, " query"]  # positions in a prompt, which end with its last
Strengths = Float[Tensor, "prompt layer head"]
Head = tuple[int, int]  # its layer, and its number there


class Shape(NamedTuple):
    """What one layer writes."""

    heads: list[int]  # for each new variable, the head that writes it
    gates: int


class Trace(NamedTuple):
    logits: Float[Tensor, "prompt label_and_stop"]
    log_patterns: list[Patterns]
    patterns: list[Patterns]
    copied: list[Variables]  # by layer, what its heads wrote
    variables: Variables


def mix(weights: Float[Tensor, "new variable"], x: Variables) -> Variables:
    """Weighted sums of variables."""
    return (weights @ x.flatten(1)).unflatten(1, x.shape[1:])


def places(real: Bool[Tensor, "prompt token"]) -> Float[Tensor, "prompt token place"]:
    """`early` fades from a prompt's first token on, and `late` rises evenly to 0 on its last."""
    count = real.cumsum(1)
    return torch.stack([(-count / FADE).exp(), (count - count[:, -1:]) / SPAN], -1)


class Layer(nn.Module):
    def __init__(self, variables: int, heads: int, roles: int, shape: Shape) -> None:
        super().__init__()
        self.writers, copies = shape.heads, len(shape.heads)
        self.match = nn.Parameter(torch.zeros(heads, variables, variables))  # theirs, then mine
        self.size = nn.Parameter(torch.zeros(heads, variables))  # how many nodes theirs holds
        self.by_size = nn.Parameter(torch.zeros(heads, variables, roles))  # mine, then their role
        self.bias = nn.Parameter(torch.zeros(heads, roles, roles + len(PLACES) + len(NEAR)))
        self.copy = nn.Parameter(
            torch.full([copies, variables], 0.15) + 0.02 * torch.randn(copies, variables)
        )
        self.gain = nn.Parameter(torch.ones(heads, roles))  # how much a role keeps of its copy
        self.gate = nn.Parameter(0.2 + 0.15 * torch.randn(shape.gates, variables + copies))
        self.threshold = nn.Parameter(torch.full([shape.gates], 0.1))

    def attend(self, x: Variables, marks: Marks, queries: Queries) -> Patterns:
        """As logarithms."""
        heads, roles = self.gain.shape
        bias = marks[:, None, queries, :roles] @ (SHARP * self.bias)  # by the query's role
        by_role, by_place, by_nearness = bias.split([roles, len(PLACES), len(NEAR)], -1)
        mine = x.index_select(2, queries)
        by_role = by_role + mine.sum(-1).permute(1, 2, 0)[:, None] @ (SHARP * self.by_size)
        asked = mix(SHARP * self.match.flatten(0, 1), mine) + SHARP * self.size.view(-1, 1, 1, 1)
        asked = asked.unflatten(0, (heads, -1)).permute(2, 0, 3, 1, 4).flatten(3)
        keys = torch.cat([x.permute(1, 2, 0, 3).flatten(2), marks], -1)
        scores = torch.cat([asked, by_role, by_place], -1).flatten(1, 2) @ keys.mT
        scores = scores.unflatten(1, asked.shape[1:3])

        near = queries[:, None] - torch.arange(len(NEAR))
        scores.scatter_add_(-1, near.clamp(min=0).expand_as(by_nearness), by_nearness * (near >= 0))
        back = queries[:, None] - torch.arange(x.shape[2])
        is_real = marks[:, None, None, :, :roles].any(-1)
        visible = is_real & (back > 0) | (back == 0)
        return scores.add_(torch.where(visible, 0.0, -1e4)).log_softmax(-1)

    def copied(self, x: Variables, marks: Marks, patterns: Patterns) -> Variables:
        """`marks` are those of the queries."""
        new = patterns.transpose(0, 1)[self.writers] @ mix(self.copy, x)
        roles = marks[..., : self.gain.shape[1]]
        return new * (roles @ self.gain[self.writers].T).movedim(-1, 0)[..., None]

    def gated(self, x: Variables) -> Variables:
        return F.relu(mix(self.gate, x) - self.threshold[:, None, None, None])


class Machine(nn.Module):
    def __init__(self, forms: int, heads: int, roles: int, shapes: Sequence[Shape]) -> None:
        super().__init__()
        self.layers: list[Layer] = []
        self.roles, self.shapes, variables = roles, list(shapes), forms
        for index, shape in enumerate(shapes):
            self.layers.append(Layer(variables, heads, roles, shape))
            self.add_module(f"layer{index}", self.layers[-1])
            variables += len(shape.heads) + shape.gates
        self.step = nn.Parameter(torch.zeros(variables))  # a node's logit, from its numbers
        self.stop = nn.Parameter(torch.zeros(forms, variables))  # matched within the last token
        self.stop_bias = nn.Parameter(torch.zeros(()))

    def forward(
        self,
        inputs: Inputs,
        strengths: Strengths | None = None,
        given: Sequence[Patterns] | None = None,
        queries: Sequence[Queries] | None = None,
    ) -> Trace:
        """Run the program.

        Args:
            strengths: How much of its copy each head keeps. At 0 it gives only its mean.
            given: For each layer, patterns to copy by in place of the program's own.
            queries: For each layer, the only tokens that attend. By default, all do.
        """
        x = inputs.nodes.permute(2, 0, 1, 3).float().contiguous()
        roles = (F.one_hot(inputs.roles, self.roles) * inputs.real[..., None]).float()
        marks = torch.cat([roles, places(inputs.real)], -1)
        log_patterns, patterns, copied = [], [], []
        for index, layer in enumerate(self.layers):
            at = queries[index] if queries else torch.arange(x.shape[2])
            log_patterns.append(layer.attend(x, marks, at))
            patterns.append(log_patterns[-1].clamp(min=FAINTEST).exp())
            new = layer.copied(x, marks[:, at], (given or patterns)[index])
            if strengths is not None:
                mean = new.detach().mean((1, 3), keepdim=True)
                new = mean.lerp(new, strengths[:, index, layer.writers].T[..., None, None])
            copied.append(new)
            if layer is self.layers[-1]:  # no other token is needed again
                x = torch.cat([x.index_select(2, at), new])
            else:
                x = torch.cat([x, x.new_zeros(len(new), *x.shape[1:]).index_copy(2, at, new)])
            if len(layer.gate):
                x = torch.cat([x, layer.gated(x)])
        last = x[:, :, -1]
        stop = (last[: len(self.stop)] * mix(self.stop, last)).sum((0, 2)) + self.stop_bias
        logits = SHARP * torch.cat([mix(self.step[None], last)[0], stop[:, None]], 1)
        return Trace(logits, log_patterns, patterns, copied, x)

    def written_by(self) -> list[tuple[int, int | None]]:
        """For each variable, its layer and its head. A token's own node is of layer -1."""
        written: list[tuple[int, int | None]] = [(-1, None)] * len(self.stop)
        for layer, (heads, gates) in enumerate(self.shapes):
            written += [(layer, head) for head in (*heads, *[None] * gates)]
        return written

    def named(self, *kinds: str) -> list[nn.Parameter]:
        return [w for name, w in self.named_parameters() if name.split(".")[-1] in kinds]
