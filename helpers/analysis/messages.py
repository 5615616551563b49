"""Running a model with a gate on every attention message.

A message is one head's attention weight times value, from the tokens of one role to those of
another. With its gate at 1 it is computed by the run in hand, and at 0 it is the corrupted run's.
The tokens are the clean run's. So with all gates at 1 the logits are the clean run's, and with all
at 0 they are the corrupted run's, since the fork then learns nothing of the change.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from helpers.analysis.interventions import first_difference, plan, same_rows
from helpers.analysis.pairs import Pairs
from helpers.analysis.roles import ROLES, Shifts, role_ids
from helpers.analysis.sites import Site
from helpers.limits import require_memory
from helpers.models.planner import Planner
from helpers.models.reference import LAST, Chunk, Hook

GOLDEN = (5**0.5 - 1) / 2  # the fractional parts of its multiples spread evenly, however few
Gates = Float[Tensor, "*batch layer head query_role key_role"]  # for all pairs, or for each
Messages = Bool[Tensor, "layer head query_role key_role"]
Scores = Float[Tensor, "layer head query_role key_role"]


class GatedModel:
    """A model and some pairs, ready to be run with any gates. The model must not change meanwhile.

    >>> from helpers.analysis.pairs import line_up
    >>> planner = helpers.load("handbuilt")
    >>> pair = line_up(planner, [("0>1,0>2|1:0", "0>1,0>2|2:0")])
    >>> gated = GatedModel(planner, pair)
    >>> round(pair.effect(gated.recovered(torch.ones(gated.shape))).value, 2)
    1.0
    """

    @torch.no_grad()
    def __init__(self, planner: Planner, pairs: Pairs, shifts: Shifts | None = None) -> None:
        config, batch = planner.config, pairs.clean
        self.pairs, self.shape = pairs, (config.layers, config.heads, len(ROLES), len(ROLES))
        self.shifts = torch.zeros(self.shape[:2], dtype=torch.long) if shifts is None else shifts
        self.roles = {
            shift: role_ids(pairs, shift) for shift in {0, *self.shifts.unique().tolist()}
        }

        # No gate matters before the first token that differs, so a reader may skip those tokens
        # even when gradients are wanted: these are of the gates, and never of the weights.
        self.reader = planner.reader(len(pairs))
        self.first = first_difference(batch, pairs.corrupted)
        self.chunks = list(plan(self.reader, batch, self.first))

        run = sum(chunk.batch.tokens[:, chunk.window].numel() for chunk in self.chunks)
        size = 4 * run * config.layers * config.heads * (len(batch.index) + config.d_head)
        require_memory(size, f"The messages of {len(pairs):,} pairs", "Give fewer pairs.")
        names = [Site(name, n).hook for n in range(config.layers) for name in ("pattern", "v")]
        self.corrupted = [
            self.reader.read(same_rows(pairs.corrupted, chunk), names) for chunk in self.chunks
        ]

    def candidates(self) -> Messages:
        """The messages that, in some pair, can both differ between the runs and reach the fork."""
        batch = self.pairs.clean
        can_differ = batch.real & (batch.index >= self.first[:, None])
        queries = F.one_hot(self.roles[0], len(ROLES)) * can_differ[..., None]
        occurs = {}
        for shift, roles in self.roles.items():
            keys_so_far = (F.one_hot(roles, len(ROLES)) * batch.real[..., None]).cumsum(1)
            occurs[shift] = torch.einsum("bpq,bpk->qk", queries.float(), keys_so_far.float()) > 0
        found = torch.stack([occurs[shift] for shift in self.shifts.flatten().tolist()])
        found = found.view(self.shape)
        found[-1, :, torch.arange(len(ROLES)) != ROLES.index("fork")] = False
        return found

    @torch.no_grad()
    def recovered(self, gates: Gates | Messages) -> Float[Tensor, " batch"]:
        """Each pair's logit difference above the corrupted run's. `pairs.effect` scales it."""
        gates = gates.float().expand(len(self.pairs), *self.shape)
        recovered = torch.empty(len(self.pairs))
        for chunk, corrupted in zip(self.chunks, self.corrupted, strict=True):
            recovered[chunk.rows] = self._run(chunk, corrupted, gates[chunk.rows])
        return recovered

    @torch.enable_grad()
    def scores(self, steps: int) -> Scores:
        """Integrated gradients: each message's share of the effect, as all gates rise together.

        Each pair is run at `steps` evenly spaced heights, from an offset of its own. Attention
        switches suddenly, and the same few heights for every pair could all miss the switch.
        """
        offsets = (0.5 + GOLDEN * torch.arange(len(self.pairs))) % 1
        gap, total = self.pairs.gap, torch.zeros(self.shape)
        for chunk, corrupted in zip(self.chunks, self.corrupted, strict=True):
            for step in range(steps):
                heights = (step + offsets[chunk.rows]) / steps
                gates = heights.view(-1, 1, 1, 1, 1).repeat(1, *self.shape).requires_grad_()
                aligned = self._run(chunk, corrupted, gates) * gap[chunk.rows].sign()
                total += torch.autograd.grad(aligned.sum(), gates)[0].sum(0)
        return total / steps / gap.abs().sum()

    def _run(self, chunk: Chunk, corrupted: dict[str, Tensor], gates: Gates) -> Tensor:
        members = {
            shift: F.one_hot(roles[chunk.rows, : chunk.window.stop], len(ROLES)).float()
            for shift, roles in self.roles.items()
        }
        queries, hooks = members[0][:, None, chunk.window], []
        for layer, layer_gates in enumerate(gates.unbind(1)):
            keys = torch.stack([members[shift] for shift in self.shifts[layer].tolist()], 1)
            hooks += _gate(layer, queries @ layer_gates @ keys.mT, corrupted, chunk.begin)
        return self.pairs[chunk.rows].recovered(self.reader.read(chunk, [LAST], hooks)[LAST])


def _gate(
    layer: int,
    gates: Float[Tensor, "batch head query key"],
    corrupted: dict[str, Tensor],
    begin: int,
) -> list[Hook]:
    """Hooks that scale a layer's own messages down, and make up the rest from the corrupted run."""
    pattern_hook, value_hook, z_hook = (Site(name, layer).hook for name in ("pattern", "v", "z"))
    pattern, values = corrupted[pattern_hook], corrupted[value_hook]
    values = values.repeat_interleave(pattern.shape[1] // values.shape[2], 2)  # heads may share
    gates = gates.to(pattern)
    # Values before `begin` are not computed again. Both runs share them, so weights can be added.
    early, late = ((1 - gates) * pattern).tensor_split([begin], -1)

    def scale(own: Tensor, hook: object) -> Tensor:
        return gates * own + F.pad(early, (0, late.shape[-1]))

    def make_up(z: Tensor, hook: object) -> Tensor:
        return z + torch.einsum("bhqk,bkhd->bqhd", late, values)

    return [(pattern_hook, scale), (z_hook, make_up)]
