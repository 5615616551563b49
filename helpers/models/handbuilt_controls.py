"""Hand-built models that search in other ways than the paper's: controls for a trace."""

import torch

from helpers.models import wiring
from helpers.models.planner import Planner
from helpers.models.transformer import Block
from helpers.models.wiring import COPIED, EMPTY, FOUND, ONE, STEP, TARGET, Design, Slot

PLAIN = Design(copy=0, back=(1, 2, 3), pick=5, edges_on="target", colon=False)


@torch.no_grad()
def doubling() -> Planner:
    """It knows 1, 3 and 7 of the goal's ancestors after layers 1, 2 and 3.

    In the plain hand-built model the edges' tokens search back too, and nothing reads what they
    find. Here each step also copies that. An edge sees only those listed before it, so the model
    needs them in `forward` order.

    >>> doubling().solve("0>1,0>8,1>2,2>3,3>4,4>5,5>6|6:0")
    [[0, 1, 2, 3, 4, 5, 6]]
    """
    net = wiring.write_weights(PLAIN)
    # Layer 3 looks up the node in FOUND[1], so layer 2 puts the farther of its two there.
    _copy_more(net.active[2], source_into=FOUND[2], gathered=FOUND[:1], gathered_into=FOUND[1])
    _copy_more(net.active[3], source_into=FOUND[2], gathered=FOUND, gathered_into=FOUND[2])
    return Planner(net)


def _copy_more(block: Block, source_into: Slot, gathered: list[Slot], gathered_into: Slot) -> None:
    """Make a head that copies an edge's source also copy the ancestors that the edge has found."""
    weights, nodes = dict(block.attn.named_parameters()), len(source_into)
    # Subtracting the empty slot undoes LayerNorm's centring, as in `wiring`.
    weights["v.weight"][nodes : 2 * nodes] = (torch.stack(gathered) - EMPTY).sum(0)
    weights["o.weight"][:, : 2 * nodes] = torch.cat([source_into, gathered_into]).T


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
