"""The graphs model, written out as an ordinary transformer for graphs of one size.

The stream has a few *channels*, each with a dimension for every label, and then some plain numbers.
Layer 0 is given, not learnt: it copies each edge's source to its target, and the goal to the path.
Each loop is a layer, and so is the last head. Every token of the path runs the same search.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from helpers.models.transformer import Config, Transformer
from helpers.studies.search.model import Search, scale

Matrix = Float[Tensor, "outputs inputs"]
Weights = dict[str, Tensor]
# The channels: a token's own node, the node that layer 0 copies to it, what a head has just read
# as sources and as targets, and the tally. The marks follow.
OWN, COPIED, SOURCES, TARGETS, TALLY, MARKS = range(6)
# The plain numbers: three facts about a position, and the last head's resting. The bits of the
# position follow, and then those of the position that it reads in layer 0.
NO_KEY, BAR, NO_PATH, ENDING, BITS = range(5)
PER_BIT = 30  # layer 0's score for each bit that agrees
HIDDEN = 1e6  # taken off the score of a token that is neither an edge's target nor the `|`


def expanded_config(task: str, marks: int, loops: int, nodes: int, edges: int) -> Config:
    config = Config(task, loops + 2, 1, 0, nodes, edges, norm=False, relu=True)
    bits = config.positions.bit_length()
    width = (MARKS + marks) * nodes + BITS + 2 * bits
    sized = replace(config, width=width)
    d_head, d_mlp = max(2 * nodes + 1, bits), (3 * marks + 2) * nodes
    return sized.with_sizes(config.d_vocab, config.positions, d_head, d_mlp)


class _Writer:
    """Every matrix is made of rows of the identity, which each pick out a part of the stream."""

    def __init__(self, net: Search, config: Config) -> None:
        self.net, self.config, self.nodes = net, config, config.nodes
        labelled = (MARKS + len(net.goal)) * config.nodes
        picks = torch.eye(config.width, dtype=torch.float32)
        self.channel = picks[:labelled].unflatten(0, (-1, config.nodes))
        self.plain = picks[labelled:]
        self.here, self.wanted = self.plain[BITS:].chunk(2)

    def mixed(self, weights: Float[Tensor, "channel *new"], channels: Tensor) -> Matrix:
        """Rows that read weighted sums of channels, alike for every label."""
        return torch.tensordot(weights, channels, ([0], [0])).flatten(0, -2)

    def embeddings(self) -> Weights:
        config, own, ids = self.config, self.channel[OWN], self.config.encoder
        steps = [ids.step_tokens(node)[0] for node in range(self.nodes)]
        embed = own.new_zeros(config.d_vocab, config.width)
        embed[steps] = embed[[ids.vocab.index(str(node)) for node in range(self.nodes)]] = own
        unembed = torch.zeros_like(embed)
        unembed[steps], unembed[ids.ending] = self.channel[TARGETS], self.plain[ENDING]

        goal, position = ids.query_position, torch.arange(config.positions)
        is_bar, on_path = position == goal - 1, position > goal + 1
        is_target = (position < goal) & (position % 3 == 1)
        reads = torch.where(on_path, goal, position - is_target.long())
        facts = torch.stack([~(is_target | is_bar), is_bar, ~on_path], 1).float()
        places = facts @ self.plain[:ENDING]
        for number, rows in ((position, self.here), (reads, self.wanted)):
            bits = number[:, None] >> torch.arange(len(rows)) & 1
            places += (2 * bits - 1).float() @ rows
        return {
            "embed.weight": embed,
            "pos_embed.weight": places,
            "unembed.weight": scale(self.net.confidence) * unembed,
            "unembed.bias": embed.new_zeros(config.d_vocab),
        }

    def attention(self, q: Matrix, k: Matrix, v: Matrix, to: Matrix) -> Weights:
        """A head that scores by `q` and `k`, and copies what `v` picks into what `to` picks."""
        size = self.config.d_head
        q, k, v, to = (F.pad(rows, (0, 0, 0, size - len(rows))) for rows in (q, k, v, to))
        matrices = {"q": size**0.5 * q, "k": k, "v": v, "o": to.T}
        weights = {f"attn.{name}.weight": rows for name, rows in matrices.items()}
        return weights | {f"attn.{n}.bias": k.new_zeros(len(rows)) for n, rows in matrices.items()}

    def over_edges(self, as_source: Matrix, as_target: Matrix, rest: Tensor, last: bool) -> Weights:
        """A head whose keys are each edge's two ends, and that rests at the `|`."""
        ends = torch.cat([self.channel[COPIED], self.channel[OWN]])
        may_read = rest * self.plain[[BAR]] - HIDDEN * self.plain[[NO_KEY]]
        to = [self.channel[SOURCES], self.channel[TARGETS], last * self.plain[[ENDING]]]
        weights = self.attention(
            q=torch.cat([as_source, as_target]),
            k=torch.cat([ends, may_read]),
            v=torch.cat([ends, self.plain[[BAR]]]),
            to=torch.cat(to),
        )
        weights["attn.q.bias"][len(ends)] = self.config.d_head**0.5
        return weights

    def mlp(self, into_marks: Matrix, bias: Float[Tensor, " mark"]) -> Weights:
        """New marks, from two ReLUs each. More neurons count the old marks and wipe them out."""
        marks, old = self.channel[MARKS:].flatten(0, 1), self.channel[MARKS:]
        spent = torch.cat([marks, self.channel[SOURCES], self.channel[TARGETS]])
        counted = (self.net.count[:, None, None] * self.channel[TALLY]).expand_as(old).flatten(0, 1)
        wiped = F.pad(counted, (0, 0, 0, 2 * self.nodes)) - spent
        most = into_marks.abs().sum(1).max() + bias.abs().max()  # since no input is above 1
        into_marks = into_marks - 2 * most * self.plain[NO_PATH]  # only the path's tokens think
        bias = bias.repeat_interleave(self.nodes)
        # A mark's two neurons can be huge. Side by side, they cancel before rounding loses more.
        pairs = torch.stack([into_marks, into_marks], 1).flatten(0, 1)
        return {
            "mlp.in.weight": torch.cat([pairs, spent]),
            "mlp.in.bias": F.pad(torch.stack([bias, bias - 1], 1).flatten(), (0, len(spent))),
            "mlp.out.weight": torch.cat([torch.stack([marks, -marks], 1).flatten(0, 1), wiped]).T,
            "mlp.out.bias": bias.new_zeros(self.config.width),
        }

    def first(self) -> Weights:
        own, copied = self.channel[OWN], self.channel[COPIED]
        copying = self.attention(PER_BIT * self.wanted, self.here, own, copied)
        return copying | self.mlp(self.mixed(self.net.goal[None], copied[None]), self.net.blank)

    def loop(self) -> Weights:
        marks, (query, rest) = self.channel[MARKS:], self.net.head()
        as_source, as_target = self.mixed(query, marks).chunk(2)
        inputs = torch.cat([marks, self.channel[[SOURCES, TARGETS]]])
        mlp = self.mlp(self.mixed(self.net.mixing(), inputs), self.net.bias)
        return self.over_edges(as_source, as_target, rest, last=False) | mlp

    def last(self) -> Weights:
        sharpness, bonus = scale(self.net.last_sharpness), scale(self.net.own_edge)
        tally, rest = sharpness * self.channel[TALLY], sharpness * self.net.last_rest + bonus
        head = self.over_edges(bonus * self.channel[OWN] - tally, tally, rest, last=True)
        return {name: torch.zeros_like(weight) for name, weight in self.first().items()} | head


@torch.no_grad()
def expanded(net: Search, config: Config) -> Transformer:
    """`config` is from `expanded_config`. Each layer has weights of its own, to edit."""
    writer = _Writer(net, config)
    weights = writer.embeddings()
    for layer, block in enumerate([writer.first(), *[writer.loop()] * (config.layers - 2)]):
        weights |= _in_layer(layer, block)
    return Transformer.holding(config, weights | _in_layer(config.layers - 1, writer.last()))


def _in_layer(layer: int, block: Weights) -> Weights:
    return {
        f"blocks.{layer}.{name}": weight.clone(memory_format=torch.contiguous_format)
        for name, weight in block.items()
    }
