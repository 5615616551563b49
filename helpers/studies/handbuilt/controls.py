"""A hand-built model that searches forward: a control for the test of a search's direction."""

import torch

from helpers.models.planner import Planner
from helpers.studies.handbuilt import wiring
from helpers.studies.handbuilt.wiring import COPIED, FOUND, ONE, STEP, TARGET, Design, Slot

PLAIN = Design(copy=0, back=(1, 2, 3), pick=5, edges_on="target", colon=False)


@torch.no_grad()
def forward() -> Planner:
    """It follows one child for four edges, and takes it if the goal is there, or else the other.

    That decides a fork between two chains of exactly four edges, which is all that it is for.

    >>> forward().solve("0>1,0>5,1>2,2>3,3>4,5>6,6>7,7>8|4:0")[0][:2]
    [0, 1]
    """
    net = wiring.write_weights(PLAIN)
    blocks = net.active
    for layer in range(1, 6):
        for weight in blocks[layer].attn.parameters():
            weight.zero_()

    def follow(layer: int, node: Slot, into: Slot, *more: tuple[Slot, Slot]) -> None:
        """Find an edge out of a node, and copy its target."""
        scores = [(200 * node, COPIED), (200 * ONE, wiring.KEEPS), *more]
        wiring.write_head(blocks[layer], scores, [(STEP, into)])

    child, second, third = FOUND
    larger_label = 8 * ONE, torch.arange(len(STEP)).float()[None] @ STEP
    follow(1, wiring.CURRENT, child, larger_label)
    follow(2, child, second)
    follow(3, second, third)
    follow(4, third, second)
    met_goal = wiring.RESTS  # the path has no other use for this slot
    wiring.write_both(blocks[4], second, COPIED, into=met_goal)
    follow(5, wiring.CURRENT, TARGET, (-20 * child, STEP))
    wiring.write_both(blocks[5], child, met_goal, into=2 * TARGET)
    return Planner(net)
