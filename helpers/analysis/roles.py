"""The roles between which attention carries messages, wherever a model keeps its edges."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from helpers.analysis.measurements import patterns
from helpers.analysis.pairs import Pairs
from helpers.models.batches import Batch, Ids, Mask
from helpers.models.planner import Planner

DEPTH = 6  # edges farther back than this are among the rest
EDGE_ROLES = ("edges out of fork", *(f"edge {k} back" for k in range(1, DEPTH + 1)))
ROLES = ("fork", "path", "colon", "goal", *EDGE_ROLES, "rest")  # a token has the first that fits
FARTHEST = 2  # an edge may be kept on the tokens of one listed up to so many places later
CLEARLY = 0.05  # more attention than the edge's own tokens get, to count as kept elsewhere
Shifts = Int[Tensor, "layer head"]


def role_ids(pairs: Pairs, shift: int = 0) -> Ids:
    """Each token's index into `ROLES`. An edge is `k back` if it is so in either problem.

    With `shift`, each edge's role goes to the tokens that come so many positions after its own.

    >>> from helpers.analysis.pairs import line_up
    >>> pair = line_up(helpers.load("trees"), [("0>1,1>3,0>2|3:0", "0>1,1>3,0>2|2:0")])
    >>> [ROLES[role] for role in role_ids(pair)[0, [0, 3, -3, -1]]]
    ['edges out of fork', 'edge 1 back', 'goal', 'fork']
    """
    batch = pairs.clean
    edges = _later(_edge_masks(pairs.clean) | _edge_masks(pairs.corrupted), shift)
    # The last edge has no neighbour in the list, so it may be kept on the goal or the colon.
    free = ~edges.any(0)
    query = [batch.at(batch.last), batch.path, batch.colon & free, batch.back(0) & free]
    masks = torch.stack([*query, *edges, torch.ones_like(free)])
    return masks.int().argmax(0)


def find_shifts(planner: Planner, pairs: Pairs) -> Shifts:
    """For each head, how many tokens after an edge's own it looks for that edge.

    It is the shift at which the colon and the fork give most attention to one role, and 0 unless
    that is clearly more than the role's own tokens get.
    """
    batch = pairs.clean
    edges, per_edge = _edge_masks(batch), int((batch.edge_index == 0).sum(1).max())
    shifted = torch.stack([_later(edges, shift) for shift in range(FARTHEST * per_edge + 1)])
    # Only the list counts, or a head that reads the goal would seem to read the last edge.
    keys = (shifted & ~batch.query).float()
    attention = torch.einsum("blhk,srbk->lhsrb", _searching_attention(planner, batch), keys)
    best_role = attention.mean(-1).argmax(-1)
    attention = attention.take_along_dim(best_role[..., None, None], 3)[:, :, :, 0]

    gains = attention - attention[:, :, :1]
    gain, noise = gains.mean(-1), 3 * gains.std(-1, correction=0) / len(batch) ** 0.5
    clear = gain > noise.clamp(min=CLEARLY)
    # Several shifts cover a token. The least of them moves the other tokens' roles least.
    near_best = gain >= 0.9 * gain.amax(-1, keepdim=True)
    return (clear & near_best).int().argmax(-1)


def _edge_masks(batch: Batch) -> Bool[Tensor, "role batch pos"]:
    """In the order of `EDGE_ROLES`. They may overlap."""
    leaving = torch.zeros_like(batch.real)
    for row, (problem, path) in enumerate(zip(batch.problems, batch.paths, strict=True)):
        places = [place for place, edge in enumerate(problem.edges) if edge[0] == path[-1]]
        leaving[row] = torch.isin(batch.edge_index[row], torch.tensor(places))
    return torch.stack([leaving, *(batch.back(k) for k in range(1, DEPTH + 1))])


def _later(masks: Bool[Tensor, "*role batch pos"], shift: int) -> Bool[Tensor, "*role batch pos"]:
    return F.pad(masks, (shift, 0))[..., : masks.shape[-1]]


def _searching_attention(planner: Planner, batch: Batch) -> Float[Tensor, "batch layer head key"]:
    """The attention of the colon and the fork, added together."""
    query = slice(batch.goal, None)
    readers: Mask = (batch.colon | batch.at(batch.last))[:, query]
    return torch.einsum("blhqk,bq->blhk", patterns(planner, batch, query), readers.float())
