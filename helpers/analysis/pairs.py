"""Clean and corrupted problems that differ in one thing, lined up at the fork where they part."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Annotated

import torch
from jaxtyping import Bool, Float, Int
from pydantic import Field
from torch import Tensor

from helpers.analysis.measurements import patterns
from helpers.arguments import MaybeWhole, Size, checked
from helpers.models.batches import Batch, Rows
from helpers.models.planner import Planner, Posed
from helpers.stats import Estimate, estimate
from helpers.tasks.changes import Unusable, change_edge, change_goal, fork, swap_edges
from helpers.tasks.families import Source
from helpers.tasks.problems import Problem
from helpers.tasks.sampling import Lengths, Seed, check_count, is_held_out, relabel

__all__ = [
    "Pairs",
    "change_edge",
    "change_goal",
    "line_up",
    "pattern_distance",
    "population",
    "swap_edges",
]
MIN_GAP = 1e-3  # in logits; dividing by less would magnify rounding error
FinalLogits = Float[Tensor, "batch *cells vocab"]
Change = Callable[[Problem, Random], Problem]
MaybeSize = Annotated[Size | None, Field(description="a whole number, 1 or more")]


class NoGap(Unusable):
    """The model answers both problems alike, so there is nothing for a patch to recover."""

    REASON = "it has no logit gap"

    def __init__(self, advice: str) -> None:
        super().__init__(self.REASON, advice)


@dataclass(frozen=True)
class Pairs:
    """Both runs' tokens up to the fork, their right steps there, and their unpatched logits.

    The logits are those of the model that lined the pairs up. For another, see `scored_by`.
    """

    clean: Batch
    corrupted: Batch
    steps: Int[Tensor, "batch 2"]
    logits: Float[Tensor, "batch 2 vocab"]
    excluded: Counter[str] = field(default_factory=Counter)

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, rows: Rows) -> "Pairs":
        rows = torch.arange(len(self))[rows].reshape(-1)  # type: ignore[index]
        parts = self.clean[rows], self.corrupted[rows], self.steps[rows], self.logits[rows]
        return Pairs(*parts, self.excluded)

    def scored_by(self, planner: Planner) -> "Pairs":
        """The same pairs, with the unpatched logits of this model as it is now."""
        logits = [planner.last_logits(batch) for batch in (self.clean, self.corrupted)]
        return replace(self, logits=torch.stack(logits, 1))

    def _checked(self, logits: FinalLogits) -> FinalLogits:
        if logits.ndim < 2 or (len(logits), logits.shape[-1]) != self.logits[:, 0].shape:
            raise ValueError(
                f"The logits have shape {tuple(logits.shape)}. Give {len(self)} rows, one a pair, "
                "with the vocabulary last, as `intervene` does."
            )
        return logits.float().cpu()

    def difference(self, logits: FinalLogits) -> Float[Tensor, "batch *cells"]:
        """The logit of the clean problem's step, less that of the corrupted one's."""
        logits = self._checked(logits)
        steps = self.steps.view(len(self), *[1] * (logits.ndim - 2), 2)
        ours, theirs = logits.take_along_dim(steps, -1).unbind(-1)
        return ours - theirs

    def recovered(self, logits: FinalLogits) -> Float[Tensor, "batch *cells"]:
        """The logit difference above the corrupted run's. Divided by `gap`, it is the effect."""
        return self.difference(logits) - self.floor.view(-1, *[1] * (logits.ndim - 2))

    @property
    def floor(self) -> Float[Tensor, " batch"]:
        """The corrupted run's logit difference."""
        return self.difference(self.logits[:, 1])

    @property
    def gap(self) -> Float[Tensor, " batch"]:
        return self.recovered(self.logits[:, 0])

    def effect(self, recovered: Float[Tensor, " batch"]) -> Estimate:
        """A ratio of means. Signs are aligned, or an untrained model's gaps would cancel out."""
        recovered = torch.as_tensor(recovered)
        if recovered.shape != (len(self),):
            raise ValueError(
                f"Got values of shape {tuple(recovered.shape)}. Give one for each of the "
                f"{len(self)} pairs, such as `swept[:, layer, cell]`."
            )
        return estimate(recovered * self.gap.sign(), per=self.gap.abs())

    def turned(self, logits: FinalLogits) -> Bool[Tensor, " batch"]:
        """The corrupted run took its own right step, and once patched takes the clean run's."""
        if self._checked(logits).ndim != 2:
            raise ValueError("Give one row of logits a pair, as `intervene` does.")
        before = self.logits[:, 1].argmax(-1) == self.steps[:, 1]
        return before & (logits.argmax(-1).cpu() == self.steps[:, 0])


def line_up(planner: Planner, posed: Sequence[tuple[Posed, Posed]]) -> Pairs:
    """Pairs of your own, each a clean problem and a corrupted one.

    >>> pair = line_up(helpers.load("trees"), [("0>1,1>2,1>3|2:0", "0>1,1>2,1>3|3:0")])
    >>> pair.clean.paths
    [[0, 1]]
    """
    return unscored(planner, posed).scored_by(planner)


def unscored(planner: Planner, posed: Sequence[tuple[Posed, Posed]]) -> Pairs:
    """`line_up`, with zeros for logits, for a caller that is about to run the pairs anyway."""
    problems = [(planner.check(clean), planner.check(corrupted)) for clean, corrupted in posed]
    for pair in problems:
        _check_numbering(planner, *pair)
        _check_words(planner, *pair)
    paths, *steps = zip(*(fork(*pair) for pair in problems), strict=True)
    clean, corrupted = (planner.encode(side, paths) for side in zip(*problems, strict=True))
    ids = torch.stack([clean.step_ids(steps[0]), corrupted.step_ids(steps[1])], 1)
    return Pairs(clean, corrupted, ids, torch.zeros(len(ids), 2, len(planner.vocab)))


def _check_numbering(planner: Planner, clean: Problem, corrupted: Problem) -> None:
    ours, theirs = map(planner.encoder.step_ids, (clean, corrupted))
    if any(theirs.get(node, token) != token for node, token in ours.items()):
        raise Unusable("the prompts do not line up", "Give both graphs the same nodes.")


def _check_words(planner: Planner, *pair: Problem) -> None:
    """In English, one word can take more tokens than another, and two can begin alike."""
    if not planner.task.in_words:
        return
    ours, theirs = (planner.encoder.write(problem, [problem.start]) for problem in pair)
    if (ours.edges, ours.parts) != (theirs.edges, theirs.parts):
        advice = "Swap a word only for one of as many tokens."
        raise Unusable("the prompts do not line up", advice)
    _, one, other = fork(*pair)
    if planner.encoder.step_ids(pair[0])[one] == planner.encoder.step_ids(pair[1])[other]:
        raise Unusable("the two steps begin with the same token", f"Rename {one!r} or {other!r}.")


@checked
def population(
    planner: Planner,
    change: Change,
    family: Source | Iterable[Posed],
    n: MaybeSize = None,
    *,
    seed: Seed = 0,
    order: str = "shuffled",
    nodes: MaybeWhole = None,
    edges: MaybeWhole = None,
    labels: MaybeWhole = None,
    lengths: Lengths = None,
) -> Pairs:
    """Up to `n` usable pairs. Problems that give none are counted, by reason, in `excluded`.

    Args:
        change: From a clean problem and a `random.Random` to the corrupted problem.
        family: A family's name or your own generator, to draw held-out problems as `sample` does,
            with its keywords. Or a list of problems, used as they are: by default, all.

    >>> len(population(helpers.load("trees"), change_goal, "deep", 10))
    10
    """
    drawn = isinstance(family, str) or callable(family)
    if n is None and (drawn or not isinstance(family, Sequence)):
        raise ValueError("Give n, the number of pairs. Only a list of problems can do without.")
    check_count(2 * (n or 0), planner.config.edges)
    problems: Iterable[Problem]
    if drawn:
        problems = planner.stream(
            family,  # type: ignore[arg-type]
            seed=seed,
            order=order,
            nodes=nodes,
            edges=edges,
            labels=labels,
            lengths=lengths,
        )
    elif (seed, order, nodes, edges, labels) != (
        0,
        "shuffled",
        None,
        None,
        None,
    ) or lengths is not None:
        raise ValueError(
            "Listed problems are used as they are: leave out the keywords of `sample`."
        )
    else:
        problems = map(planner.check, family)  # type: ignore[arg-type]

    # A language model's problems are held out by their nouns, however they are changed.
    hold_out = drawn and not planner.task.in_words
    found, excluded = _paired(planner, problems, change, n, hold_out)
    if not found:
        raise Unusable("it has no fork", "No graph of this family and size allows that change.")
    pairs = line_up(planner, found)
    usable = pairs.gap.abs() >= MIN_GAP
    excluded[NoGap.REASON] = int((~usable).sum())
    if not usable.any():
        raise NoGap("The model ignores this change in every pair.")
    return replace(pairs[usable.nonzero()[:n, 0]], excluded=+excluded)


def _paired(
    planner: Planner, problems: Iterable[Problem], change: Change, n: int | None, hold_out: bool
) -> tuple[list[tuple[Problem, Problem]], Counter[str]]:
    rng, found, excluded = Random(0), list[tuple[Problem, Problem]](), Counter[str]()
    for clean in problems:
        try:
            corrupted = change(clean, rng)
            fork(clean, corrupted)
            _check_words(planner, clean, corrupted)
            found.append(
                _held_out(planner, rng, clean, corrupted) if hold_out else (clean, corrupted)
            )
        except Unusable as error:
            excluded[error.reason] += 1
        # The spare one in a hundred replace pairs with no gap.
        if n and (len(found) == n + n // 100 or excluded.total() > 1000 + 50 * len(found)):
            break
    return found, excluded


def _held_out(planner: Planner, rng: Random, a: Problem, b: Problem) -> tuple[Problem, Problem]:
    """Rename the nodes if need be, so that a rewired graph is no training graph either."""
    if is_held_out(b.edges):
        return a, b
    shapes = [(list(p.edges), p.start, p.goal) for p in (a, b)]
    if not (named := relabel(rng, shapes, planner.config.nodes, held_out=True)):
        raise Unusable("it is not held out", "Use larger graphs.")
    return Problem(*named[0]), Problem(*named[1])


def _in_common_order(batch: Batch, listed: Sequence[Problem]) -> Int[Tensor, "batch pos"]:
    """Each row's positions, with its edges' tokens moved into the order that `listed` has."""
    places = torch.zeros_like(batch.tokens)
    for row, (problem, like) in enumerate(zip(batch.problems, listed, strict=True)):
        if {*problem.edges} != {*like.edges}:
            raise Unusable("the prompts do not line up", "List the same edges in both.")
        place = torch.tensor([*map(like.edges.index, problem.edges), -1])
        places[row] = place[batch.edge_index[row]]
    places[:, batch.goal :] = len(batch.index)
    return places.argsort(dim=1, stable=True)


def pattern_distance(
    planner: Planner, problems: Sequence[Posed], reordered: Sequence[Posed]
) -> Float[Tensor, "batch layer head"]:
    """Total variation between two edge orders' attention, averaged over path positions.

    Keys are matched edge to edge, so attention that follows a moved edge has not changed.

    >>> pattern_distance(helpers.load("trees"), ["0>1,0>2|1:0"], ["0>2,0>1|1:0"]).shape
    torch.Size([1, 6, 1])
    """
    ours = planner.encode(problems)
    theirs = planner.encode(reordered, ours.paths)
    distances = []
    for rows in torch.arange(len(ours)).split(500):  # all the patterns at once would be large
        one, other, path = ours[rows], theirs[rows], slice(ours.start, None)
        keys = _in_common_order(other, one.problems)[:, None, None, None]
        moved = patterns(planner, one, path) - patterns(planner, other, path).take_along_dim(
            keys, -1
        )
        distances.append(moved.abs().sum((-1, -2)) / 2 / one.path.sum(1)[:, None, None])
    return torch.cat(distances)
