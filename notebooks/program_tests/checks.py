"""Three tests of whether a program is what a looped model computes: states, swap and mistakes."""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from helpers.analysis import knowledge
from helpers.analysis.interventions import Edit, Site, intervene
from helpers.analysis.knowledge import Channels, Reading, Sets
from helpers.models.batches import Batch
from helpers.models.looped_planner import LoopedPlanner
from helpers.models.reference import Chunk
from helpers.stats import ROUNDS, UNDEFINED, Estimate, estimate
from helpers.tasks import forks
from helpers.tasks.changes import cross, with_goal
from helpers.tasks.problems import Edge, Node, Problem, distances, parents_of

F1, KEPT, AUC = 0.9, 0.95, 0.8  # the marks to pass
FITTING = 16  # graphs on which constants are fitted
MOVES = 500  # that are tried, in the search for an order of the edges
KINDS = {"edges": slice(-1), "query": slice(-1, None)}  # of tokens


class Run(NamedTuple):
    """What a program gives for one problem."""

    sets: list[list[set[Node]]]  # after the first block and each loop: each edge's, and the query's
    step: Node | None
    guessed: bool


Program = Callable[[Problem, int], Run]  # it takes a number of loops too


def arms(planner: LoopedPlanner, length: int, n: int, seed: str) -> list[Problem]:
    draw, nodes = (
        partial(forks.star, arms=2, length=length),
        max(planner.config.nodes, 2 * length + 1),
    )
    return planner.sample(draw, n, seed=seed, nodes=nodes)


def as_tensor(program: Program, problems: Sequence[Problem], loops: int) -> Sets:
    rows = [
        [
            [[node in one for node in p.children] for one in layer]
            for layer in program(p, loops).sets
        ]
        for p in problems
    ]
    return torch.from_numpy(np.array(rows))


# Controls: programs that are not the model's.


def reordered(program: Program) -> Program:
    """The program, run on another order of the same edges."""

    def run(problem: Problem, loops: int) -> Run:
        order = Random(str(problem.edges)).sample(problem.edges, len(problem.edges))
        other = program(Problem.unchecked(order, problem.start, problem.goal), loops)
        places = [*map(order.index, problem.edges), -1]
        return other._replace(sets=[[layer[place] for place in places] for layer in other.sets])

    return run


def within(problems: Sequence[Problem], like: Sets) -> Sets:
    """All nodes within k edges. For each layer and kind of token, k is the one nearest `like`."""
    rows = []
    for p in problems:
        parents = parents_of(p.edges)
        searches = [distances(parents, node) for node in (*(a for a, _ in p.edges), p.goal)]
        rows.append([[search.get(node, np.inf) for node in p.children] for search in searches])
    away, sets = torch.tensor(rows), torch.zeros_like(like)
    for layer in range(like.shape[1]):
        for kind in KINDS.values():
            near = torch.stack([away[:, kind] <= k for k in range(like.shape[-1] // 2 + 1)])
            wanted = like[:, layer, kind]
            overlap = (near & wanted).flatten(1).sum(1) / (near | wanted).flatten(1).sum(1)
            sets[:, layer, kind] = near[overlap.argmax()]
    return sets


# States.


def states(batch: Batch, found: Channels, sets: Sets) -> dict[str, dict[int, Estimate]]:
    """F1 of the channels against the sets, by kind of token and loop.

    The first `FITTING` rows fit the reading, and the others are scored. The two nodes that a token
    was given do not count.
    """
    reading, batch = Reading.fit(batch[:FITTING], found[:FITTING], sets[:FITTING]), batch[FITTING:]
    others = ~knowledge.given(batch).any(2)[:, None]
    read, sets = reading.sets(batch, found[FITTING:]) & others, sets[FITTING:] & others
    both, either = 2 * (read & sets).sum(-1), read.sum(-1) + sets.sum(-1)
    return {
        name: {
            loop: estimate(both[:, loop, kind].sum(1), per=either[:, loop, kind].sum(1))
            for loop in range(1, sets.shape[1])
        }
        for name, kind in KINDS.items()
    }


# Swap.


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


def swap(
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
    for name, source in {
        "same graph": batch,
        "edited graph": planner.encode_prompts(edited),
    }.items():
        parts = _parts(source, as_tensor(program, source.problems, loops))
        labels = torch.eye(planner.config.nodes)[knowledge.label_ids(source)]
        usual, result[name] = takes(planner, source, source), {}
        for loop in range(1, loops + 1):
            values = torch.einsum("btnp,tpc,bnl->btlc", parts[:, loop], code[loop], labels)
            edit = rewriting(planner, batch, loop, lambda _, rows, new=values: new[rows])  # type: ignore[misc]
            result[name][loop] = estimate(takes(planner, batch, source, edit)[usual])
    return result


# Mistakes.


def both_goals(problems: Sequence[Problem]) -> list[Problem]:
    """Each graph twice. A model that guesses gets one of its goals right, but not both."""
    return [with_goal(p, leaf) for p in problems for leaf in p.children if not p.children[leaf]]


def both_right(planner: LoopedPlanner, problems: Sequence[Problem]) -> np.ndarray:
    posed = both_goals(problems)
    right = [path[1:2] == p.path[1:2] for p, path in zip(posed, planner.solve(posed), strict=True)]
    return np.array(right[::2]) & np.array(right[1::2])


def _points(problem: Problem, run: Run) -> int:
    """2 if the program finds the step, 1 for a lucky guess, or else 0."""
    return (run.step == problem.path[1]) * (2 - run.guessed)


def confidence(program: Program, problems: Sequence[Problem], loops: int) -> np.ndarray:
    """The program's points for each graph, over its two goals."""
    points = [_points(p, program(p, loops)) for p in both_goals(problems)]
    return np.reshape(points, (-1, 2)).sum(1)


def ordered_for(score: int, program: Program, problem: Problem, loops: int, rng: Random) -> Problem:
    """Move one edge at a time, until the program's `confidence` is `score` or we give up."""

    def distance(edges: list[Edge]) -> tuple[int, int]:
        """From the score. The sizes of the query's sets show the way while the score is flat."""
        posed = both_goals([Problem.unchecked(edges, problem.start, problem.goal)])
        runs = [program(p, loops) for p in posed]
        known = sum(len(run.sets[-1][-1]) for run in runs)
        return abs(sum(map(_points, posed, runs)) - score), -known if score > 2 else known

    order = list(problem.edges)
    best = distance(order)
    for _ in range(MOVES):
        if not best[0]:
            break
        moved = order.copy()
        moved.insert(rng.randrange(len(moved)), moved.pop(rng.randrange(len(moved))))
        if (new := distance(moved)) <= best:
            order, best = moved, new
    return Problem(order, problem.start, problem.goal)


def half_solved(planner: LoopedPlanner, n: int) -> int:
    """The length of arms on which the model gets both goals most nearly half of the time."""
    shares: dict[int, float] = {}
    for length in range(planner.loops + 1, 64):
        shares[length] = both_right(planner, arms(planner, length, max(n, FITTING), "fit")).mean()
        if shares[length] < 0.35:
            break
    return min(reversed(shares), key=lambda length: abs(shares[length] - 0.5))


def auc(scores: np.ndarray, right: np.ndarray) -> Estimate:
    """The chance that a solved graph scores above an unsolved one, with a bootstrap interval.

    >>> auc(np.array([0, 1, 1, 2]), np.array([False, False, True, True])).value
    0.875
    """
    wins = (np.sign(scores[right, None] - scores[~right]) + 1) / 2
    if not wins.size:
        return UNDEFINED._replace(n=len(scores))
    rng = np.random.default_rng(0)
    rows, columns = (rng.multinomial(k, np.full(k, 1 / k), ROUNDS) / k for k in wins.shape)
    low, high = np.percentile((rows @ wins * columns).sum(1), [2.5, 97.5])
    return Estimate(float(wins.mean()), float(low), float(high), len(scores))
