"""The earlier looped design: a first block, one block that is looped, and a last block.

What each token may read is fixed by its place in the prompt, as in `3 >5 , 0 >3 | 5 : 0 >3`.

- In the first block, an edge's target (`>5`) reads itself and its source (`3`). The start and each
  step read themselves and the goal.
- After that, a token reads only the targets of edges, and the `|`, up to its own place.

Where it looks among those, and what it keeps, are learnt. Nothing reads the other tokens, so they
are not computed here, and no position is needed. `expansion` writes out the ordinary
transformer that gives the same logits on the path.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from helpers.studies.looped.tied import Size, Stream, TiedBlock, TiedLinear

SOURCE, TARGET, BAR, GOAL, NODE = range(5)  # a token's role; a NODE is the start or a step
MARKS = 3  # `,`, `:` and `|` come first in the vocabulary, and each is a kind of token
KINDS = MARKS + 2  # the other two kinds are a bare label, as in `4`, and a step, as in `>4`
KEPT = 0.8  # of the stream, each time round, so that one more loop has as much say as the last
Pairs = Int[Tensor, "batch pos 2"]  # of node numbers


@dataclass(frozen=True)
class Design:
    plain: int  # numbers a token, beside its channels
    heads: int
    loops: int

    @property
    def stream(self) -> Size:
        return Size(self.plain, self.heads + 2)

    @property
    def hidden(self) -> Size:
        return Size(2 * self.plain, 3 * self.stream.channels)


class Graphs(NamedTuple):
    """Edge lists, each with any number of questions about the next step."""

    edges: Pairs  # (source, target); a shorter list begins with rows of -1
    questions: Pairs  # (goal, the node that the path has reached)


def kinds(nodes: int) -> Int[Tensor, " vocab"]:
    return torch.tensor([*range(MARKS), *[MARKS] * nodes, *[MARKS + 1] * nodes])


class Looped(nn.Module):
    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design, stream = design, design.stream
        self.embed_role = nn.Parameter(0.7 * torch.randn(NODE + 1, stream.plain))
        self.embed_label = nn.Parameter(3 * torch.randn(stream.channels))
        self.first, self.loop, self.last = (
            TiedBlock(stream, design.heads, design.hidden) for _ in range(3)
        )
        self.unembed = TiedLinear(stream, Size(KINDS, 1), 0.2)

    @classmethod
    def random(cls, design: Design, seed: int) -> "Looped":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return cls(design).float()

    def four_cases(self) -> Stream:
        """The first block's outputs: for an edge, the `|`, a node, and a node that is the goal.

        It sees two tokens and treats labels alike, so no prompt holds any other case.
        """
        like = self.embed_label
        roles = torch.tensor([[SOURCE, TARGET], [BAR, BAR], [GOAL, NODE], [GOAL, NODE]])
        one, other, none = [1, 0], [0, 1], [0, 0]
        names = like.new_tensor([[one, other], [none, none], [one, other], [one, one]])
        x = Stream(self.embed_role[roles], like[:, None, None, None] * names)
        return self.first(x, like.new_zeros(4, 1, 2))

    def forward(self, graphs: Graphs, nodes: int) -> Float[Tensor, "batch question vocab"]:
        """The logits of each question's next token, in a vocabulary that names so many nodes."""
        edges, questions = graphs
        pairs = torch.cat([edges, torch.full_like(edges[:, :1], -1), questions], 1)
        names = F.one_hot(pairs + 1, nodes + 1)[..., 1:].bool()
        # Each row keeps the labels that it uses, filled up with unused ones to a common number.
        present = names[:, : edges.shape[1]].flatten(1, 2).any(1, keepdim=True).int()
        used = present.topk(int(present.sum(-1).max())).indices
        names = names.take_along_dim(used[:, None], -1)

        keys = edges.shape[1] + 1
        case = 2 + (pairs[..., 0] == pairs[..., 1])
        case[:, : keys - 1], case[:, keys - 1] = 0, 1
        plain, labels = self.four_cases()
        labels = torch.einsum("cbpn,bpnl->cbpl", labels[:, case, 0], names.to(labels))
        x = Stream(plain[case, 0], labels.contiguous())

        places = torch.arange(pairs.shape[1], device=pairs.device)
        is_listed = F.pad(edges[:, None, :, 0] >= 0, (0, 1), value=True)
        earlier = places[:keys] < places[:, None]
        visible = (is_listed & earlier) | (places[:keys] == places[:, None])
        bias = plain.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
        for _ in range(self.design.loops):
            x = self.loop(x.times(KEPT), bias)
        of_kinds, (of_used,) = self.unembed(self.last(x, bias[:, keys:]).normalised())

        # A token's logit is that of its kind, and a step's has that of its label added.
        steps = MARKS + nodes + used.expand_as(of_used)
        return of_kinds[..., kinds(nodes)].scatter_add(-1, steps, of_used)
