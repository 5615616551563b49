"""A transformer whose weights are tied so that it treats every node label alike.

Renaming a graph's nodes does not change its shortest paths, but an ordinary model has to learn
that, and the labels that it confuses are its main source of errors. Here the stream has a *plain*
part, and a few *channels* that each hold one number for every label. A weight on a channel is one
number too, shared by all labels. The weights start random, and nothing here knows about paths.

Labels that a prompt does not use stay at zero, so they are left out of the computation.
`Tied.untied` writes out the ordinary transformer that computes the same logits.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from helpers.models.batches import Ids
from helpers.models.transformer import Bias, Config, Logits, Transformer, Visible, as_bias

Matrix = Float[Tensor, "outputs inputs"]
PERIODS = (3, 4.7, 7.3, 13, 29, 71, 170, 500)  # of the waves that mark positions; an edge is 3
SPARE = 6  # the fewest dimensions that a head needs, beside the labels, to find positions
POOLING = 0.1  # a sum over the labels is far larger than the other inputs
MARKS = 3  # `,`, `:` and `|` come first in the vocabulary, and each is a kind of token
KINDS = MARKS + 2  # the other two kinds are a bare label, as in `4`, and a step, as in `>4`


class Size(NamedTuple):
    plain: int
    channels: int


class Stream(NamedTuple):
    plain: Float[Tensor, "batch pos plain"]
    labels: Float[Tensor, "channel batch pos label"]

    def plus(self, other: "Stream") -> "Stream":
        return Stream(self.plain + other.plain, self.labels + other.labels)

    def after(self, skip: int) -> "Stream":
        return Stream(self.plain[:, skip:], self.labels[:, :, skip:]) if skip else self

    def normalised(self, width: int) -> "Stream":
        """What LayerNorm does to a stream whose mean is zero."""
        squares = self.plain.square().sum(-1) + (self.labels * self.labels).sum(0).sum(-1)
        scale = torch.rsqrt(squares / width + 1e-5)[..., None]
        return Stream(self.plain * scale, self.labels * scale)


def _split(total: int, channel: int) -> Size:
    """As many channels of this size as leave an eighth of the total plain."""
    channels = total * 7 // 8 // channel
    return Size(total - channels * channel, channels)


def check_room(config: Config) -> None:
    """Each head needs a dimension for every label, and the stream needs a channel."""
    least = max(config.heads * (config.nodes + SPARE), 2 * config.nodes)
    if config.width < least:
        raise ValueError(
            f"width is {config.width}, which is too little for {config.nodes} nodes: this task "
            "gives every label a dimension of its own in each head. Give at least "
            f"width={least + least % 2 * config.heads}, or fewer heads, or start from `init`."
        )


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

    def untied(self, labels: int) -> tuple[Matrix, Float[Tensor, " outputs"]]:
        """The matrix and bias, for vectors that list the plain part and then each channel."""
        matrix = torch.block_diag(self.plain, torch.kron(self.mix, torch.eye(labels).float()))
        if self.pool is not None:
            outputs, inputs = self.plain.shape
            matrix[:outputs, inputs:] = POOLING * self.pool.repeat_interleave(labels, 1)
        return matrix, F.pad(self.bias, (0, len(self.mix) * labels))


class TiedBlock(nn.Module):
    """Each head has one channel. In the MLP, the plain part sets each channel's threshold."""

    def __init__(self, config: Config, stream: Size) -> None:
        super().__init__()
        self.config = config
        heads = Size(config.heads * (config.d_head - config.nodes), config.heads)
        hidden = _split(config.d_mlp, config.nodes + 1)  # `untied` needs one more neuron a channel
        self.q, self.k, self.v = (TiedLinear(stream, heads, 0.6) for _ in "qkv")
        self.o = TiedLinear(heads, stream, 0.3, pools=True)
        self.up = TiedLinear(stream, hidden, 0.6, pools=True)
        self.threshold = nn.Linear(stream.plain, hidden.channels)
        self.down = TiedLinear(hidden, stream, 0.3, pools=True)

    def forward(self, x: Stream, bias: Bias, skip: int) -> Stream:
        x = x.after(skip).plus(self._attend(x.normalised(self.config.width), bias, skip))
        return x.plus(self._mlp(x.normalised(self.config.width)))

    def _attend(self, x: Stream, bias: Bias, skip: int) -> Stream:
        def by_head(y: Stream) -> Float[Tensor, "head batch pos d_head"]:
            plain = y.plain.unflatten(-1, (self.config.heads, -1)).permute(2, 0, 1, 3)
            return torch.cat([plain, y.labels], -1)

        q, k, v = by_head(self.q(x.after(skip))), by_head(self.k(x)), by_head(self.v(x))
        # With the unused labels left out, the vectors are shorter than `d_head`.
        mask, scale = bias[:, :, skip:].transpose(0, 1), self.config.d_head**-0.5
        z = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        plain, labels = z.split([self.config.d_head - self.config.nodes, x.labels.shape[-1]], -1)
        return self.o(Stream(plain.permute(1, 2, 0, 3).flatten(2), labels))

    def _mlp(self, x: Stream) -> Stream:
        hidden = self.up(x)
        threshold = self.threshold(x.plain).movedim(-1, 0)[..., None].contiguous()
        # Taking off what an unused label would give keeps such labels at zero.
        offset = -F.gelu(threshold)  # negated here, where the tensor is small
        labels = F.gelu(hidden.labels + threshold) + offset
        return self.down(Stream(F.gelu(hidden.plain), labels))

    def untied(self, basis: Matrix) -> dict[str, Tensor]:
        """An ordinary block's matrices and biases. `basis` turns our stream into its stream."""
        nodes, reads, writes = self.config.nodes, {}, {}
        # We list every head's plain part and then the channels; an ordinary block, head by head.
        inner = torch.arange(self.config.heads * self.config.d_head)
        parts = inner.tensor_split([len(self.q.plain)])
        order = torch.cat([part.view(self.config.heads, -1) for part in parts], 1).flatten()
        for name, linear in zip("qkv", (self.q, self.k, self.v), strict=True):
            matrix, bias = linear.untied(nodes)
            reads[f"attn.{name}"] = matrix[order], bias[order]
        matrix, bias = self.o.untied(nodes)
        writes["attn.o"] = matrix[:, order], bias

        # Each hidden channel gets one more neuron, which stands for an unused label.
        plain, channels = len(self.up.plain), len(self.up.mix)
        owner = torch.cat([torch.arange(channels).repeat_interleave(nodes), torch.arange(channels)])
        matrix, bias = self.up.untied(nodes)
        matrix, bias = F.pad(matrix, (0, 0, 0, channels)), F.pad(bias, (0, channels))
        matrix[plain:, : self.threshold.in_features] = self.threshold.weight[owner]
        bias[plain:] = self.threshold.bias[owner]
        reads["mlp.in"] = matrix, bias
        matrix, bias = self.down.untied(nodes)
        unused = matrix[:, plain:].unflatten(1, (channels, nodes)).sum(-1)
        writes["mlp.out"] = torch.cat([matrix, -unused], 1), bias

        weights: dict[str, Tensor] = {}
        for name, (matrix, bias) in reads.items():
            weights |= {f"{name}.weight": matrix @ basis.T, f"{name}.bias": bias}
        for name, (matrix, bias) in writes.items():
            weights |= {f"{name}.weight": basis @ matrix, f"{name}.bias": basis @ bias}
        return weights


def _mean_free_basis(width: int) -> Float[Tensor, "width width-1"]:
    """Orthonormal columns that each sum to zero, so that LayerNorm has no mean to take off."""
    normal = F.normalize(torch.eye(width)[-1] + width**-0.5, dim=0)
    return (torch.eye(width) - 2 * normal.outer(normal))[:, :-1].float()


class Tied(nn.Module):
    """It is called as a `Transformer` is."""

    kinds: Ids  # of each token in the vocabulary
    waves: Float[Tensor, "pos feature"]

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        stream = _split(config.width - 1, config.nodes)  # LayerNorm takes one dimension away
        kinds = torch.tensor([*range(MARKS), *[MARKS] * config.nodes, *[MARKS + 1] * config.nodes])
        positions = torch.arange(config.positions)[:, None]
        angles = 2 * math.pi * positions / torch.tensor(PERIODS)
        in_query = positions >= config.encoder.query_position
        waves = torch.cat([angles.sin(), angles.cos(), 2.0 * in_query], 1)
        self.register_buffer("kinds", kinds, persistent=False)
        self.register_buffer("waves", waves, persistent=False)
        self.embed_kind = nn.Parameter(0.7 * torch.randn(KINDS, stream.plain))
        self.embed_label = nn.Parameter(3 * torch.randn(KINDS, stream.channels))
        self.embed_waves = nn.Parameter(0.25 * torch.randn(waves.shape[1], stream.plain))
        self.blocks = nn.ModuleList(TiedBlock(config, stream) for _ in range(config.layers))
        self.unembed = TiedLinear(stream, Size(KINDS, 1), 0.2)

    @classmethod
    def random(cls, config: Config, seed: int) -> "Tied":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return cls(config).float()

    def _names(self, tokens: Ids) -> Float[Tensor, "*shape label"]:
        """One-hot labels, and zeros for punctuation."""
        labels = F.one_hot((tokens - MARKS) % self.config.nodes, self.config.nodes)
        return (labels * (tokens >= MARKS)[..., None]).float()

    def forward(self, tokens: Ids, position_ids: Ids, visible: Visible, skip: int = 0) -> Logits:
        names, kinds = self._names(tokens), self.kinds[tokens]
        # Each row keeps the labels that it uses, filled up with unused ones to a common number.
        present = names.amax(1, keepdim=True)
        used = present.topk(int(present.sum(-1).max())).indices
        places = F.embedding(position_ids, self.waves @ self.embed_waves)
        strengths = F.embedding(kinds, self.embed_label).movedim(-1, 0).contiguous()
        labels = strengths[..., None] * names.take_along_dim(used, -1)
        x, bias = Stream(F.embedding(kinds, self.embed_kind) + places, labels), as_bias(visible)
        for block in self.blocks:
            x = block(x, bias, skip if block is self.blocks[-1] else 0)
        of_kinds, (of_used,) = self.unembed(x.normalised(self.config.width))
        # A token's logit is that of its kind, and a step's has that of its label added.
        steps = MARKS + self.config.nodes + used.expand_as(of_used)
        return of_kinds.index_select(-1, self.kinds).scatter_add(-1, steps, of_used)

    @torch.no_grad()
    def untied(self) -> Transformer:
        """The ordinary transformer with the same logits. This model must be on the CPU."""
        config, basis = self.config, _mean_free_basis(self.config.width)
        names = self._names(torch.arange(config.d_vocab))
        labels = self.embed_label[self.kinds, :, None] * names[:, None]
        places = self.waves @ self.embed_waves
        matrix, bias = self.unembed.untied(config.nodes)
        is_step = (self.kinds == MARKS + 1)[:, None]
        outputs = torch.cat([F.one_hot(self.kinds).float(), names * is_step], 1)
        inputs = torch.cat([self.embed_kind[self.kinds], labels.flatten(1)], 1)
        weights = {
            "embed.weight": inputs @ basis.T,
            "pos_embed.weight": places @ basis.T[: places.shape[1]],
            "unembed.weight": outputs @ matrix @ basis.T,
            "unembed.bias": outputs @ bias,
        }
        norms = ["ln_final"]
        for layer, block in enumerate(self.blocks):
            assert isinstance(block, TiedBlock)
            weights |= {f"blocks.{layer}.{name}": w for name, w in block.untied(basis).items()}
            norms += [f"blocks.{layer}.ln1", f"blocks.{layer}.ln2"]
        for name in norms:
            weights[f"{name}.weight"] = torch.ones(config.width).float()
            weights[f"{name}.bias"] = torch.zeros(config.width).float()
        return Transformer.holding(config, weights)
