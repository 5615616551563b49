"""C1, C2, C3 and C10: the paper's main claim, that layer k reads the edge k back from the goal.

Do the heads attend there? We measure that from the path positions that have yet to walk the edge.
Some models keep an edge on the tokens of the next one in the list, so `find_shifts` first finds how
many tokens later each head looks. Heads and shifts are chosen on seed 1, and tested on seed 0.

Is what they read enough? Take pairs of problems that differ only in the goal, or in the edge k
back, and whose right paths part at a fork. Knock out all attention to the changed tokens, except
that of layer k's heads. If the model still gets both problems right, those heads carried the
change. In the control, no head may look.
"""

from functools import cache, partial
from itertools import pairwise
from random import Random

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.analysis.measurements import TARGETS
from helpers.analysis.pairs import Pairs, population
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.stats import Estimate, estimate
from helpers.studies.circuits.roles import find_shifts, later
from helpers.tasks.changes import Unusable, change_edge, change_goal, fork
from helpers.tasks.problems import Problem

from .samples import MOST, best_head, long_problems
from .verdicts import Check, Claim, Known, Test

LAYERS = {"C1": [0], "C2": [1, 2], "C10": [0, 1, 2]}  # those that each claim is about


@cache
def shifts(planner: Planner, n: int) -> list[list[int]]:
    """By layer and head."""
    prompts = planner.encode_prompts(long_problems(planner, min(n, MOST), seed=1))
    return find_shifts(planner, prompts).tolist()


def targets(batch: Batch, k: int, shifts_by_head: list[int]) -> Float[Tensor, "graph head key"]:
    """The goal's token for k = 0, else those that keep the edge k back."""
    edges = [later(batch.back(k), shift) & ~batch.query for shift in shifts_by_head]
    return torch.stack(edges if k else [batch.back(0)] * len(edges), 1).float()


@cache
def attention_to_target(
    planner: Planner, n: int, k: int, seed: int = 0
) -> Float[Tensor, "graph head"]:
    """Layer k's attention to the target k steps back."""
    batch = planner.encode(long_problems(planner, min(n, MOST), seed=seed))
    attention = activations(planner, batch, "pattern", k, at=slice(batch.answer, None))
    queries = (batch.path & (batch.index <= batch.last[:, None] - k))[:, batch.answer :]
    keys = targets(batch, k, shifts(planner, n)[k])
    return torch.einsum("bhqk,bq,bhk->bh", attention, queries / queries.sum(1, keepdim=True), keys)


def heads_attend(planner: Planner, n: int, layers: list[int]) -> list[Check]:
    best = {k: best_head(attention_to_target(planner, n, k)) for k in layers}
    return [
        Check(f"layer {k}'s attention to the {TARGETS[k]}", best[k], 0.5, is_share=False)
        for k in layers
    ]


def knockouts(
    planner: Planner, pairs: Pairs, layer: int, heads: list[int], shift: int
) -> list[Edit]:
    """Edits after which only these heads can carry the changed goal or edge to another token."""
    batch = pairs.clean
    changed = batch.tokens != pairs.corrupted.tokens  # one token in each row
    edge = batch.edge_index[changed][:, None]
    own = torch.where(edge >= 0, batch.edge_index == edge, changed)
    kept = own | (later(own, shift) & ~batch.colon & ~batch.path)
    readers = (own.cumsum(1) > 0) & ~kept  # no earlier token can see the change
    others = [head for head in range(planner.config.heads) if head not in heads]
    edits = []
    for each in range(planner.config.layers):
        keys = kept if each else own  # before layer 0, no other token has read anything
        hidden = readers[:, :, None] & keys[:, None, :]
        for head in others if each == layer else [None]:
            edits.append(Edit(Site("pattern", each, hidden, head), "zero"))
    return edits


def enough(
    planner: Planner, pairs: Pairs, k: int, layer: int, heads: list[int], shift: int
) -> Check:
    def both_right(pairs: Pairs, heads: list[int]) -> Estimate:
        edits = knockouts(planner, pairs, layer, heads, shift)
        steps = [
            intervene(planner, run, edits).argmax(-1) for run in (pairs.clean, pairs.corrupted)
        ]
        return estimate((torch.stack(steps, 1) == pairs.steps).all(1))

    name = f"pairs with both steps right when only layer {layer} may read the {TARGETS[k]}"
    control = both_right(pairs[: max(8, len(pairs) // 4)], heads=[])
    return Check(name, both_right(pairs, heads), 0.8, control=control)


def change_nearby(clean: Problem, rng: Random, k: int) -> Problem:
    """A fair change: two steps back can only decide a fork within three edges of the goal."""
    corrupted = change_edge(clean, rng, hops=k) if k else change_goal(clean, rng)
    node = fork(clean, corrupted)[0][-1]
    if max(clean.distance[node], corrupted.distance[node]) > 3:
        raise Unusable("its fork is far from the goal", "Try another problem.")
    # The changed token may be where the edge before it is kept, and hiding it would hide both.
    place = clean.edges.index(tuple(clean.path[-k - 1 :][:2])) if k else len(clean.edges)
    if place and clean.edges[place - 1] in {*pairwise(clean.path), *pairwise(corrupted.path)}:
        raise Unusable("its change follows an edge of the path", "Try another problem.")
    return corrupted


def search_heads(planner: Planner, n: int, k: int) -> tuple[list[int], int]:
    """Layer k's heads that give the target half of what the best does, and that one's shift."""
    means = attention_to_target(planner, n, k, seed=1).mean(0)
    heads = (means >= means.max() / 2).nonzero()[:, 0].tolist()
    return heads, shifts(planner, n)[k][int(means.argmax())]


def nearby_pairs(planner: Planner, n: int, k: int) -> Pairs:
    change, family = partial(change_nearby, k=k), planner.task.main_family
    return population(planner, change, family, min(n, MOST), lengths=range(2, 6))


def heads_suffice(planner: Planner, n: int, layers: list[int]) -> list[Check]:
    pairs = {k: nearby_pairs(planner, n, k) for k in layers}
    return [enough(planner, pairs[k], k, k, *search_heads(planner, n, k)) for k in layers]


def attends_to_several(planner: Planner, n: int) -> list[Check]:
    """A layer that goes back one edge reads only one of those 3 to 5 back: score the second."""
    # On paths of six edges or more, none of the three leaves the start.
    batch = planner.encode_prompts(long_problems(planner, min(n, MOST), shortest=6))
    attention = activations(planner, batch, "pattern", 3, at=batch.answer)
    by_edge = [(attention * targets(batch, k, shifts(planner, n)[3])).sum(-1) for k in (3, 4, 5)]
    second = best_head(torch.stack(by_edge).median(0).values)
    name = "layer 3's attention to the second most read of the edges 3, 4 and 5 back"
    return [Check(name, second, 0.25, is_share=False)]


def suffices_for_several(planner: Planner, n: int) -> list[Check]:
    heads = list(range(planner.config.heads))
    _, shift = search_heads(planner, n, 3)
    checks = []
    for k in 3, 4, 5:
        change = partial(change_edge, hops=k)
        pairs = population(planner, change, planner.task.main_family, min(n, MOST))
        checks.append(enough(planner, pairs, k, 3, heads, shift))
    return [sorted(checks, key=lambda check: check.measured.value)[-2]]


def search_claim(id: str, text: str, lacks: str, model: str = "trees") -> Claim:
    """`lacks` is a hand-built model without it. `colon` is one that searches on two tokens."""
    attend, suffice = (partial(test, layers=LAYERS[id]) for test in (heads_attend, heads_suffice))
    seen = Test("Do they attend there?", attend, Known("plain", lacks))
    used = Test("Is what they read enough?", suffice, Known("colon", lacks))
    return Claim(id, text, max(LAYERS[id]) + 1, seen, used, model)


C1 = search_claim("C1", "Layer 0 copies the goal to the path positions.", "late")
C2 = search_claim(
    "C2", "Layer 1 reads the edge into the goal, layer 2 the edge into its parent.", "gap"
)
C10 = search_claim(
    "C10", "The same goal, one-back and two-back heads appear in layers 0, 1 and 2.", "gap", "scc"
)
C3 = Claim(
    "C3",
    "Layer 3 goes back several edges at once.",
    layers=4,
    verdict=Test("Does layer 3 attend to several?", attends_to_several),
    causal=Test("Is what it reads of several enough?", suffices_for_several),
)
