"""Finding a circuit: the few attention messages that carry a change of problem to the answer."""

import warnings
from bisect import bisect_left
from dataclasses import dataclass
from typing import Annotated

import pandas as pd
import torch
from pydantic import Field

from helpers.analysis.messages import GatedModel, Messages, Scores
from helpers.analysis.pairs import MIN_GAP, NoGap, Pairs, change_goal, population
from helpers.analysis.roles import ROLES, find_shifts
from helpers.arguments import Number, Size, checked, choose
from helpers.display import DrawsItself
from helpers.models.planner import Planner
from helpers.stats import Estimate

STEPS = 4  # of the integral, for each pair
COLUMNS = ["layer", "head", "query", "key"]  # they name a message
Share = Annotated[Number, Field(gt=0, lt=1, description="a number between 0 and 1")]


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(DrawsItself):
    """The estimates are effects, 0 for the corrupted run and 1 for the clean, on fresh pairs."""

    messages: pd.DataFrame  # those kept, strongest first: layer, head, query, key and score
    faithfulness: Estimate  # with these messages alone
    random: Estimate  # with as many, drawn at random for each pair
    without: Estimate  # with all messages but these
    ranking: pd.DataFrame  # like `messages`, but of all that could have mattered
    shifts: pd.DataFrame  # by layer and head: how many tokens late the head finds an edge

    def __repr__(self) -> str:
        return (
            f"{len(self.messages)} of {len(self.ranking):,} messages keep {self.faithfulness} of "
            f"the effect on {self.faithfulness.n:,} fresh pairs. As many at random keep "
            f"{self.random}, and all the others {self.without}."
        )


@checked
@torch.inference_mode(False)
def find_circuit(
    planner: Planner, pairs: Pairs | None = None, *, target: Share = 0.95, steps: Size = STEPS
) -> Circuit:
    """Rank a model's attention messages, keep the fewest that suffice, and check them by patching.

    Args:
        pairs: From `pairs.population` or `pairs.line_up`. The even rows choose the circuit, and
            the odd rows check it. By default, changes of goal on the model's own task: 1,000, or
            for a language model 200.
        target: The effect that the circuit must keep alone, on the pairs that choose it.
        steps: The points at which each pair's gradient is taken.

    It warns if the model does not solve the pairs. docs/circuits.md gives the method.

    >>> circuit = find_circuit(helpers.load("handbuilt"))
    >>> circuit.messages.sort_values("layer")["key"].tolist()
    ['goal', 'edge 1 back', 'edge 2 back', 'edge 3 back', 'edges out of fork']
    """
    if pairs is None:
        pairs = population(planner, change_goal, planner.task.main_family, planner.task.pairs)
    pairs = _scored(planner, pairs)
    if len(pairs) < 2:
        raise ValueError("Give at least two pairs: half choose the circuit, and half check it.")
    choosing, fresh = _with_gap(pairs[::2]), _with_gap(pairs[1::2])
    _warn_if_unsolved(pairs)

    shifts = find_shifts(planner, choosing)
    gated = GatedModel(planner, choosing, shifts)
    candidates = gated.candidates()
    ranking = rank(gated.scores(steps), candidates)
    messages = ranking.head(_fewest(gated, ranking, target))

    gated = GatedModel(planner, fresh, shifts)
    kept = as_gates(messages, gated.shape)
    at_random = _random_gates(candidates, len(messages), len(fresh))
    return Circuit(
        messages=messages.copy(),
        faithfulness=fresh.effect(gated.recovered(kept)),
        random=fresh.effect(gated.recovered(at_random)),
        without=fresh.effect(gated.recovered(~kept)),
        ranking=ranking,
        shifts=pd.DataFrame(shifts.numpy()).rename_axis(index="layer", columns="head"),
    )


def effect_alone(planner: Planner, pairs: Pairs, messages: pd.DataFrame) -> Estimate:
    """The effect that some messages keep when all others are the corrupted run's.

    Args:
        messages: With the columns `layer`, `head`, `query` and `key`.

    >>> planner = helpers.load("handbuilt")
    >>> pairs = population(planner, change_goal, "deep", 20)
    >>> round(effect_alone(planner, pairs, pd.DataFrame(planner.info["circuit"])).value, 2)
    1.0
    """
    pairs = _with_gap(_scored(planner, pairs))
    gated = GatedModel(planner, pairs, find_shifts(planner, pairs))
    return pairs.effect(gated.recovered(as_gates(messages, gated.shape)))


def rank(scores: Scores, candidates: Messages) -> pd.DataFrame:
    """A table of messages by the size of their scores, so that those that oppose count too."""
    table = pd.DataFrame(candidates.nonzero().numpy(), columns=COLUMNS)
    for column in ("query", "key"):
        table[column] = [ROLES[role] for role in table[column]]
    table["score"] = scores[candidates].double().numpy()
    return table.sort_values("score", key=abs, ascending=False, kind="stable", ignore_index=True)


def as_gates(messages: pd.DataFrame, shape: tuple[int, int, int, int]) -> Messages:
    """True for the messages in a table."""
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
    return pairs.scored_by(planner)


def _with_gap(pairs: Pairs) -> Pairs:
    if not (pairs.gap.abs() >= MIN_GAP).any():
        raise NoGap("The model answers both problems alike: give more pairs, or others.")
    return pairs


def _warn_if_unsolved(pairs: Pairs) -> None:
    solved = float(pairs.turned(pairs.logits[:, 0]).float().mean())
    if solved < 0.5:
        warnings.warn(
            f"The model gets both problems right in only {solved:.0%} of these pairs. The circuit "
            "then explains what it does, and not how the task is solved. Give a trained model, or "
            "easier pairs.",
            stacklevel=5,
        )


def _fewest(gated: GatedModel, ranking: pd.DataFrame, target: float) -> int:
    """How many of the top messages it takes for the whole interval to reach the target."""

    def suffice(count: int) -> bool:
        gates = as_gates(ranking.head(count), gated.shape)
        return gated.pairs.effect(gated.recovered(gates)).low >= target

    # The effect mostly rises with the count. Doubling first avoids the dips among large counts.
    enough = 1
    while enough < len(ranking) and not suffice(enough):
        enough *= 2
    enough = min(enough, len(ranking))
    return bisect_left(range(enough), True, lo=enough // 2, key=suffice)


def _random_gates(candidates: Messages, count: int, rows: int) -> Messages:
    """For each row, a circuit of its own."""
    chances = candidates.flatten().float().expand(rows, -1)
    drawn = chances.multinomial(count, generator=torch.Generator().manual_seed(0))
    gates = torch.zeros(chances.shape, dtype=torch.bool).scatter(1, drawn, True)
    return gates.view(rows, *candidates.shape)
