"""Clean and corrupted problems that differ in one thing, lined up at the fork where they part."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from random import Random
from typing import Annotated

import torch
from jaxtyping import Bool, Float, Int
from pydantic import Field
from torch import Tensor

from helpers.analysis.interventions import intervene
from helpers.analysis.measurements import pattern_distance
from helpers.analysis.metrics import Fork, Metric, Scale, logit_diff
from helpers.inputs.arguments import MaybeWhole, Size, checked
from helpers.inputs.edits import read_metric
from helpers.inputs.generators import Source
from helpers.inputs.posed import Posed
from helpers.inputs.samples import Lengths, Seed, check_count
from helpers.models.batches import Batch, Rows
from helpers.models.planner import Planner
from helpers.stats import Estimate, estimate
from helpers.tasks.changes import Unusable, change_edge, change_goal, fork, swap_edges
from helpers.tasks.problems import Problem
from helpers.tasks.sampling import is_held_out, relabel

__all__ = [
    "Pairs",
    "change_edge",
    "change_goal",
    "line_up",
    "pattern_distance",
    "population",
    "swap_edges",
]
NO_GAP = 1e-3  # in logits: one pair's gap, if it is less, is rounding error
MIN_GAP = 0.5  # on average. An effect is a share of the gap, so of less it would mean nothing
FinalLogits = Float[Tensor, "batch *cells vocab"]
Change = Callable[[Problem, Random], Problem]
MaybeSize = Annotated[Size | None, Field(description="a whole number, 1 or more")]


class NoGap(Unusable):
    """The model answers both problems alike, so there is nothing for a patch to recover."""

    REASON = "there is no logit gap"

    def __init__(self, advice: str) -> None:
        super().__init__(self.REASON, advice)


@dataclass(eq=False)
class Pairs:
    """Both runs' tokens up to the fork, and their right steps there.

    Effects are scaled by the unpatched logits, which follow `planner` as it changes.
    """

    planner: Planner | None  # None once the logits are fixed
    clean: Batch
    corrupted: Batch
    steps: Int[Tensor, "batch 2"]
    excluded: Counter[str] = field(default_factory=Counter)
    _logits: Tensor | None = None
    _model_state: object = None  # in which they were taken

    def __len__(self) -> int:
        return len(self.clean)

    def __repr__(self) -> str:
        return f"Pairs({len(self):,}, excluded={dict(self.excluded)})"

    def __getitem__(self, rows: Rows) -> "Pairs":
        rows = torch.arange(len(self))[rows].reshape(-1)  # type: ignore[index]
        logits = None if self._logits is None else self._logits[rows]
        clean, corrupted, steps = self.clean[rows], self.corrupted[rows], self.steps[rows]
        return replace(self, clean=clean, corrupted=corrupted, steps=steps, _logits=logits)

    @property
    def logits(self) -> Float[Tensor, "batch 2 vocab"]:
        """At the fork, unpatched: in the clean run, and in the corrupted one."""
        if (planner := self.planner) is not None:
            # A hook or a replaced part changes no weight, but it shows in the model's output.
            output = None if planner.is_plain else intervene(planner, self.clean[:8]).tolist()
            if (state := (planner.checksum(), output)) != self._model_state:
                runs = [intervene(planner, batch) for batch in (self.clean, self.corrupted)]
                self._logits, self._model_state = torch.stack(runs, 1), state
        assert self._logits is not None
        return self._logits

    def scored_by(self, planner: Planner) -> "Pairs":
        """The same pairs, with their effects on the scale of another model."""
        planner.check_batch(self.clean)
        known = self._model_state if planner is self.planner else None
        return replace(self, planner=planner, _model_state=known)

    def fixed(self, logits: Float[Tensor, "batch 2 vocab"] | None = None) -> "Pairs":
        """With the scale as it is now, or that of these logits. It saves asking the model again."""
        return replace(self, planner=None, _logits=self.logits if logits is None else logits)

    def _checked(self, logits: FinalLogits) -> FinalLogits:
        wanted = len(self), len(self.clean.encoder.vocab)
        if logits.ndim < 2 or (len(logits), logits.shape[-1]) != wanted:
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
        clean, corrupted = self.difference(self.logits).unbind(1)
        return clean - corrupted

    def mean_gap(self, min_gap: float = MIN_GAP) -> float:
        """The gap's mean size. Below `min_gap` there is no effect to explain, which is refused."""
        size = float(self.gap.abs().mean())
        if not size >= max(min_gap, 1e-6):
            raise NoGap(
                f"The change moves the model's choice by {size:.3f} logits on average, so there is "
                "no effect to explain. Give a trained model, or easier pairs."
            )
        return size

    def fork(self) -> Fork:
        return Fork(self.steps[:, 0], self.steps[:, 1], self.logits[:, 0])

    def gap_in(self, metric: Metric) -> Float[Tensor, " batch"]:
        """`gap`, by any metric."""
        fork = self.fork()
        gap = metric(fork.clean, fork).float() - metric(self.logits[:, 1], fork).float()
        if not gap.any():
            raise NoGap("The metric scores the clean and the corrupted runs alike. Give another.")
        return gap

    def effect(
        self,
        recovered: Float[Tensor, " batch"],
        min_gap: float = MIN_GAP,
        metric: str | Metric | None = None,
    ) -> Estimate:
        """A ratio of means. Signs are aligned, or the gaps of a weak model would cancel out.

        A column of a `patching.sweep` is scaled by the model and the metric of that sweep. Other
        values are taken for logit differences, unless `metric` says what they are.
        """
        own_metric, swept = getattr(recovered, "scale", Scale(logit_diff))
        recovered = torch.as_tensor(recovered)
        if recovered.shape != (len(self),):
            raise ValueError(
                f"Got values of shape {tuple(recovered.shape)}. Give one for each of the "
                f"{len(self)} pairs, such as `swept[:, layer, cell]`."
            )
        pairs = self.fixed() if swept is None else swept.matching(self)
        pairs.mean_gap(min_gap)
        gap = pairs.gap_in(own_metric if metric is None else read_metric(metric))
        return estimate(recovered.as_subclass(Tensor) * gap.sign(), per=gap.abs())

    def matching(self, some: "Pairs") -> "Pairs":
        """The rows of these pairs that hold the problems of `some`, in that order."""
        if some.clean is self.clean:
            return self
        ours, theirs = (
            zip(p.clean.problems, p.corrupted.problems, strict=True) for p in (self, some)
        )
        row_of = {pair: row for row, pair in enumerate(ours)}
        rows = [row_of.get(pair, -1) for pair in theirs]
        if -1 in rows:
            raise ValueError("Those values are from a sweep of other pairs. Ask those pairs.")
        return self[rows]

    def flipped(self, logits: FinalLogits) -> Bool[Tensor, " batch"]:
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
    problems = [(planner.check(clean), planner.check(corrupted)) for clean, corrupted in posed]
    if not problems:
        raise ValueError("Give at least one pair.")
    paths, steps = zip(*(_at_fork(planner, *pair) for pair in problems), strict=True)
    sides = (Batch(planner.encoder, side, paths) for side in zip(*problems, strict=True))
    return Pairs(planner, next(sides), next(sides), torch.tensor(steps))


def _at_fork(planner: Planner, clean: Problem, corrupted: Problem) -> tuple[list, list[int]]:
    """The path that a pair shares, and the tokens of its two next steps."""
    path, one, other = fork(clean, corrupted)
    ours, theirs = map(planner.encoder.step_ids, (clean, corrupted))
    if any(theirs.get(node, token) != token for node, token in ours.items()):
        raise Unusable("the prompts do not line up", "Give both graphs the same nodes.")
    rows = [planner.encoder.write(problem, path) for problem in (clean, corrupted)]
    if (rows[0].edges, rows[0].parts) != (rows[1].edges, rows[1].parts):
        raise Unusable("the prompts do not line up", "Swap a word only for one of as many tokens.")
    if ours[one] == theirs[other]:
        raise Unusable("the two steps begin with the same token", f"Rename {one!r} or {other!r}.")
    return path, [ours[one], theirs[other]]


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
    """The first `n` usable pairs. Problems that gave none are counted, by reason, in `excluded`.

    Args:
        change: From a clean problem and a `random.Random` to the corrupted problem.
        family: A family's name or your own generator, to draw held-out problems as `sample` does,
            with its keywords. Or a list of problems, used as they are. Without `n`, that gives all
            the usable ones, and is refused if they are fewer than half.

    >>> len(population(helpers.load("trees"), change_goal, "deep", 10))
    10
    """
    drawn = isinstance(family, str) or callable(family)
    if n is None and (drawn or not isinstance(family, Sequence) or not family):
        raise ValueError("Give n, the number of pairs, or a list with at least one problem.")
    n, enough = n or len(family), n or (len(family) + 1) // 2  # type: ignore[arg-type]
    check_count(2 * n, planner.config.edges)
    size = {"nodes": nodes, "edges": edges, "labels": labels, "lengths": lengths}
    if drawn:
        problems = planner.stream(family, seed=seed, order=order, **size)  # type: ignore[arg-type]
    elif (seed, order) != (0, "shuffled") or any(value is not None for value in size.values()):
        raise ValueError(
            "Listed problems are used as they are: leave out the keywords of `sample`."
        )
    else:
        problems = map(planner.check, family)  # type: ignore[arg-type]

    excluded, found = Counter[str](), list[tuple[Problem, Problem]]()
    candidates = _changed(planner, problems, change, drawn, excluded)
    while True:
        # The spare one in a hundred replace pairs with no gap.
        asked = n + n // 100 - len(found)
        more = list(islice(candidates, asked))
        found += more
        pairs = line_up(planner, found) if found else None
        usable = (pairs.gap.abs() >= NO_GAP).nonzero()[:, 0].tolist() if pairs else []
        excluded[NoGap.REASON] += len(found) - len(usable)
        found = [found[row] for row in usable]
        if pairs and len(found) >= (n if len(more) == asked else enough):
            return replace(pairs[usable[:n]], excluded=+excluded)
        if len(more) < asked or excluded[NoGap.REASON] > 20 + 10 * len(found):
            raise _too_few(len(found), n, +excluded)


def _too_few(found: int, n: int, excluded: Counter[str]) -> Unusable:
    reasons = "; ".join(f"in {count:,}, {reason}" for reason, count in excluded.most_common())
    advice = f"Only {found:,} of the {n:,} pairs asked for could be made ({reasons or 'no more'})."
    advice += f" Give other problems{f', or n={found} to use those' * bool(found)}."
    main = max(excluded, key=excluded.__getitem__, default="there are too few problems")
    return NoGap(advice) if main == NoGap.REASON else Unusable(main, advice)


def _changed(
    planner: Planner, problems: Iterable[Problem], change: Change, drawn: bool, excluded: Counter
) -> Iterator[tuple[Problem, Problem]]:
    """The problems that the change suits, each with its partner, until they are far too rare."""
    rng, found = Random(0), 0
    for clean in problems:
        try:
            pair = clean, change(clean, rng)
            _at_fork(planner, *pair)
            # Problems in words are held out by their nouns, however they are changed.
            yield _held_out(planner, rng, *pair) if drawn and isinstance(clean.start, int) else pair
            found += 1
        except Unusable as error:
            excluded[error.reason] += 1
        if excluded.total() > 1000 + 50 * found:
            return


def _held_out(planner: Planner, rng: Random, a: Problem, b: Problem) -> tuple[Problem, Problem]:
    """Rename the nodes if need be, so that a rewired graph is no training graph either."""
    if is_held_out(b.edges):
        return a, b
    shapes = [(list(p.edges), p.start, p.goal) for p in (a, b)]
    if not (named := relabel(rng, shapes, planner.config.nodes, held_out=True)):
        raise Unusable("it is not held out", "Use larger graphs.")
    return Problem(*named[0]), Problem(*named[1])
