"""Clean and corrupted problems that differ in one thing, lined up at the fork where they part."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from helpers.analysis.measurements import patterns
from helpers.models.batches import Batch
from helpers.models.planner import Planner, Posed
from helpers.stats import Estimate, estimate
from helpers.tasks.families import NoSuchProblem, is_held_out, relabel
from helpers.tasks.problems import Node, Path, Problem, children_of, distances

MIN_GAP = 1e-3  # in logits; dividing by less would magnify rounding error
FinalLogits = Float[Tensor, "batch *cells vocab"]


class Unusable(NoSuchProblem):
    """A pair that cannot be patched: refused on its own, and counted in a population."""

    def __init__(self, reason: str, advice: str) -> None:
        super().__init__(f"Cannot use this pair: {reason}. {advice}")
        self.reason = reason


def fork(clean: Problem, corrupted: Problem) -> tuple[Path, Node, Node]:
    """The shared path up to the first fork, and each problem's step from there."""
    if len(clean.edges) != len(corrupted.edges) or clean.start != corrupted.start:
        raise Unusable("the prompts do not line up", "Give both one start and as many edges.")
    path = [clean.start]
    while path[-1] not in (clean.goal, corrupted.goal):
        ours, theirs = clean.right_steps(path[-1]), corrupted.right_steps(path[-1])
        if not (shared := [step for step in ours if step in theirs]):
            return path, ours[0], theirs[0]
        path.append(shared[0])
    raise Unusable("it has no fork", "Change the goal or an edge so that the two paths part.")


def _first_that_flips(clean: Problem, candidates: Any) -> Problem:
    """The first candidate whose one right step at the fork is the other's wrong step."""
    for corrupted in candidates:
        try:
            path, *steps = fork(clean, corrupted)
        except Unusable:
            continue
        node, both = path[-1], (clean, corrupted)
        if all(len(p.right_steps(node)) == 1 and {*steps} <= {*p.children[node]} for p in both):
            return corrupted
    raise Unusable("it has no fork", "No such change flips the answer: try another problem.")


def change_goal(clean: Problem, rng: Random) -> Problem:
    """Another goal down another branch: a leaf, if the graph has any."""
    reachable = list(distances(clean.children, clean.start))
    goals = [node for node in reachable if not clean.children[node]] or reachable
    rng.shuffle(goals)
    return _first_that_flips(clean, (Problem(clean.edges, clean.start, goal) for goal in goals))


def change_edge(clean: Problem, rng: Random, hops: int | None = None) -> Problem:
    """Give one edge of the path a new source, so that the answer flips: one token changes.

    `hops` picks the edge, counting back from the goal. Every node stays as reachable as it was.
    """
    path, nodes = clean.path, list(clean.children)
    moves = [(k, node) for k in range(1, len(path) - 1) for node in nodes if hops in (None, k)]
    reach = len(distances(clean.children, clean.start))
    cyclic = clean.start in distances(clean.children, clean.goal)

    def candidates() -> Any:
        for k, source in rng.sample(moves, len(moves)):
            old, new = (path[-k - 1], path[-k]), (source, path[-k])
            if source not in path and new not in clean.edges:
                edges = [new if edge == old else edge for edge in clean.edges]
                children = children_of(edges)
                origins = (clean.start, old[0]) if cyclic else (clean.start,)
                if all(len(distances(children, origin)) == reach for origin in origins):
                    yield Problem(edges, clean.start, clean.goal)

    return _first_that_flips(clean, candidates())


def swap_edges(clean: Problem, rng: Random) -> Problem:
    """The same problem with two edges exchanged in the list."""
    edges = list(clean.edges)
    i, j = rng.sample(range(len(edges)), 2)
    edges[i], edges[j] = edges[j], edges[i]
    return Problem(edges, clean.start, clean.goal)


def pattern_distance(
    planner: Planner, problems: Sequence[Problem], reordered: Sequence[Problem]
) -> Float[Tensor, "batch layer head"]:
    """Total variation between two edge orders' attention, averaged over path positions.

    Keys are matched edge to edge, so attention that follows a moved edge has not changed.
    """
    ours = planner.encode(problems)
    theirs = planner.encode(reordered, ours.paths)
    keys = ours.index.repeat(len(ours), 1)
    for row, a, b in zip(keys, ours.problems, theirs.problems, strict=True):
        if {*a.edges} != {*b.edges}:
            raise Unusable("the prompts do not line up", "List the same edges in both.")
        moved = torch.tensor([b.edges.index(edge) - i for i, edge in enumerate(a.edges)])
        row[ours.goal - 3 * len(moved) : ours.goal] += 3 * moved.repeat_interleave(3)
    first, second = (patterns(planner, b, slice(ours.start, None)) for b in (ours, theirs))
    distance = (first - second.take_along_dim(keys[:, None, None, None], -1)).abs().sum(-1) / 2
    on_path = ours.path[:, None, None, ours.start :]
    return (distance * on_path).sum(-1) / on_path.sum(-1)


@dataclass(frozen=True)
class Pairs:
    """Both runs' tokens up to the fork, their right steps there, and their unpatched logits."""

    clean: Batch
    corrupted: Batch
    steps: Int[Tensor, "batch 2"]
    logits: Float[Tensor, "batch 2 vocab"]
    excluded: Counter[str] = field(default_factory=Counter)

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, rows: list[int]) -> "Pairs":
        parts = self.clean[rows], self.corrupted[rows], self.steps[rows], self.logits[rows]
        return Pairs(*parts, self.excluded)

    def difference(self, logits: FinalLogits) -> Float[Tensor, "batch *cells"]:
        steps = self.steps.view(len(self), *[1] * (logits.ndim - 2), 2)
        ours, theirs = logits.take_along_dim(steps, -1).unbind(-1)
        return ours - theirs

    def recovered(self, logits: FinalLogits) -> Float[Tensor, "batch *cells"]:
        """The logit difference above the corrupted run's. Divided by `gap`, it is the effect."""
        floor = self.difference(self.logits[:, 1])
        return self.difference(logits) - floor.view(-1, *[1] * (logits.ndim - 2))

    @property
    def gap(self) -> Float[Tensor, " batch"]:
        return self.recovered(self.logits[:, 0])

    def effect(self, recovered: Float[Tensor, " batch"]) -> Estimate:
        """A ratio of means. Signs are aligned, or an untrained model's gaps would cancel out."""
        return estimate(recovered * self.gap.sign(), per=self.gap.abs())

    def turned(self, logits: FinalLogits) -> Bool[Tensor, " batch"]:
        """The corrupted run took its own right step, and once patched takes the clean run's."""
        before = self.logits[:, 1].argmax(-1) == self.steps[:, 1]
        return before & (logits.argmax(-1) == self.steps[:, 0])


def line_up(planner: Planner, posed: Sequence[tuple[Posed, Posed]]) -> Pairs:
    problems = [(planner.check(clean), planner.check(corrupted)) for clean, corrupted in posed]
    paths, *steps = zip(*(fork(*pair) for pair in problems), strict=True)
    batches = [planner.encode(side, paths) for side in zip(*problems, strict=True)]
    for ours, theirs in zip(*(batch.numbers for batch in batches), strict=True):
        if any(theirs.get(node, number) != number for node, number in ours.items()):
            raise Unusable("the prompts do not line up", "Give both graphs the same nodes.")
    ids = torch.stack([b.step_ids(step) for b, step in zip(batches, steps, strict=True)], 1)
    logits = torch.stack([planner.last_logits(batch) for batch in batches], 1)
    return Pairs(batches[0], batches[1], ids, logits)


def population(
    planner: Planner,
    change: Callable[[Problem, Random], Problem],
    family: str,
    n: int,
    **options: Any,
) -> Pairs:
    """`n` usable pairs of held-out graphs; `options` are those of `sample`."""
    rng, found, excluded = Random(0), list[tuple[Problem, Problem]](), Counter[str]()
    for clean in planner.stream(family, **options):
        try:
            found.append(_held_out(planner, rng, clean, change(clean, rng)))
        except Unusable as error:
            excluded[error.reason] += 1
        if len(found) == n + n // 100 or excluded.total() > 1000 + 50 * len(found):
            break  # the spare one in a hundred replace pairs with no gap
    if not found:
        raise Unusable("it has no fork", f"No {family} graph of this size allows that change.")
    pairs = line_up(planner, found)
    usable = pairs.gap.abs() >= MIN_GAP
    excluded["it has no logit gap"] = int((~usable).sum())
    rows = usable.nonzero()[:n, 0].tolist()
    if not rows:
        raise Unusable("it has no logit gap", "The model ignores this change in every pair.")
    return replace(pairs[rows], excluded=+excluded)


def _held_out(planner: Planner, rng: Random, a: Problem, b: Problem) -> tuple[Problem, Problem]:
    """Rename the nodes if need be, so that a rewired graph is no training graph either."""
    if is_held_out(b.edges):
        return a, b
    shapes = [(list(p.edges), p.start, p.goal) for p in (a, b)]
    if not (named := relabel(rng, shapes, planner.config.nodes, held_out=True)):
        raise Unusable("it is not held out", "Use larger graphs.")
    return Problem(*named[0]), Problem(*named[1])
