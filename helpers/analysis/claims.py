"""Tests of the paper's other claims that a hand-built model can calibrate.

The `claims` notebook explains them, and holds the tests that have no such control.
"""

from collections.abc import Iterable
from random import Random

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from helpers.analysis import patching
from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.analysis.measurements import edge_attention, edge_steps, probe
from helpers.analysis.pairs import Pairs
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.stats import Check, estimate
from helpers.tasks.problems import Problem
from helpers.tasks.sampling import Lengths


@torch.no_grad()
def read(
    planner: Planner, batch: Batch, name: str, layers: Iterable[int], edits: Iterable[Edit] = ()
) -> dict[int, Float[Tensor, "batch ..."]]:
    """A site's activation at every position, by layer. No higher layer is run.

    >>> planner = helpers.load("trees")
    >>> read(planner, planner.encode("0>3,3>5|5:0"), "resid_post", [2])[2].shape
    torch.Size([1, 11, 128])
    """
    hooks = {layer: Site(name, layer).hook for layer in layers}
    chunks = [found for _, found in activations(planner, batch, list(hooks.values()), edits)]
    return {
        layer: torch.cat([chunk[hook] for chunk in chunks]).float().cpu()
        for layer, hook in hooks.items()
    }


def gains_at_path(
    planner: Planner, pairs: Pairs, layers: range
) -> dict[int, Float[Tensor, " batch"]]:
    """What each layer adds to the logit difference that the path holds, for layers above 0."""
    last = planner.config.layers - 1
    patched = range(layers.start - 1, min(layers.stop, last))
    held_after = {last: pairs.gap}  # after the last layer, the path holds the whole answer
    for layer, clean_stream in read(planner, pairs.clean, "resid_post", patched).items():
        edit = Edit(Site("resid_post", layer, pairs.clean.path), clean_stream)
        held_after[layer] = pairs.recovered(intervene(planner, pairs.corrupted, edit))
    return {layer: held_after[layer] - held_after[layer - 1] for layer in layers}


def goal_moves_to_fork(planner: Planner, pairs: Pairs) -> list[Check]:
    """C4, on pairs with different goals."""
    goal, fork = pairs.clean.part("goal"), pairs.clean.at(pairs.clean.last)
    recovered = patching.sweep(planner, pairs, [goal, fork])  # (pair, layer, place)
    later_layers = range(1, planner.config.layers)
    at_goal = [pairs.effect(recovered[:, layer, 0]) for layer in later_layers]
    at_fork = [pairs.effect(recovered[:, layer, 1]) for layer in later_layers]
    return [
        Check("largest effect at the goal after layer 0", max(at_goal), 0.1, upper=True),
        Check("smallest effect at the fork after layer 0", min(at_fork), 0.8),
    ]


def changed_edge_carries_effect(planner: Planner, pairs: Pairs) -> list[Check]:
    """C8a, on pairs that differ in one edge."""
    changed_token = pairs.clean.tokens != pairs.corrupted.tokens  # one in each row
    changed_edge = pairs.clean.edge_index == pairs.clean.edge_index[changed_token][:, None]
    clean_stream = read(planner, pairs.clean, "resid_post", [0])[0]  # what enters layer 1
    edit = Edit(Site("resid_pre", 1, changed_edge), clean_stream)
    recovered = pairs.recovered(intervene(planner, pairs.corrupted, edit))
    return [Check("effect at the changed edge, layer 1", pairs.effect(recovered), 0.8)]


def layer_4_moves_effect(planner: Planner, pairs: Pairs) -> list[Check]:
    """C8b, on pairs that differ in one edge."""
    gain = gains_at_path(planner, pairs, range(4, 5))[4]
    return [Check("effect that layer 4 adds at the path positions", pairs.effect(gain), 0.25)]


def stopping_and_going_on(planner: Planner, n: int) -> tuple[Batch, Batch]:
    """The same graphs and paths twice: with the goal at the path's end, and two edges further on.

    >>> stops, goes_on = stopping_and_going_on(helpers.load("trees"), 2)
    >>> stops.paths == goes_on.paths
    True
    """
    far_goals = planner.sample(planner.task.main_family, n, lengths=range(5, 64))
    stops = planner.encode([Problem(far.edges, far.start, far.path[-3]) for far in far_goals])
    return stops, planner.encode(far_goals, stops.paths)


def mlp_0_ends_the_path(planner: Planner, n: int) -> list[Check]:
    """C5b: does a run that should go on end its path, given MLP 0's output at a goal?

    >>> mlp_0_ends_the_path(helpers.load("handbuilt"), 8)[0].measured.value
    1.0
    """
    stops, goes_on = stopping_and_going_on(planner, n)
    edit = Edit(Site("mlp_out", 0, stops.at(stops.last)), stops)
    went_on = planner.encoder.goes_on(planner.last_logits(goes_on).argmax(-1))
    ends = ~planner.encoder.goes_on(intervene(planner, goes_on, edit).argmax(-1))
    return [Check("share of paths that MLP 0's output ends", estimate(went_on & ends), 0.8)]


def solves_backward_order(planner: Planner, n: int, lengths: Lengths = None) -> list[Check]:
    """C7b. `lengths` keeps only the paths with those numbers of edges.

    >>> solves_backward_order(helpers.load("handbuilt"), 8, lengths=4)[0].measured.value
    1.0
    """
    problems = planner.sample(planner.task.main_family, n, order="backward", lengths=lengths)
    paths = planner.solve(problems)
    right = [problem.is_shortest(path) for problem, path in zip(problems, paths, strict=True)]
    return [Check("whole path right", estimate(right), 0.95)]


def edges_attend_to_ancestors(planner: Planner, n: int) -> list[Check]:
    """C6a: in layer k, attention from an edge's target to the edge k above it.

    >>> edges_attend_to_ancestors(helpers.load("handbuilt"), 8)[0].measured.low > 0.9
    True
    """
    problems = planner.sample(planner.task.main_family, n, order="forward", lengths=range(4, 64))
    found: dict[int, list[Tensor]] = {1: [], 2: [], 3: []}
    for _, chunk in planner.encode_prompts(problems).chunks():
        above, targets = edge_steps(chunk), chunk.part("target")
        for layer, pattern in read(planner, chunk, "pattern", found).items():
            ancestor = above == layer
            others = ((above == -1) | (above > 0)) & ~ancestor  # -1 is an edge that is not above
            found[layer].append(edge_attention(pattern[:, None], targets, ancestor, others))
    checks = []
    for layer, chunks in found.items():
        to_ancestor, to_others = torch.cat(chunks, 1)[:, :, 0]  # each (graph, head)
        head = to_ancestor.mean(0).argmax()
        name = f"layer {layer}'s attention to the edge {layer} above (control: other edges)"
        measured, control = estimate(to_ancestor[:, head]), estimate(to_others[:, head])
        checks.append(Check(name, measured, 0.25, control=control))
    return checks


def grandparent_probe(
    planner: Planner, n: int, *, order: str, knockout: bool = False
) -> Bool[Tensor, " n"]:
    """Whether a probe names a node's grandparent from its target token, after layer 2.

    It is fitted on `n` graphs and marked on `n` others. `knockout` hides the ancestors' edges.

    >>> grandparent_probe(helpers.load("handbuilt"), 8, order="forward").shape
    torch.Size([8])
    """
    problems = planner.sample(planner.task.main_family, 2 * n, order=order, lengths=range(4, 64))
    rng, node_of, grandparents = Random(0), {}, []
    for problem in problems:
        depth = rng.randrange(2, len(problem.path))
        node_of[problem] = problem.path[depth]
        grandparents.append(problem.path[depth - 2])
    batch = planner.encode_prompts(problems)
    token = batch.edges(lambda problem, edge: edge[1] == node_of[problem]) & batch.part("target")
    edits = []
    if knockout:
        ancestors = edge_steps(batch) > 0
        edits = [Edit(Site("pattern", layer, ancestors), "zero") for layer in range(3)]
    stream = read(planner, batch, "resid_post", [2], edits)[2]
    return probe(stream[token], torch.tensor(grandparents), test=n)


def edges_hold_ancestors(planner: Planner, n: int) -> list[Check]:
    """C6b: the probe's accuracy, and how much of it the knockout takes away."""
    right = grandparent_probe(planner, n, order="forward")
    lost = right.float() - grandparent_probe(planner, n, order="forward", knockout=True).float()
    return [
        Check("probe accuracy for the grandparent", estimate(right), 0.5),
        Check("accuracy lost without attention to ancestors", estimate(lost), 0.25),
    ]
