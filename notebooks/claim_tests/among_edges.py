"""C6, C7 and C11: what do the edges read of each other?

In the paper's example, an edge's target token reads the edge k above it in layer k. A token sees
only those before it. So C6 lists the edges forward, from the root down, which puts every ancestor's
edge in view and gives the claim its best chance. Listed backward, no edge can see its ancestors.
"""

from collections.abc import Mapping, Sequence
from random import Random

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from helpers.analysis.interventions import Edit, Site, activations
from helpers.analysis.measurements import edge_attention, edge_steps
from helpers.inputs.formats import EDGE_PARTS
from helpers.inputs.samples import Lengths
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.stats import estimate
from helpers.studies.circuits.probes import probe
from helpers.tasks.problems import Problem

from .samples import MOST, first_step_is_right, long_problems
from .verdicts import Check, Claim, Known, Test

Hidden = Bool[Tensor, "graph query key"]


def knockout(hidden: Hidden, layers: range) -> list[Edit]:
    return [Edit(Site("pattern", layer, hidden), "zero") for layer in layers]


def first_steps_lost(
    planner: Planner, prompts: Batch, knockouts: Mapping[str, list[Edit]]
) -> list[Check]:
    """The causal test: does a knockout cost right first steps? An untrained model has few."""
    before, checks = first_step_is_right(planner, prompts).float(), []
    for name, edits in knockouts.items():
        lost = before - first_step_is_right(planner, prompts, edits).float()
        checks.append(Check(f"fall in first-step accuracy when {name}", estimate(lost), 0.25))
    return checks


def edges_attend_to_ancestors(planner: Planner, n: int) -> list[Check]:
    """Layer k's attention to the edge k above. The control is that to as many other edges."""
    layers, found = (1, 2, 3), []
    for _, chunk in planner.encode_prompts(long_problems(planner, n, order="forward")).chunks():
        patterns, above = activations(planner, chunk, "pattern", layers), edge_steps(chunk)
        not_own, targets = (above == -1) | (above > 0), chunk.part("target")
        by_layer = [
            edge_attention(patterns[:, [index]], targets, above == k, not_own & (above != k))
            for index, k in enumerate(layers)
        ]
        found.append(torch.cat(by_layer, 2))
    checks = []
    for k, (to_ancestor, to_others) in zip(layers, torch.cat(found, 1).unbind(2), strict=True):
        head = to_ancestor.mean(0).argmax()
        measured, control = estimate(to_ancestor[:, head]), estimate(to_others[:, head])
        name = f"layer {k}'s attention from an edge to the one {k} nearer the root"
        checks.append(Check(name, measured, 0.25, control=control, is_share=False))
    return checks


def edges_hold_ancestors(planner: Planner, n: int) -> list[Check]:
    """Can a linear probe name a node's grandparent from the stream at its token, after layer 2?

    It is fitted on n graphs and scored on n others, with one node of each path. With n under about
    a hundred it has too little to learn from, and reads too low. The second check asks whether what
    it reads came by attention to the ancestors' edges.
    """
    problems, rng = long_problems(planner, 2 * n, order="forward"), Random(0)
    depths = [rng.randrange(2, len(problem.path)) for problem in problems]
    lines = [p.path[depth - 2 : depth + 1] for p, depth in zip(problems, depths, strict=True)]
    node_of = {problem: line[2] for problem, line in zip(problems, lines, strict=True)}
    batch = planner.encode_prompts(problems)
    token = batch.edges(lambda problem, edge: edge[1] == node_of[problem]) & batch.part("target")

    def probe_is_right(edits: list[Edit]) -> Bool[Tensor, " n"]:
        stream = activations(planner, batch, "resid_post", 2, at=token.int().argmax(1), edits=edits)
        return probe(stream, torch.tensor([line[0] for line in lines]), test=n)

    right = probe_is_right([])
    lost = right.float() - probe_is_right(knockout(edge_steps(batch) > 0, range(3))).float()
    return [
        Check("accuracy of a probe that reads a node's grandparent", estimate(right), 0.5),
        Check(
            "fall in that probe's accuracy when edges cannot read their ancestors",
            estimate(lost),
            0.25,
        ),
    ]


def ancestors_matter(planner: Planner, n: int) -> list[Check]:
    prompts = planner.encode_prompts(long_problems(planner, min(n, MOST), order="forward"))
    edits = knockout(edge_steps(prompts) > 0, range(min(4, planner.config.layers)))
    return first_steps_lost(
        planner, prompts, {"edges cannot read their ancestors in layers 0 to 3": edits}
    )


def solves_backward_order(planner: Planner, n: int, lengths: Lengths = None) -> list[Check]:
    problems = planner.sample(planner.task.main_family, n, order="backward", lengths=lengths)
    right = list(map(Problem.is_shortest, problems, planner.solve(problems)))
    return [Check("whole path right", estimate(right), 0.95)]


def neighbours(above: Tensor) -> dict[str, Hidden]:
    """From `edge_steps`: for an edge B>C, the edges just before it and those just after it."""
    return {"A>B": above == 1, "C>D": above.mT == 1}


def attention_to_neighbours(
    planner: Planner, problems: list[Problem], layers: Sequence[int], parts: Sequence[str]
) -> dict[tuple[str, str], Float[Tensor, "neighbours_and_others graph layer head"]]:
    """By direction, and by the part of the edge that attends."""
    found: dict[tuple[str, str], list[Tensor]] = {}
    for _, chunk in planner.encode_prompts(problems).chunks():
        patterns, above = activations(planner, chunk, "pattern", layers), edge_steps(chunk)
        unrelated = (above > 1) & (above.mT > 1)
        for direction, related in neighbours(above).items():
            for part in parts:
                attention = edge_attention(patterns, chunk.part(part), related, unrelated)
                found.setdefault((direction, part), []).append(attention)
    return {key: torch.cat(chunks, 1) for key, chunks in found.items()}


def edges_look_both_ways(planner: Planner, n: int) -> list[Check]:
    """For each direction, the token and the head that attend there most are found on other graphs.

    The control is their attention to as many unrelated edges.
    """
    family, every_layer = planner.task.main_family, range(planner.config.layers)
    other_graphs = planner.sample(family, min(n, 100), seed=1)
    found = attention_to_neighbours(planner, other_graphs, every_layer, EDGE_PARTS)
    means = pd.concat({key: pd.DataFrame(both[0].mean(0)).stack() for key, both in found.items()})
    best = {direction: means[direction].idxmax() for direction in ("A>B", "C>D")}

    parts = sorted({part for part, _, _ in best.values()})
    layers = sorted({int(layer) for _, layer, _ in best.values()})
    found, checks = attention_to_neighbours(planner, planner.sample(family, n), layers, parts), []
    for direction, (part, layer, head) in best.items():
        measured, control = map(estimate, found[direction, part][:, :, layers.index(layer), head])
        name = f"attention from B>C to {direction}"
        checks.append(Check(name, measured, 0.25, control=control, is_share=False))
    return checks


def both_ways_matter(planner: Planner, n: int) -> list[Check]:
    """Each direction is knocked out in turn, in every layer."""
    prompts = planner.encode_prompts(long_problems(planner, min(n, MOST)))
    hidden, layers = neighbours(edge_steps(prompts)), range(planner.config.layers)
    knockouts = {f"B>C cannot read {edge}": knockout(hidden[edge], layers) for edge in hidden}
    return first_steps_lost(planner, prompts, knockouts)


C6A = Claim(
    "C6a",
    "Edge tokens attend to their ancestors' edges, further back by layer.",
    layers=4,
    # The hand-built heads that search from the goal search from each edge too.
    verdict=Test("Do they attend there?", edges_attend_to_ancestors, Known("plain", "late")),
    causal=Test("Does the answer depend on it?", ancestors_matter),
)
C6B = Claim(
    "C6b",
    "Edge tokens come to hold their ancestors.",
    layers=3,
    verdict=Test(
        "Can a probe read them?", edges_hold_ancestors, Known("plain", "layer 4 only", 80)
    ),
    note="C6a's knockout takes this away too, and its result is counted there alone.",
)
C7A = Claim(
    "C7a",
    "Edge backtracking vanishes when edges are listed backward.",
    layers=1,
    note="It holds by construction, since no token sees a later one, and so is no evidence.",
)
C7B = Claim(
    "C7b",
    "With edges listed backward, the model still finds the path.",
    layers=1,
    verdict=Test("Is the path right?", solves_backward_order),
    note="It is about accuracy, and names no part for the model to use.",
)
C11 = Claim(
    "C11",
    "An edge B>C attends both to A>B and to C>D.",
    layers=1,
    verdict=Test("Does it attend both ways?", edges_look_both_ways),
    causal=Test("Does the answer depend on each?", both_ways_matter),
    model="scc",
)
