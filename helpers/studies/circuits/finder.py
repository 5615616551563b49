"""Finding a circuit: the few attention connections that carry a change to the answer."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated

import pandas as pd
import torch
from pydantic import Field
from torch import Tensor

from helpers.analysis.pairs import MaybeSize, Pairs, change_goal, population
from helpers.inputs.arguments import Number, checked, choose
from helpers.inputs.graphs import MODEL_NODES
from helpers.models.planner import Planner
from helpers.stats import Estimate, estimate
from helpers.studies.circuits.gates import Connections, Gated, Scores
from helpers.studies.circuits.roles import find_shifts, search_depth

if TYPE_CHECKING:
    from helpers.drawing.canvas import Figure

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
    _gate_fresh: Callable[[], Gated]  # for the measures that take many runs, and wait to be asked

    def __repr__(self) -> str:
        return (
            f"{len(self.messages)} of {len(self.ranking):,} connections keep {self.faithfulness} "
            f"of the effect on {self.faithfulness.n:,} fresh pairs. As many at random keep "
            f"{self.random}, and all the others {self.without}. The model gets both problems "
            f"right in {self.solved.value:.0%} of the pairs."
        )

    @cached_property
    def curve(self) -> pd.DataFrame:
        """Faithfulness by `size`, for the `top` of the ranking and for as many `matched` at random.

        A matched circuit has as many connections read by each role in each layer as the top ones.
        """
        gated, kept, rows = self._gated(), len(self.messages), []
        doubled = (2**power for power in range((4 * kept).bit_length()))
        candidates = as_gates(self.ranking, gated)
        for size in sorted({min(size, len(self.ranking)) for size in (kept, *doubled)}):
            top = as_gates(self.ranking.head(size), gated)
            circuits = {"top": top, "matched": matched(top, candidates, len(gated.pairs))}
            rows += [(size, name, *gated.effect(gates)) for name, gates in circuits.items()]
        return pd.DataFrame(rows, columns=["size", "circuit", "faithfulness", "low", "high", "n"])

    @cached_property
    def knockouts(self) -> pd.DataFrame:
        """`messages`, with the `loss` of faithfulness when each alone is taken from the circuit."""
        gated = self._gated()
        whole = gated.recovered(as_gates(self.messages, gated))
        others = (as_gates(self.messages.drop(row), gated) for row in self.messages.index)
        losses = [gated.pairs.effect(whole - gated.recovered(gates)) for gates in others]
        return self.messages.join(pd.DataFrame(losses, columns=["loss", "low", "high", "n"]))

    def _gated(self) -> Gated:
        gated = self._gate_fresh()
        now = gated.effect(as_gates(self.messages, gated))
        if not abs(now.value - self.faithfulness.value) < 1e-4:
            raise ValueError(
                "The model or `messages` has changed since this circuit was found. Call "
                "`find_circuit` again."
            )
        return gated

    def evidence(self) -> "Figure":
        """`curve` and `knockouts`, side by side."""
        from helpers.studies.circuits.diagram import evidence_figure

        return evidence_figure(self)

    def figure(self) -> "Figure":
        from helpers.studies.circuits.diagram import circuit_figure  # matplotlib takes a second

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
    depth = search_depth(pairs.clean, pairs.corrupted)  # both halves need the same roles
    gated = Gated(planner, choosing, shifts, depth)
    candidates = gated.candidates()
    ranking = rank(gated.scores(steps), candidates, gated.names)
    messages = ranking.head(_fewest(gated, ranking, target))

    gate_fresh = partial(Gated, planner, fresh, shifts, depth)
    gated = gate_fresh()
    kept = as_gates(messages, gated)
    at_random = _draw(candidates, len(messages), len(fresh), torch.Generator().manual_seed(0))
    return Circuit(
        messages=messages.copy(),
        faithfulness=gated.effect(kept),
        random=gated.effect(at_random),
        without=gated.effect(~kept),
        ranking=ranking,
        shifts=pd.DataFrame(shifts.numpy()).rename_axis(index="layer", columns="head"),
        solved=estimate(pairs.flipped(pairs.logits[:, 0])),
        _gate_fresh=gate_fresh,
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
    if not isinstance(messages, pd.DataFrame) or not set(COLUMNS) <= set(messages.columns):
        raise ValueError(f"Give the messages as a DataFrame with the columns {COLUMNS}.")
    pairs = _with_effect(_scored(planner, pairs))
    # The circuit may come from deeper problems than these.
    named = re.findall(r"edge (\d{1,3}) back", str([*messages["query"], *messages["key"]]))
    depth = min(MODEL_NODES, max(map(int, named), default=0))
    gated = Gated(planner, pairs, find_shifts(planner, pairs.clean), depth)
    return gated.effect(as_gates(messages, gated))


def rank(scores: Scores, candidates: Connections, roles: tuple[str, ...]) -> pd.DataFrame:
    """A table of connections by the size of their scores, so that those that oppose count too."""
    table = pd.DataFrame(candidates.nonzero().numpy(), columns=COLUMNS)
    for column in ("query", "key"):
        table[column] = [roles[role] for role in table[column]]
    table["score"] = scores[candidates].double().numpy()
    return table.sort_values("score", key=abs, ascending=False, kind="stable", ignore_index=True)


def as_gates(messages: pd.DataFrame, gated: Gated) -> Connections:
    """True for the connections in a table."""
    gates, roles = torch.zeros(gated.shape, dtype=torch.bool), gated.names
    for layer, head, query, key in messages[COLUMNS].itertuples(index=False):
        choose("layer", layer, range(gated.shape[0]))
        choose("head", head, range(gated.shape[1]))
        choose("query", query, roles)
        choose("key", key, roles)
        gates[int(layer), int(head), roles.index(query), roles.index(key)] = True
    return gates


def matched(circuit: Connections, candidates: Connections, rows: int) -> Connections:
    """For each row, the circuit with its heads and keys drawn afresh from among the candidates."""
    generator = torch.Generator().manual_seed(0)
    gates = torch.zeros(rows, *circuit.shape, dtype=torch.bool)
    counts = circuit.sum((1, 3))
    for layer, query in counts.nonzero().tolist():
        allowed = candidates[layer, :, query]
        gates[:, layer, :, query] = _draw(allowed, int(counts[layer, query]), rows, generator)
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
    pairs.mean_gap()
    return pairs


def _fewest(gated: Gated, ranking: pd.DataFrame, target: float) -> int:
    """How many of the top connections it takes for the whole interval to reach the target."""

    def suffice(count: int) -> bool:
        return gated.effect(as_gates(ranking.head(count), gated)).low >= target

    # The effect mostly rises with the count. Doubling first avoids the dips among large counts.
    enough = 1
    while enough < len(ranking) and not suffice(enough):
        enough *= 2
    enough = min(enough, len(ranking))
    return bisect_left(range(enough), True, lo=enough // 2, key=suffice)


def _draw(allowed: Tensor, count: int, rows: int, generator: torch.Generator) -> Tensor:
    """For each row, a mask of its own that is true at `count` of the allowed places."""
    chances = allowed.flatten().float().expand(rows, -1)
    drawn = chances.multinomial(count, generator=generator)
    gates = torch.zeros(chances.shape, dtype=torch.bool).scatter(1, drawn, True)
    return gates.view(rows, *allowed.shape)
