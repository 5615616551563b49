"""Causal scrubbing (Chan et al. 2022) for trees, at the fork at the root.

A hypothesis names, for one layer, the nodes on which its attention output at the fork depends. If
it is right, that output can be taken from any tree that agrees on those nodes, at no loss.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from random import Random

from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from helpers.analysis.interventions import Edit, intervene
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.tasks.problems import Node, Problem, Shape
from helpers.tasks.sampling import is_held_out

Hypothesis = Callable[[Problem], Collection[Node]]


def lookalike(problem: Problem, kept: Collection[Node], rng: Random) -> Shape:
    """A random tree with a path of the same length, in which the kept nodes have the same places.

    Edges between kept nodes stay, in the same relative order. All else is drawn afresh: the other
    labels, the shape off the path, and the order of the list. Kept nodes off the path need kept
    parents.
    """
    free = [node for node in problem.children if node not in kept]
    rng.shuffle(free)
    path = [node if node in kept else free.pop() for node in problem.path]
    fixed = [(a, b) for a, b in problem.edges if a in kept and b in kept]
    edges = list(dict.fromkeys([*fixed, *pairwise(path)]))
    chain = rng.randint(1, len(free)) if free else 0
    for index, node in enumerate(free):  # as in `deep`: a decoy chain, and then the rest
        sources = [a for a, _ in edges]
        room = [
            n for n in (path[0], *(b for _, b in edges)) if sources.count(n) < 2 and n != path[-1]
        ]
        if index >= chain:
            edges.append((rng.choice(room), node))
        elif index:
            edges.append((free[index - 1], node))
        else:
            edges.append((path[0] if path[0] in room else rng.choice(room), node))
    rng.shuffle(edges)
    in_order = iter(fixed)
    return [next(in_order) if edge in fixed else edge for edge in edges], path[0], path[-1]


def donors(planner: Planner, batch: Batch, hypothesis: Hypothesis, seed: int) -> Batch:
    """A held-out lookalike of each tree: the tree itself, if its class has no other."""
    rng, problems = Random(seed), []
    for problem in batch.problems:
        kept = hypothesis(problem)
        draws = (lookalike(problem, kept, rng) for _ in range(200))
        problems.append(next((Problem(*tree) for tree in draws if is_held_out(tree[0])), problem))
    return planner.encode_prompts(problems)


def fork_loss(
    planner: Planner, batch: Batch, edits: Sequence[Edit] = ()
) -> Float[Tensor, " batch"]:
    """Cross-entropy of the first step."""
    steps = batch.step_ids([problem.path[1] for problem in batch.problems])
    return cross_entropy(intervene(planner, batch, edits), steps, reduction="none")
