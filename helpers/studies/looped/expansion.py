"""The looped model, written out as an ordinary transformer for graphs of one size.

Each loop becomes a layer, and each channel becomes a dimension for every label. An ordinary
transformer has no mask but the causal one, so the position embedding also carries faint *flags*,
by which each head scores down the tokens that it may not read.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from helpers.models.transformer import Config, Transformer
from helpers.studies.looped import model as looped
from helpers.studies.looped.model import KEPT, MARKS, Design, Looped
from helpers.studies.looped.tied import (
    HEAD_PLAIN,
    NORM_WIDTH,
    POOLING,
    SCORE_SCALE,
    TiedBlock,
    TiedLinear,
)

Matrix = Float[Tensor, "outputs inputs"]
Affine = tuple[Matrix, Float[Tensor, " outputs"]]
FAINT = 0.003  # a flag's size, which is too small to change a token's norm
FIRST_PENALTY, LATER_PENALTY = 200, 4000  # later streams are larger, and norms shrink the flags


def _bits(nodes: int, edges: int) -> int:
    """Enough to number the edges, the `|`, and the tokens after it."""
    return (edges + nodes + 4).bit_length()


def expanded_config(design: Design, task: str, nodes: int, edges: int) -> Config:
    flags = _bits(nodes, edges) + 2
    # LayerNorm takes a dimension away, and each flag has two.
    stream = design.plain + design.stream.channels * nodes + 1 + 2 * flags
    d_head = max(HEAD_PLAIN + nodes + flags, -(-stream // design.heads))
    config = Config(task, design.loops + 2, design.heads, design.heads * d_head, nodes, edges)
    d_mlp = design.hidden.plain + design.hidden.channels * (nodes + 1)
    return config.with_sizes(config.d_vocab, config.positions, d_head, d_mlp)


def _layout(config: Config) -> tuple[Tensor, Float[Tensor, "pos flag"]]:
    """Each position's role, and its flags: "not a key after the first block", and its group's.

    An edge's tokens are one group, and each later token is a group of its own. A group's flags are
    a 1 and the bits of its number, as 1 and -1. The goal has zeros, and so is open to all.
    """
    goal, position = config.encoder.query_position, torch.arange(config.positions)
    role = torch.tensor([looped.SOURCE, looped.TARGET, looped.BAR])[position % 3]
    role[goal:], role[goal], role[goal + 1] = looped.NODE, looped.GOAL, looped.BAR
    group = torch.where(position < goal - 1, position // 3, position - goal + config.edges + 1)
    bits = group[:, None] >> torch.arange(_bits(config.nodes, config.edges)) & 1
    of_group = F.pad(2 * bits - 1, (1, 0), value=1) * (position != goal)[:, None]
    hidden = (role != looped.TARGET) & (position != goal - 1)
    return role, torch.cat([hidden[:, None], of_group], 1).float()


def _mean_free_basis(width: int, columns: int) -> Matrix:
    """Orthonormal columns that each sum to zero, so that LayerNorm has no mean to take off."""
    normal = F.normalize(torch.eye(width)[-1] + width**-0.5, dim=0)
    return (torch.eye(width) - 2 * normal.outer(normal))[:, :columns].float()


def _basis(design: Design, config: Config) -> Matrix:
    """Where each of our numbers lies in the expanded stream, whose last dimensions are flags."""
    flags = 2 * (_bits(config.nodes, config.edges) + 2)
    size = design.plain + design.stream.channels * config.nodes
    return F.pad(_mean_free_basis(config.width - flags, size), (0, 0, 0, flags))


def _untied(linear: TiedLinear, labels: int) -> Affine:
    """For vectors that list the plain part and then each channel."""
    matrix = torch.block_diag(linear.plain, torch.kron(linear.mix, torch.eye(labels).float()))
    if linear.pool is not None:
        outputs, inputs = linear.plain.shape
        matrix[:outputs, inputs:] = POOLING * linear.pool.repeat_interleave(labels, 1)
    return matrix, F.pad(linear.bias, (0, len(linear.mix) * labels))


def _by_head(rows: Tensor, config: Config) -> Tensor:
    """We list every head's plain part and then the channels; an ordinary block, head by head."""
    parts = rows.tensor_split([config.heads * HEAD_PLAIN])
    spare = rows.new_zeros(len(parts[0]) // HEAD_PLAIN, config.d_head, *rows.shape[1:])
    heads = [part.unflatten(0, (config.heads, -1)) for part in parts]
    return torch.cat([*heads, spare], 1)[:, : config.d_head].flatten(0, 1)


def _mlp(block: TiedBlock, nodes: int) -> tuple[Affine, Affine]:
    """Each hidden channel gets one more neuron, which stands for an unused label."""
    plain, channels = len(block.up.plain), len(block.up.mix)
    owner = torch.cat([torch.arange(channels).repeat_interleave(nodes), torch.arange(channels)])
    up, up_bias = _untied(block.up, nodes)
    up, up_bias = F.pad(up, (0, 0, 0, channels)), F.pad(up_bias, (0, channels))
    up[plain:, : block.threshold.in_features] = block.threshold.weight[owner]
    up_bias[plain:] = block.threshold.bias[owner]
    down, down_bias = _untied(block.down, nodes)
    unused = down[:, plain:].unflatten(1, (channels, nodes)).sum(-1)
    return (up, up_bias), (torch.cat([down, -unused], 1), down_bias)


def _block(block: TiedBlock, config: Config, basis: Matrix) -> dict[str, Tensor]:
    """An ordinary block's matrices and biases. `basis` turns our stream into its stream."""
    reads, writes = dict[str, Affine](), dict[str, Affine]()
    for name, linear in zip("qkv", (block.q, block.k, block.v), strict=True):
        scale = SCORE_SCALE * config.d_head**0.5 if name == "q" else 1
        matrix, bias = (scale * _by_head(part, config) for part in _untied(linear, config.nodes))
        reads[f"attn.{name}"] = matrix, bias
    matrix, bias = _untied(block.o, config.nodes)
    writes["attn.o"] = _by_head(matrix.T, config).T, bias
    reads["mlp.in"], writes["mlp.out"] = _mlp(block, config.nodes)

    weights: dict[str, Tensor] = {}
    for name, (matrix, bias) in reads.items():
        weights |= {f"{name}.weight": matrix @ basis.T, f"{name}.bias": bias}
    for name, (matrix, bias) in writes.items():
        weights |= {f"{name}.weight": basis @ matrix, f"{name}.bias": basis @ bias}
    return weights


def _mask(weights: dict[str, Tensor], config: Config, flags: Matrix, later: float | None) -> None:
    """Give each head's last dimensions to the flags. A token that may be read loses exactly 0."""
    q, k = (weights[f"attn.{name}.weight"].unflatten(0, (config.heads, -1)) for name in "qk")
    if later:
        size = 100  # the key's share of the product, so that both weights fit in fp16
        penalty = later * LATER_PENALTY * config.d_head**0.5
        weights["attn.q.bias"].view(config.heads, -1)[:, -1] = -penalty / size
        k[:, -1] = size * flags[0]
        return
    # The bits' products add up to their number only within a group.
    one, *bits = (FIRST_PENALTY * config.d_head**0.5 / 2) ** 0.5 * flags[1:]
    q[:, -len(bits) - 1 :] = torch.stack([-len(bits) * one, *bits])
    k[:, -len(bits) - 1 :] = torch.stack([one, *bits])


@torch.no_grad()
def expanded(net: Looped, config: Config) -> Transformer:
    """`config` is from `expanded_config`, and `net` is on the CPU."""
    nodes, (role, flagged) = config.nodes, _layout(config)
    # A flag is held twice, with opposite signs, so that it has no mean either.
    pairs = torch.kron(torch.eye(flagged.shape[1]), torch.tensor([1.0, -1.0])).float()
    flags = F.pad(pairs, (config.width - pairs.shape[1], 0))
    basis = _basis(net.design, config)
    stretch = (config.width / NORM_WIDTH) ** 0.5  # so that the stream's mean square is the same

    kinds = looped.kinds(nodes)
    names = F.pad(torch.eye(nodes).repeat(2, 1), (0, 0, MARKS, 0)).float()
    labels = F.pad(torch.kron(net.embed_label[None], names), (net.design.plain, 0))
    places = net.embed_role[role] @ basis.T[: net.design.plain] + FAINT * flagged @ flags
    outputs = torch.cat([F.one_hot(kinds).float(), names * (kinds == MARKS + 1)[:, None]], 1)
    matrix, bias = _untied(net.unembed, nodes)
    weights = {
        "embed.weight": stretch * labels @ basis.T,
        "pos_embed.weight": stretch * places,
        "unembed.weight": outputs @ matrix @ basis.T,
        "unembed.bias": outputs @ bias,
    }
    written = {block: _block(block, config, basis) for block in (net.first, net.loop, net.last)}
    norms = ["ln_final"]
    for layer, block in enumerate([net.first, *[net.loop] * net.design.loops, net.last]):
        # A layer cannot shrink the stream, so each loop writes larger than the one before.
        growth = KEPT ** -min(layer, net.design.loops)
        own = {
            name: weight * (stretch * growth if name.startswith(("attn.o", "mlp.out")) else 1)
            for name, weight in written[block].items()
        }
        _mask(own, config, flags / (2 * FAINT), growth if layer else None)
        weights |= {f"blocks.{layer}.{name}": weight for name, weight in own.items()}
        norms += [f"blocks.{layer}.ln1", f"blocks.{layer}.ln2"]
    for name in norms:
        weights[f"{name}.weight"] = torch.full([config.width], 1 / stretch).float()
        weights[f"{name}.bias"] = torch.zeros(config.width).float()
    return Transformer.holding(config, {name: w.contiguous() for name, w in weights.items()})
