"""Edits that put a gate on every attention connection, for the circuit finder.

A connection is what one head carries, as attention weight times value, from the tokens of one role
to those of another. With its gate at 1 it is computed by the run in hand, and at 0 it is the
corrupted run's. The tokens are the clean run's. So with all gates at 1 the logits are the clean
run's, and with all at 0 the fork learns nothing of the change from any other token.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from helpers.analysis.engine import Engine
from helpers.analysis.pairs import Pairs
from helpers.analysis.sites import Edit, Site
from helpers.inputs.limits import require_memory
from helpers.interop import hook_checks
from helpers.interop.reference import LOGITS, Chunk, Seen
from helpers.models.planner import Planner
from helpers.speed.windows import first_difference
from helpers.stats import Estimate
from helpers.studies.circuits.roles import Shifts, role_ids, roles_to, search_depth

GOLDEN = (5**0.5 - 1) / 2  # the fractional parts of its multiples spread evenly, however few
FEWEST_STEPS, MOST_STEPS = 4, 2048  # of the integral, for each pair
# The standard error allowed in the scores' total, which is about 1. The stricter limit holds only
# for the first so many gradients, which are cheap.
TOLERANCE, STRICT, CHEAP = 0.03, 0.01, 1000
MISSED, FAIR_TRY = 0.1, 32  # if gradients miss this share after so many steps, more will not help
NOTHING = 1e-3  # of the effect
Gates = Float[Tensor, "*batch layer head query_role key_role"]  # for all pairs, or for each
Connections = Bool[Tensor, "layer head query_role key_role"]
Scores = Float[Tensor, "layer head query_role key_role"]


class Gated:
    """A model and some pairs, ready to be run with any gates. The model must not change meanwhile.

    >>> from helpers.analysis.pairs import line_up
    >>> planner = helpers.load("handbuilt")
    >>> pair = line_up(planner, [("0>1,0>2|1:0", "0>1,0>2|2:0")])
    >>> gated = Gated(planner, pair)
    >>> round(gated.effect(torch.ones(gated.shape)).value, 2)
    1.0
    """

    @torch.no_grad()
    def __init__(
        self, planner: Planner, pairs: Pairs, shifts: Shifts | None = None, depth: int = 0
    ) -> None:
        """Roles go back as far as the pairs' search does, or to `depth` if that is farther."""
        config, batch = planner.config, pairs.clean
        self.pairs = pairs.scored_by(planner).fixed()
        self.names = roles_to(max(depth, search_depth(batch, pairs.corrupted)))
        self.shape = config.layers, config.heads, len(self.names), len(self.names)
        self.shifts = torch.zeros(self.shape[:2], dtype=torch.long) if shifts is None else shifts
        self.roles = {
            shift: role_ids([batch, pairs.corrupted], self.names, shift)
            for shift in {0, *self.shifts.unique().tolist()}
        }

        # No gate matters before the first token that differs, so the engine may skip those tokens
        # even when gradients are wanted: these are of the gates, and never of the weights.
        self.engine, layers = Engine(planner, batch), range(config.layers)
        self.engine.prepared([Edit(Site(s, n), "zero") for n in layers for s in ("pattern", "z")])
        if planner.is_foreign:
            hook_checks.check_attention(planner.model)
        self.first = first_difference(batch, pairs.corrupted)
        self.chunks = list(self.engine.chunks(self.first))

        run = sum(chunk.batch.tokens[:, chunk.window].numel() for chunk in self.chunks)
        size = 4 * run * config.layers * config.heads * (len(batch.index) + config.d_head)
        require_memory(size, f"The attention of {len(pairs):,} pairs", "Give fewer pairs.")
        names = [Site(name, layer).hook for layer in layers for name in ("pattern", "v")]
        self.corrupted = [
            self.engine.run(chunk.of(pairs.corrupted), names) for chunk in self.chunks
        ]

    def candidates(self) -> Connections:
        """Those that, in some pair, can both differ between the runs and reach the fork."""
        batch, count = self.pairs.clean, len(self.names)
        can_differ = batch.real & (batch.index >= self.first[:, None])
        queries = F.one_hot(self.roles[0], count) * can_differ[..., None]
        occurs = {}
        for shift, roles in self.roles.items():
            keys_so_far = (F.one_hot(roles, count) * batch.real[..., None]).cumsum(1)
            occurs[shift] = torch.einsum("bpq,bpk->qk", queries.float(), keys_so_far.float()) > 0
        found = torch.stack([occurs[shift] for shift in self.shifts.flatten().tolist()])
        found = found.view(self.shape)
        found[-1, :, torch.arange(count) != self.names.index("fork")] = False
        return found

    @torch.no_grad()
    def recovered(self, gates: Gates | Connections) -> Float[Tensor, " batch"]:
        """Each pair's logit difference above the corrupted run's. `pairs.effect` scales it."""
        gates = gates.float().expand(len(self.pairs), *self.shape)
        differences = torch.empty(len(self.pairs))
        for chunk, corrupted in zip(self.chunks, self.corrupted, strict=True):
            differences[chunk.rows] = self._difference(chunk, corrupted, gates[chunk.rows])
        return differences - self.pairs.floor

    def effect(self, gates: Gates | Connections) -> Estimate:
        """The share of the effect that these gates keep: 0 is the corrupted run, 1 the clean."""
        return self.pairs.effect(self.recovered(gates), min_gap=0)  # the finder has checked it

    def scores(self, steps: int | None = None) -> Scores:
        """Integrated gradients: each connection's share of the effect, as all gates rise together.

        Each pair is run at evenly spaced heights, from an offset of its own. Attention switches
        suddenly, and a few heights can miss the switch. So unless `steps` is given, their number
        doubles until each pair's scores add up closely enough to what its gates really change.
        A model that switches like a step function hides that from gradients: it gets `losses`.
        """
        offsets = (0.5 + GOLDEN * torch.arange(len(self.pairs))) % 1
        gap, count = self.pairs.gap, steps or FEWEST_STEPS
        heights = (torch.arange(count)[:, None] + offsets) / count
        scores, totals = self._gradients(heights)
        span = gap if steps else gap - self.recovered(torch.zeros(self.shape))
        while not steps:
            error = (totals - span).norm() / gap.abs().sum()
            is_complete = (totals - span).sum().abs() <= MISSED * gap.abs().sum()
            if is_complete and error <= (STRICT if heights.numel() < CHEAP else TOLERANCE):
                break
            if len(heights) >= (MOST_STEPS if is_complete else FAIR_TRY):
                return self.losses()
            between = (heights + 0.5 / len(heights)) % 1
            more_scores, more_totals = self._gradients(between)
            scores, totals = (scores + more_scores) / 2, (totals + more_totals) / 2
            heights = torch.cat([heights, between])
        return scores / gap.abs().sum()

    def losses(self) -> Scores:
        """The effect lost when each connection alone is shut.

        A layer is shut whole, then each head and each query in it, so that most are passed over.
        """
        scores, candidates, gap = torch.zeros(self.shape), self.candidates(), self.pairs.gap
        groups: list[tuple[int, ...]] = [(layer,) for layer in range(self.shape[0])]
        while groups:
            group, gates = groups.pop(), torch.ones(self.shape)
            gates[group] = 0
            lost = (gap - self.recovered(gates)) * gap.sign() / gap.abs().sum()
            if len(group) == len(self.shape):
                scores[group] = lost.sum()
            elif lost.abs().sum() > NOTHING:
                groups += [(*group, n) for n, part in enumerate(candidates[group]) if part.any()]
        return scores

    @torch.enable_grad()
    def _gradients(self, heights: Float[Tensor, "step batch"]) -> tuple[Scores, Tensor]:
        """Averaged over the heights: summed by connection, and by pair."""
        scores, totals = torch.zeros(self.shape), torch.zeros(len(self.pairs))
        signs = self.pairs.gap.sign().view(-1, 1, 1, 1, 1)
        for chunk, corrupted in zip(self.chunks, self.corrupted, strict=True):
            for own in heights[:, chunk.rows]:
                gates = own.view(-1, 1, 1, 1, 1).repeat(1, *self.shape).requires_grad_()
                (slopes,) = torch.autograd.grad(
                    self._difference(chunk, corrupted, gates).sum(), gates
                )
                scores += (slopes * signs[chunk.rows]).sum(0)
                totals[chunk.rows] += slopes.flatten(1).sum(1)
        return scores / len(heights), totals / len(heights)

    def _difference(self, chunk: Chunk, corrupted: Seen, gates: Gates) -> Float[Tensor, " row"]:
        members = {
            shift: F.one_hot(roles[chunk.rows, : chunk.window.stop], len(self.names)).float()
            for shift, roles in self.roles.items()
        }
        queries, edits = members[0][:, None, chunk.window], []
        for layer, layer_gates in enumerate(gates.unbind(1)):
            keys = torch.stack([members[shift] for shift in self.shifts[layer].tolist()], 1)
            edits += _gate(layer, queries @ layer_gates @ keys.mT, corrupted, chunk.begin)
        logits = self.engine.run(chunk, [LOGITS], edits)[LOGITS].float().cpu()
        ours, theirs = logits.gather(1, self.pairs.steps[chunk.rows]).unbind(1)
        return ours - theirs


def _gate(
    layer: int, gates: Float[Tensor, "batch head query key"], corrupted: Seen, begin: int
) -> list[Edit]:
    """Scale a layer's own attention down, and make up the rest from the corrupted run."""
    pattern, values = (corrupted[Site(name, layer).hook] for name in ("pattern", "v"))
    values = values.repeat_interleave(pattern.shape[1] // values.shape[2], 2)  # heads may share
    gates = gates.to(pattern)
    # Values before `begin` are not computed again. Both runs share them, so weights can be added.
    early, late = ((1 - gates) * pattern).tensor_split([begin], -1)
    early, made_up = (
        F.pad(early, (0, late.shape[-1])),
        torch.einsum("bhqk,bkhd->bqhd", late, values),
    )
    return [
        Edit(Site("pattern", layer), lambda own, chunk: gates * own + early),
        Edit(Site("z", layer), lambda own, chunk: own + made_up),
    ]
