"""The roles that name a circuit's connections, and finding where a head looks for an edge."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from helpers.analysis.interventions import activations
from helpers.analysis.roles import edges_back, role_mask
from helpers.models.batches import Batch, Ids
from helpers.models.planner import Planner

LEAST_DEPTH = 6  # edges back that have roles of their own, however near the goal is
FARTHEST = 2  # an edge may be kept on the tokens of one listed up to so many places later
CLEARLY = 0.05  # more attention than the edge's own tokens get, to count as kept elsewhere
Shifts = Int[Tensor, "layer head"]


def edge_roles(depth: int = 0) -> tuple[str, ...]:
    return "edges out of fork", *edges_back(max(depth, LEAST_DEPTH))


def roles_to(depth: int = 0) -> tuple[str, ...]:
    """Every role, for a search that goes so many edges back. Farther edges are among the rest."""
    return "fork", "path", "colon", "goal", *edge_roles(depth), "rest"


def search_depth(*batches: Batch) -> int:
    """The most edges from a fork to its goal, in rows that end at their fork."""
    rows = (row for batch in batches for row in zip(batch.problems, batch.paths, strict=True))
    return max(problem.distance.get(path[-1], 0) for problem, path in rows)


def later(masks: Bool[Tensor, "*role batch pos"], shift: int) -> Bool[Tensor, "*role batch pos"]:
    """Moved so many positions to the right."""
    return F.pad(masks, (shift, 0))[..., : masks.shape[-1]]


def role_ids(batches: Sequence[Batch], roles: Sequence[str], shift: int = 0) -> Ids:
    """For each token, the first of the roles that fits it in any of some lined-up batches.

    With `shift`, each edge's role goes to the tokens that come so many positions after its own.

    >>> batch = helpers.load("trees").encode_prompts("0>1,1>3,0>2|3:0")
    >>> [roles_to()[role] for role in role_ids([batch], roles_to())[0, [0, 3, -3, -1]]]
    ['edges out of fork', 'edge 1 back', 'goal', 'fork']
    """
    masks = {role: torch.stack([role_mask(b, role) for b in batches]).any(0) for role in roles}
    edges = {role: later(mask, shift) for role, mask in masks.items() if role.startswith("edge")}
    # The last edge has no neighbour in the list, so it may be kept on the goal or the colon.
    free = ~torch.stack([masks["rest"] & False, *edges.values()]).any(0)
    masks |= edges | {role: masks[role] & free for role in ("colon", "goal")}
    return torch.stack(list(masks.values())).int().argmax(0)


def find_shifts(planner: Planner, batch: Batch) -> Shifts:
    """For each head, how many tokens after an edge's own it looks for that edge.

    It is the shift at which the colon and the fork give most attention to one role, and 0 unless
    that is clearly more than the role's own tokens get.
    """
    edges = torch.stack([role_mask(batch, role) for role in edge_roles()])
    per_edge = int((batch.edge_index == 0).sum(1).max())
    shifted = torch.stack([later(edges, shift) for shift in range(FARTHEST * per_edge + 1)])
    # Only the list counts, or a head that reads the goal would seem to read the last edge.
    keys, query = (shifted & ~batch.query).float(), slice(batch.list_end, None)
    readers = (batch.colon | batch.at(batch.last))[:, query].float()
    seen = torch.einsum("blhqk,bq->blhk", activations(planner, batch, "pattern", at=query), readers)
    attention = torch.einsum("blhk,srbk->lhsrb", seen, keys)
    best_role = attention.mean(-1).argmax(-1)
    attention = attention.take_along_dim(best_role[..., None, None], 3)[:, :, :, 0]

    gains = attention - attention[:, :, :1]
    gain, noise = gains.mean(-1), 3 * gains.std(-1, correction=0) / len(batch) ** 0.5
    clear = gain > noise.clamp(min=CLEARLY)
    # Several shifts cover a token. The least of them moves the other tokens' roles least.
    near_best = gain >= 0.9 * gain.amax(-1, keepdim=True)
    return (clear & near_best).int().argmax(-1)
