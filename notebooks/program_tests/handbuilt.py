"""A looped model whose weights are written by hand, so that its program is known.

At the start of two arms, it runs the notebook's program, except that it guesses by label.
"""

import torch

from helpers.studies.looped.model import GOAL, KEPT, KINDS, SOURCE, Design, Looped
from helpers.studies.looped.planner import LoopedPlanner
from helpers.studies.looped.tied import NORM_WIDTH, SCORE_SCALE, TiedBlock

SET, OWN, FIRST = range(3)  # the channels: a token's set, its own node, and its source or the goal
MEMBER = 0.1  # a node's number in a channel, which is too small to change a token's norm
MATCH = 30  # the attention score for a node in common
LINEAR = 10  # far above zero, GELU changes nothing


def _look(block: TiedBlock, head: int, wanted: list[int], offered: int, read: int) -> None:
    """Attend to tokens whose `offered` channel shares a node with a `wanted` one of our own."""
    block.q.mix[head, wanted] = MATCH / SCORE_SCALE / MEMBER**2
    block.k.mix[head, offered] = block.v.mix[head, read] = 1


@torch.no_grad()
def handbuilt(loops: int, nodes: int, edges: int) -> LoopedPlanner:
    net = Looped(Design(plain=2, heads=2, loops=loops))
    for weight in net.parameters():
        weight.zero_()
    # One large constant makes LayerNorm divide by 1. The other plain number marks a first node.
    net.embed_role[:, 0] = NORM_WIDTH**0.5
    net.embed_role[[SOURCE, GOAL], 1] = net.embed_label[OWN] = MEMBER

    # The first block copies the marked token's node.
    net.first.q.bias[0], net.first.k.plain[0, 1] = MATCH / SCORE_SCALE / MEMBER, 1
    net.first.v.mix[0, OWN] = net.first.o.mix[[SET, FIRST], 0] = 1

    # The loop averages the sets of the edges that lead into its own. An edge also finds itself,
    # which gives it somewhere harmless to look.
    loop = net.loop
    _look(loop, 0, [SET, OWN], offered=OWN, read=SET)
    loop.o.mix[SET, 0], loop.o.bias[0] = 1, (1 - KEPT) * NORM_WIDTH**0.5
    # Three of the MLP's channels make up for what each loop takes off, and clear the set.
    loop.up.mix[:3, :3], loop.threshold.bias[:3] = torch.eye(3), LINEAR
    loop.down.mix[:3, :3] = torch.diag(torch.tensor([-1, 1 / KEPT - 1, 1 / KEPT - 1]))
    # Two more make a step, which writes any node that was in the average back at full size.
    loop.up.mix[3:5, SET], loop.threshold.bias[3:5] = 1000 / MEMBER, torch.tensor([-5, -15])
    loop.down.mix[SET, 3:5] = torch.tensor([1, -1]) * MEMBER / 10

    # The last block joins on sets once more, and marks the children. The one that is also in the
    # set has the highest logit.
    _look(net.last, 0, [SET], offered=OWN, read=SET)
    _look(net.last, 1, [OWN], offered=FIRST, read=OWN)
    net.last.o.mix[SET, 0], net.last.o.mix[FIRST, 1] = 1, 20
    net.unembed.mix[0, [SET, FIRST]], net.unembed.bias[KINDS - 1] = 10 / MEMBER, 10
    return LoopedPlanner(net, nodes, edges)
