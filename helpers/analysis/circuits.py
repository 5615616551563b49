"""Finding a circuit: the few attention connections that carry a change to the answer."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import pandas as pd
import torch
from pydantic import Field

from helpers.analysis.gates import Connections, Gated, Scores
from helpers.analysis.pairs import MaybeSize, NoGap, Pairs, change_goal, population
from helpers.analysis.roles import ROLES, find_shifts
from helpers.arguments import Number, checked, choose
from helpers.models.planner import Planner
from helpers.stats import Estimate, estimate

if TYPE_CHECKING:
    from helpers.drawing.canvas import Figure

LEAST_EFFECT = 0.5  # logits: a change that moves the odds at the fork less has no circuit
COLUMNS = ["layer", "head", "query", "key"]  # they name a connection
Share = Annotated[Number, Field(gt=0, lt=1, description="a number between 0 and 1")]


@dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """The estimates are effects, 0 for the corrupted run and 1 for the clean, on fresh pairs."""

    messages: pd.DataFrame  # the connections kept, strongest first: COLUMNS and a score
    faithfulness: Estimate  # with these alone
    random: Estimate  # with as many, drawn at random for each pair
    without: Estimate  # with all but these
    ranking: pd.DataFrame  # like `messages`, but of all that could have mattered
    shifts: pd.DataFrame  # by layer and head: how many tokens late the head finds an edge
    solved: Estimate  # the share of all the pairs in which the model gets both steps right

    def __repr__(self) -> str:
        return (
            f"{len(self.messages)} of {len(self.ranking):,} connections keep {self.faithfulness} "
            f"of the effect on {self.faithfulness.n:,} fresh pairs. As many at random keep "
            f"{self.random}, and all the others {self.without}. The model gets both problems "
            f"right in {self.solved.value:.0%} of the pairs."
        )

    def figure(self) -> "Figure":
        from helpers.drawing.diagram import circuit_figure  # matplotlib takes a second

        return circuit_figure(self)

    def _repr_png_(self) -> bytes:
        return self.figure()._repr_png_()


@checked
@torch.inference_mode(False)
def find_circuit(
    planner: Planner, pairs: Pairs | None = None, *, target: Share = 0.95, steps: MaybeSize = None
) -> Circuit:
    """Rank a model's attention connections, keep the fewest that suffice, and check by patching.

    Args:
        pairs: From `pairs.population` or `pairs.line_up`. The even rows choose the circuit, and
            the odd rows check it. By default, changes of goal on the model's own task: 1,000, or
            for a language model 200.
        target: The effect that the circuit must keep alone, on the pairs that choose it.
        steps: The points at which each pair's gradient is taken. By default, as many as the
            scores need to settle.

    A change that hardly moves the model has no circuit, and is refused. docs/circuits.md gives
    the method.

    >>> planner = helpers.load("handbuilt")
    >>> pairs = population(planner, change_goal, "chains", 16, lengths=[3])
    >>> find_circuit(planner, pairs).messages.sort_values("layer")["key"].tolist()
    ['goal', 'edge 1 back', 'edge 2 back', 'edges out of fork']
    """
    if pairs is None:
        pairs = population(planner, change_goal, planner.task.main_family, planner.pairs)
    pairs = _scored(planner, pairs)
    if len(pairs) < 2:
        raise ValueError("Give at least two pairs: half choose the circuit, and half check it.")
    choosing, fresh = _with_effect(pairs[::2]), _with_effect(pairs[1::2])

    shifts = find_shifts(planner, choosing.clean)
    gated = Gated(planner, choosing, shifts)
    candidates = gated.candidates()
    ranking = rank(gated.scores(steps), candidates)
    messages = ranking.head(_fewest(gated, ranking, target))

    gated = Gated(planner, fresh, shifts)
    kept = as_gates(messages, gated.shape)
    at_random = _random_gates(candidates, len(messages), len(fresh))
    return Circuit(
        messages=messages.copy(),
        faithfulness=gated.pairs.effect(gated.recovered(kept)),
        random=gated.pairs.effect(gated.recovered(at_random)),
        without=gated.pairs.effect(gated.recovered(~kept)),
        ranking=ranking,
        shifts=pd.DataFrame(shifts.numpy()).rename_axis(index="layer", columns="head"),
        solved=estimate(pairs.flipped(pairs.logits[:, 0])),
    )


def effect_alone(planner: Planner, pairs: Pairs, messages: pd.DataFrame) -> Estimate:
    """The effect that some connections keep when all others are the corrupted run's.

    Args:
        messages: With the columns `layer`, `head`, `query` and `key`.

    >>> planner = helpers.load("handbuilt")
    >>> pairs = population(planner, change_goal, "deep", 20)
    >>> round(effect_alone(planner, pairs, pd.DataFrame(planner.info["circuit"])).value, 2)
    1.0
    """
    pairs = _with_effect(_scored(planner, pairs))
    gated = Gated(planner, pairs, find_shifts(planner, pairs.clean))
    return gated.pairs.effect(gated.recovered(as_gates(messages, gated.shape)))


def rank(scores: Scores, candidates: Connections) -> pd.DataFrame:
    """A table of connections by the size of their scores, so that those that oppose count too."""
    table = pd.DataFrame(candidates.nonzero().numpy(), columns=COLUMNS)
    for column in ("query", "key"):
        table[column] = [ROLES[role] for role in table[column]]
    table["score"] = scores[candidates].double().numpy()
    return table.sort_values("score", key=abs, ascending=False, kind="stable", ignore_index=True)


def as_gates(messages: pd.DataFrame, shape: tuple[int, int, int, int]) -> Connections:
    """True for the connections in a table."""
    if not isinstance(messages, pd.DataFrame) or not set(COLUMNS) <= set(messages.columns):
        raise ValueError(f"Give the messages as a DataFrame with the columns {COLUMNS}.")
    gates = torch.zeros(shape, dtype=torch.bool)
    for layer, head, query, key in messages[COLUMNS].itertuples(index=False):
        choose("layer", layer, range(shape[0]))
        choose("head", head, range(shape[1]))
        choose("query", query, ROLES)
        choose("key", key, ROLES)
        gates[int(layer), int(head), ROLES.index(query), ROLES.index(key)] = True
    return gates


def _scored(planner: Planner, pairs: Pairs) -> Pairs:
    if not isinstance(pairs, Pairs):
        raise ValueError(
            f"pairs is a {type(pairs).__name__}. Make them with `pairs.population`, or from a list "
            "of (clean, corrupted) problems with `pairs.line_up`."
        )
    scored = pairs.scored_by(planner)
    _ = scored.logits  # taken once, for both halves
    return scored


def _with_effect(pairs: Pairs) -> Pairs:
    if (size := float(pairs.gap.abs().mean())) < LEAST_EFFECT:
        raise NoGap(
            f"The change moves the model's choice by {size:.3f} logits on average, so there is no "
            "effect to explain, and no circuit. Give a trained model, or easier pairs."
        )
    return pairs


def _fewest(gated: Gated, ranking: pd.DataFrame, target: float) -> int:
    """How many of the top connections it takes for the whole interval to reach the target."""

    def suffice(count: int) -> bool:
        gates = as_gates(ranking.head(count), gated.shape)
        return gated.pairs.effect(gated.recovered(gates)).low >= target

    # The effect mostly rises with the count. Doubling first avoids the dips among large counts.
    enough = 1
    while enough < len(ranking) and not suffice(enough):
        enough *= 2
    enough = min(enough, len(ranking))
    return bisect_left(range(enough), True, lo=enough // 2, key=suffice)


def _random_gates(candidates: Connections, count: int, rows: int) -> Connections:
    """For each row, a circuit of its own."""
    chances = candidates.flatten().float().expand(rows, -1)
    drawn = chances.multinomial(count, generator=torch.Generator().manual_seed(0))
    gates = torch.zeros(chances.shape, dtype=torch.bool).scatter(1, drawn, True)
    return gates.view(rows, *candidates.shape)
