"""A transformer block whose weights are tied so that it treats every node label alike.

Renaming a graph's nodes does not change its shortest paths, but an ordinary model has to learn
that. Here the stream has a *plain* part, and a few *channels* that each hold one number for every
label. A weight on a channel is one number too, shared by all labels, so the same weights serve a
graph of any size. They start random, and nothing here knows about paths.

A label that a prompt does not use stays at zero, so it is left out of the computation.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

NORM_WIDTH = 192  # LayerNorm's mean is over this many numbers, however many labels there are
HEAD_PLAIN = 8  # a head has so many plain dimensions, and one channel
SCORE_SCALE = 48**-0.5  # of attention scores, likewise whatever the number of labels
POOLING = 0.1  # a sum over the labels is far larger than the other inputs
Heads = Float[Tensor, "head batch pos d_head"]
Bias = Float[Tensor, "batch query key"]  # 0 where visible, and minus infinity elsewhere


class Size(NamedTuple):
    plain: int
    channels: int


class Stream(NamedTuple):
    plain: Float[Tensor, "batch pos plain"]
    labels: Float[Tensor, "channel batch pos label"]

    def plus(self, other: "Stream") -> "Stream":
        return Stream(self.plain + other.plain, self.labels + other.labels)

    def times(self, scale: Tensor | float) -> "Stream":
        return Stream(self.plain * scale, self.labels * scale)

    def at(self, positions: slice) -> "Stream":
        return Stream(self.plain[:, positions], self.labels[:, :, positions])

    def normalised(self) -> "Stream":
        """What LayerNorm does to a stream whose mean is zero."""
        squares = self.plain.square().sum(-1) + (self.labels * self.labels).sum(0).sum(-1)
        return self.times(torch.rsqrt(squares / NORM_WIDTH + 1e-5)[..., None])


class TiedLinear(nn.Module):
    """Plain to plain, and channels to channels. With `pools`, also channels' sums to plain."""

    def __init__(self, reads: Size, writes: Size, scale: float = 1, pools: bool = False) -> None:
        super().__init__()
        self.plain = nn.Parameter(torch.randn(writes.plain, reads.plain) * scale / reads.plain**0.5)
        self.bias = nn.Parameter(torch.zeros(writes.plain))
        mix = torch.randn(writes.channels, reads.channels)
        self.mix = nn.Parameter(mix * scale / reads.channels**0.5)
        self.pool = nn.Parameter(torch.zeros(writes.plain, reads.channels)) if pools else None

    def forward(self, x: Stream) -> Stream:
        plain = F.linear(x.plain, self.plain, self.bias)
        if self.pool is not None:
            plain = plain + F.linear(x.labels.sum(-1).movedim(0, -1), POOLING * self.pool)
        return Stream(plain, (self.mix @ x.labels.flatten(1)).unflatten(1, x.labels.shape[1:]))


class TiedBlock(nn.Module):
    """Attention and an MLP. In the MLP, the plain part sets each hidden channel's threshold."""

    def __init__(self, stream: Size, heads: int, hidden: Size) -> None:
        super().__init__()
        self.heads, inner = heads, Size(heads * HEAD_PLAIN, heads)
        self.q, self.k, self.v = (TiedLinear(stream, inner, 0.6) for _ in "qkv")
        self.o = TiedLinear(inner, stream, 0.3, pools=True)
        self.up = TiedLinear(stream, hidden, 0.6, pools=True)
        self.threshold = nn.Linear(stream.plain, hidden.channels)
        self.down = TiedLinear(hidden, stream, 0.3, pools=True)

    def forward(self, x: Stream, bias: Bias) -> Stream:
        """Only the first positions are keys, and only the last are run: as many as `bias` has."""
        y, (queries, keys) = x.normalised(), bias.shape[-2:]
        asking, known = slice(-queries, None), y.at(slice(keys))
        q, k, v = map(self._by_head, (self.q(y.at(asking)), self.k(known), self.v(known)))
        z = F.scaled_dot_product_attention(q, k, v, bias[None], scale=SCORE_SCALE)
        plain, labels = z.split([HEAD_PLAIN, z.shape[-1] - HEAD_PLAIN], -1)
        x = x.at(asking).plus(self.o(Stream(plain.permute(1, 2, 0, 3).flatten(2), labels)))
        return x.plus(self._mlp(x.normalised()))

    def _by_head(self, x: Stream) -> Heads:
        plain = x.plain.unflatten(-1, (self.heads, HEAD_PLAIN)).permute(2, 0, 1, 3)
        return torch.cat([plain, x.labels], -1)

    def _mlp(self, x: Stream) -> Stream:
        hidden = self.up(x)
        threshold = self.threshold(x.plain).movedim(-1, 0)[..., None].contiguous()
        # Taking off what an unused label would give keeps such labels at zero.
        offset = -F.gelu(threshold)  # negated here, where the tensor is small
        labels = F.gelu(hidden.labels + threshold) + offset
        return self.down(Stream(F.gelu(hidden.plain), labels))
