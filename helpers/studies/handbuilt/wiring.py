"""The weights of the hand-built model. notebooks/circuits.py shows them at work.

The residual stream is cut into named slots. A slot is a matrix of rows of the identity, so
`SLOT @ x` reads it from the stream, and sums and multiples of slots can be read in the same way.
"""

import math
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from helpers.models.transformer import Block, Config, Transformer

CONFIG = Config("trees", layers=6, heads=1, width=128, nodes=16, edges=15)
TOKEN = CONFIG.encoder.vocab.index
Slot = Float[Tensor, "size width"]

_free = iter(torch.eye(CONFIG.width, dtype=torch.float32, device="cpu"))


def _slot(size: int) -> Slot:
    return torch.stack([next(_free) for _ in range(size)])


# Slots that hold a node, with one dimension for each.
BARE = _slot(16)  # the token's own node, if it is written as in `7`
STEP = _slot(16)  # the token's own node, if it is written as in `>7`
COPIED = _slot(16)  # a bare node from another token: an edge's source, or on the path the goal
TARGET = _slot(16)  # a step from another token: an edge's target, or on the path the answer
FOUND = [_slot(16) for _ in range(3)]  # the goal's parent, its grandparent, and the one before
# Slots that the position fills.
ADDRESS = _slot(4)  # four bits, which tell the 15 edges and the goal apart
WANTS = _slot(4)  # the address that this token copies from
KEEPS = _slot(1)  # this token keeps an edge
RESTS = _slot(1)  # this token holds no node, so a search that has ended can rest on it
IS_SEPARATOR, IS_COLON = _slot(1), _slot(1)
# The rest.
ARRIVED = _slot(1)  # the path has reached the goal
BALLAST, EMPTY = _slot(2), _slot(1)  # these undo LayerNorm: see `_blank` and `_read`

HEAVY = 32  # the ballast is this and its negative
ONE = BALLAST[:1] / HEAVY  # reads 1 on every token
CURRENT = BARE + STEP  # on the path, the node at which it stands
KEEPERS = {"target": 1, "separator": 2, "next source": 3}  # tokens after an edge's source

# Attention scores. Larger ones would be sharper, and would leave gradients nothing to follow.
PER_BIT = 5  # for each bit of an address that is as wanted
MATCH = 12  # for an edge that has the node being looked up
LEADS_ON = 5  # for a child that the search has found
MUST = 24  # for what a token must be, to be read at all
SURE = 10  # the logit of a step that has all the attention


class Design(NamedTuple):
    """The options of `handbuilt`, which describes them."""

    copy: int
    back: tuple[int, ...]
    pick: int
    edges_on: str
    colon: bool

    @property
    def hand_over(self) -> int:
        """The layer in which the path reads the colon."""
        return self.pick - 1


@torch.no_grad()
def write_weights(design: Design) -> Transformer:
    """The algorithm: copy the goal, go back an edge a layer, and pick the child."""
    net = _blank()
    blocks = net.active
    _embed_tokens(net)
    _embed_positions(net, design)

    # One head does two jobs, since each position says which address it wants. The path copies the
    # goal, and each keeper its edge. Other tokens read the separators, which hold no node.
    write_head(
        blocks[design.copy],
        scores=[(PER_BIT * WANTS, ADDRESS), (2 * PER_BIT * ONE, IS_SEPARATOR)],
        copies=[(BARE, COPIED), (STEP, TARGET)],
    )
    write_both(blocks[design.copy], CURRENT, COPIED, into=ARRIVED)

    # A target knows its own node. Any other keeper gave half its attention to each end.
    source, target = (COPIED, STEP) if design.edges_on == "target" else (2 * COPIED, 2 * TARGET)

    # Find the edge into the latest node, and copy its source. If there is none, or the search has
    # come back to the current node, rest.
    trail = [COPIED, *FOUND[: len(design.back)]]
    for layer, (latest, parent) in zip(design.back, pairwise(trail), strict=True):
        lookup = MATCH * (latest - CURRENT), target
        otherwise = (MUST + MATCH / 2) * ONE, RESTS
        write_head(blocks[layer], [lookup, (MUST * ONE, KEEPS), otherwise], [(source, parent)])

    # The colon's trail is added to the path's own, and each then counts for half.
    found = torch.stack(trail).sum(0)
    if design.colon:
        write_head(blocks[design.hand_over], [(MATCH * ONE, IS_COLON)], [(found, trail[-1])])
        found = found / 2

    # Of the edges out of the current node, prefer the one whose target is on the trail. A short
    # list begins with a `next source` that follows no edge, so a keeper must also hold a target.
    is_edge = MUST * ONE, KEEPS + target.sum(0)
    write_head(
        blocks[design.pick],
        scores=[(MATCH * CURRENT, source), (LEADS_ON * found, target), is_edge],
        copies=[(target, TARGET)],
    )

    # Say that target, or the closing comma on arrival.
    steps = [TOKEN(f">{node}") for node in range(CONFIG.nodes)]
    net.unembed.weight[steps] = _read(SURE * TARGET)
    net.unembed.weight[TOKEN(",")] = _read(2 * SURE * ARRIVED)[0]
    return net


def _embed_tokens(net: Transformer) -> None:
    table = net.embed.weight
    table += HEAVY * (BALLAST[0] - BALLAST[1])
    for node in range(CONFIG.nodes):
        table[TOKEN(f"{node}")] += BARE[node]
        table[TOKEN(f">{node}")] += STEP[node]
    table[[TOKEN(","), TOKEN("|")]] += IS_SEPARATOR
    table[TOKEN(":")] += IS_COLON[0]


def _embed_positions(net: Transformer, design: Design) -> None:
    """A short edge list begins late, so a position always has the same job."""
    table, goal = net.pos_embed.weight, CONFIG.encoder.query_position
    bar, colon, start = goal - 1, goal + 1, goal + 2
    *addresses, goal_address = torch.tensor(list(product((-1, 1), repeat=4))).float()

    sources = range(0, goal, CONFIG.encoder.list_length(1))
    for source, address in zip(sources, addresses, strict=True):
        table[source] += address @ ADDRESS
        if design.edges_on != "target":
            table[source + KEEPERS["target"]] += address @ ADDRESS
        table[source + KEEPERS[design.edges_on]] += address @ WANTS + KEEPS[0]

    table[goal] += goal_address @ ADDRESS
    table[colon if design.colon else start :] += goal_address @ WANTS
    table[goal if design.edges_on == "separator" else bar] += RESTS[0]


def write_head(
    block: Block, scores: Sequence[tuple[Slot, Slot]], copies: Sequence[tuple[Slot, Slot]]
) -> None:
    """Write a head from two lists of pairs.

    Args:
        scores: What the reading token asks, and what the token read offers. The score is the sum
            of their dot products.
        copies: What is taken from the token read, and where the reading token puts it.
    """
    asks, offers = map(torch.cat, zip(*scores, strict=True))
    takes, puts = map(torch.cat, zip(*copies, strict=True))
    weights = dict(block.attn.named_parameters())
    weights["q.weight"][: len(asks)] = _read(asks) * math.sqrt(CONFIG.d_head)
    weights["k.weight"][: len(offers)] = _read(offers)
    weights["v.weight"][: len(takes)] = _read(takes)
    weights["o.weight"][:, : len(puts)] = puts.T


def write_both(block: Block, one: Slot, other: Slot, into: Slot) -> None:
    """Write an MLP that gives 1 if two slots hold the same node, with a neuron for each node."""
    steep = 20  # so far from zero, GELU is as good as max(x, 0)
    assert block.mlp is not None
    weights = dict(block.mlp.named_parameters())
    weights["in.weight"][: len(one)] = _read(steep * (one + other - 1.5 * ONE))
    weights["out.weight"][:, : len(one)] = into.T / (0.5 * steep)


def _blank() -> Transformer:
    """A model in which nothing happens.

    LayerNorm divides by the stream's spread. The ballast so outweighs the other slots that this
    is all but constant, and the norm's own scale multiplies it back.
    """
    net = Transformer.outline(CONFIG).to_empty(device="cpu")
    for weight in net.parameters():
        weight.zero_()
    for module in net.modules():
        if isinstance(module, nn.LayerNorm):
            module.weight.fill_(HEAVY * math.sqrt(len(BALLAST) / CONFIG.width))
    return net


def _read(slot: Slot) -> Slot:
    """LayerNorm also takes the mean from every dimension. The empty one shows how much that was."""
    return slot - slot.sum(1, keepdim=True) * EMPTY
