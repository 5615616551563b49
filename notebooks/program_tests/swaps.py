"""The second test: does the model still answer when the program's sets replace its channels?"""

from collections.abc import Callable
from random import Random

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from helpers.analysis.interventions import Edit, Site, intervene
from helpers.interop.reference import Chunk
from helpers.models.batches import Batch
from helpers.stats import Estimate, estimate
from helpers.studies.depth.tracing import cross
from helpers.studies.looped import knowledge
from helpers.studies.looped.knowledge import Channels, Sets
from helpers.studies.looped.planner import LoopedPlanner
from program_tests.programs import KINDS, Program, as_tensor

MARK = 0.95  # the share of right answers that must be kept


def _parts(batch: Batch, sets: Sets) -> Float[Tensor, "batch layer token node part"]:
    """For each token, the two nodes that it was given, and the rest of its set."""
    first, own = knowledge.given(batch)[:, None].expand(-1, sets.shape[1], -1, -1, -1).unbind(3)
    return torch.stack([first, own, sets & ~first & ~own], -1).float()


def fit_code(
    batch: Batch, found: Channels, sets: Sets
) -> Float[Tensor, "layer token part channel"]:
    """The mean of the channels on each part, for each layer and kind of token."""
    parts = _parts(batch, sets)
    sums, counts = torch.einsum("bltnp,bltnc->ltpc", parts, found), parts.sum((0, 3))[..., None]
    for kind in KINDS.values():
        sums[:, kind] = (sums[:, kind].sum(1) / counts[:, kind].sum(1).clamp(min=1))[:, None]
    return sums


def rewriting(
    planner: LoopedPlanner, batch: Batch, loop: int, change: Callable[[Tensor, Tensor], Tensor]
) -> Edit:
    """An edit to the channels after a loop. `change` takes them, by label, and their rows."""
    axes, holds = planner.channel_axes(), batch.part("target") | batch.path

    def write(stream: Tensor, chunk: Chunk) -> Tensor:
        at = holds[chunk.rows, chunk.window]
        old = stream[at].unflatten(0, (len(stream), -1))
        norms = knowledge.norms(old)
        values = torch.einsum("btw,wcn->btnc", old / norms, axes)
        added = torch.einsum("btnc,wcn->btw", change(values, chunk.rows) - values, axes)
        return stream.index_put((at,), (old + norms * added).flatten(0, 1))

    return Edit(Site("resid_post", loop), write)


def takes(planner: LoopedPlanner, batch: Batch, like: Batch, *edits: Edit) -> Bool[Tensor, " row"]:
    """Whether the model, run on `batch`, takes the first step that is right for `like`."""
    steps = like.step_ids([problem.path[1] for problem in like.problems])
    return intervene(planner, batch, edits).argmax(-1) == steps


def kept(
    planner: LoopedPlanner, program: Program, fitting: Batch, batch: Batch
) -> dict[str, dict[int, Estimate]]:
    """The share of its accuracy that the model keeps, when all its channels are the program's.

    They are overwritten after one loop, from the sets of the same graph or of an edited one. There
    the arms are crossed at a random edge, so that the other step is right.
    """
    loops, rng = planner.loops, Random(0)
    found = knowledge.channels(planner, fitting)
    code = fit_code(fitting, found, as_tensor(program, fitting.problems, loops))
    edited = [cross(p, rng, rng.randint(1, len(p.path) - 2)) for p in batch.problems]
    result: dict[str, dict[int, Estimate]] = {}
    sources = {"same graph": batch, "edited graph": planner.encode_prompts(edited)}
    for name, source in sources.items():
        parts = _parts(source, as_tensor(program, source.problems, loops))
        labels = torch.eye(planner.config.nodes)[knowledge.label_ids(source)]
        usual, result[name] = takes(planner, source, source), {}
        for loop in range(1, loops + 1):
            values = torch.einsum("btnp,tpc,bnl->btlc", parts[:, loop], code[loop], labels)
            edit = rewriting(planner, batch, loop, lambda _, rows, new=values: new[rows])  # type: ignore[misc]
            result[name][loop] = estimate(takes(planner, batch, source, edit)[usual])
    return result
