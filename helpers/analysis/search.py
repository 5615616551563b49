"""Finding a tree model's search without assuming its layers, or the tokens that hold an edge.

The trees are two bare chains from the root, so each edge of the path has a twin off it.

The notebooks use `helpers.analysis.chains` instead. `measure` and data/search.json stay because
released copies of the `recurrence` notebook use them.
"""

from collections.abc import Callable
from functools import partial
from random import Random

import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers.analysis import patching
from helpers.analysis.interventions import first_true
from helpers.analysis.measurements import patterns
from helpers.analysis.pairs import population
from helpers.models.batches import EDGE_PARTS, Batch
from helpers.models.planner import Planner
from helpers.tasks.problems import Path, Problem, distances

Seen = Float[Tensor, "graph layer head key"]
Slots = Int[Tensor, " graph"]  # an edge's place in each graph's list


def other_chain(problem: Problem) -> Path:
    top = next(child for child in problem.children[problem.start] if child != problem.path[1])
    return [problem.start, *distances(problem.children, top)]


def cross(problem: Problem, rng: Random, hops: int) -> Problem:
    """Swap the sources of the edge `hops` back and its twin: the goal changes chains."""
    ours, theirs = problem.path, other_chain(problem)
    sources = {ours[-hops]: theirs[-hops - 1], theirs[-hops]: ours[-hops - 1]}
    edges = [(sources.get(target, source), target) for source, target in problem.edges]
    return Problem(edges, problem.start, problem.goal)


def follow(seen: Seen, slots: Slots) -> Float[Tensor, "half layer head"]:
    """Attention to an edge, at whichever positions the model keeps it.

    On the first half of the graphs, each position goes to the slot that draws most attention to
    it. The second half is then scored, so attention that ignores the edge gets one slot's share.
    """
    half, members = len(seen) // 2, torch.nn.functional.one_hot(slots).float()
    weights = members[:half] / members[:half].sum(0).clamp(min=1)
    keeps = torch.einsum("glhk,gs->lhks", seen[:half], weights).argmax(-1)
    return (seen[half:] * (keeps == slots[half:, None, None, None])).sum(-1)


def _chains(planner: Planner, n: int, length: int) -> Batch:
    return planner.encode_prompts(planner.sample("twin", n, nodes=2 * length + 1, lengths=[length]))


def _slots(batch: Batch, chain: Callable[[Problem], Path]) -> Int[Tensor, "hops graph"]:
    """Where the chain's edges are listed, from its far end back to the root."""
    chains = ((p.edges, chain(p)) for p in batch.problems)
    return torch.tensor(
        [[edges.index((c[-k - 1], c[-k])) for k in range(1, len(c))] for edges, c in chains]
    ).T


def _solves(planner: Planner, n: int, length: int) -> bool:
    batch = _chains(planner, n, length)
    steps = batch.step_ids([problem.path[1] for problem in batch.problems])
    return bool((planner.last_logits(batch).argmax(-1) == steps).float().mean() >= 0.9)


def measure(planner: Planner, n: int) -> dict[str, object]:
    """A record for search.json, which docs/formats.md describes."""
    longest = (planner.config.nodes - 1) // 2
    batch = _chains(planner, n, longest)
    seen = patterns(planner, batch, slice(batch.start, None))[:, :, :, 0]
    ours, theirs = _slots(batch, lambda p: p.path), _slots(batch, other_chain)
    own = torch.stack([batch.back(hops) for hops in range(1, longest + 1)], -1)
    each = {
        "own tokens": seen @ own[:, None].float(),
        "path": torch.stack([follow(seen, slots) for slots in ours], -1),
        "other chain": torch.stack([follow(seen, slots) for slots in theirs], -1),
    }
    best = each["path"].mean(0).argmax(1, keepdim=True)  # one head for an edge and its twin
    grids = {name: values.mean(0).gather(1, best)[:, 0] for name, values in each.items()}
    margins = [1.96 * float(values.std(0).max()) / len(values) ** 0.5 for values in each.values()]

    # Where, counting from the source of the edge into the goal, its best reader looks.
    reader = seen.flatten(1, 2)[:, each["path"][..., 0].mean(0).argmax()]
    source = first_true(batch.edge_index == ours[0, :, None])
    offsets = (batch.index - source[:, None]).clamp(min=-1) + 1
    mass = torch.bincount(offsets.flatten(), reader.flatten())[1:] / len(batch)
    first_edge = batch.part_index[0, batch.edge_index[0] == 0]
    later, within = divmod(int(mass.argmax()), len(first_edge))
    part = int(first_edge[within])

    # A patch shows nothing where the model is guessing, so it uses chains that the model solves.
    length = next((k for k in range(longest, 1, -1) if _solves(planner, max(8, n // 4), k)), 0)
    grids["carried"] = torch.empty(planner.config.layers - 1, max(0, length - 1))
    for hops in range(1, length):
        change, count = partial(cross, hops=hops), max(8, n // 8)
        pairs = population(planner, change, "twin", count, nodes=2 * length + 1, lengths=[length])
        held = patching.sweep(planner, pairs, [pairs.clean.query])[:, 1:, 0]
        effects = [pairs.effect(layer) for layer in held.T]
        grids["carried"][:, hops - 1] = torch.tensor([effect.value for effect in effects])
        margins += [(effect.high - effect.low) / 2 for effect in effects]
    return {name: grid.double().round(decimals=2).tolist() for name, grid in grids.items()} | {
        "kept": [later, EDGE_PARTS[part], round(float(mass.max()), 2)],
        "length": length,
        "margin": round(max(margins), 3),
        "n": n,
    }
