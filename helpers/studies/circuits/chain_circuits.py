"""A tree model's circuit on two bare chains, as plain data that can be stored and compared.

Nothing but a search tells such chains apart, and each edge of the path has a role of its own.
Shorter chains hang from a stem, so that the edge list is always full: in a list of a few edges,
the finder cannot tell on which tokens a model keeps them.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from random import Random
from typing import Any

import pandas as pd

from helpers.analysis.interventions import intervene
from helpers.analysis.pairs import change_goal, population
from helpers.inputs.arguments import Size, checked
from helpers.models.planner import Planner
from helpers.stats import Estimate, estimate
from helpers.studies.circuits.finder import COLUMNS, find_circuit
from helpers.studies.circuits.roles import edge_roles
from helpers.tasks import forks
from helpers.tasks.problems import Shape

SOLVED = 0.9  # the share of steps at the fork that must be right
EFFECTS = {
    "faithfulness": "effect of the circuit alone",
    "random": "of as many random connections",
    "without": "of all the others",
}
CLEAR = 0.02  # the least score that counts as a step taken
Record = dict[str, Any]  # as JSON holds it; docs/formats.md gives the fields


@checked
def measure(planner: Planner, n: Size) -> Record:
    """Run the finder, with the goal changed, on chains that the model solves.

    A guess has no circuit worth finding. So the chains are the longest up to which the fork is 90%
    right at every length. Of `n` other such pairs, those with both steps right are used.
    """
    lengths = range(1, _longest(planner) + 1)
    accuracy = [_right_at_fork(planner, length, max(8, n // 4)) for length in lengths]
    length = next((k for k, right in enumerate(accuracy) if right.value < SOLVED), len(accuracy))
    record = {"n": n, "accuracy": [*map(_rounded, accuracy)], "length": length, "messages": []}
    if not length:
        return record

    pairs = population(planner, change_goal, _chains(planner, length), n, seed="circuit")
    solved = pairs.flipped(pairs.logits[:, 0]).nonzero()[:, 0]
    if len(solved) < 2:
        return record
    circuit = find_circuit(planner, pairs[solved])
    return record | {
        "pairs": len(solved),
        "messages": circuit.messages.round(4).to_dict("records"),
        "candidates": len(circuit.ranking),
        "shifts": circuit.shifts.to_numpy().tolist(),
        **{name: _rounded(getattr(circuit, name)) for name in EFFECTS},
    }


def edge_scores(record: Record) -> pd.DataFrame:
    """The summed scores of the circuit's connections that read edges, by layer and edge."""
    messages = pd.DataFrame(record["messages"], columns=[*COLUMNS, "score"])
    scores = messages.groupby(["layer", "key"])["score"].sum().unstack()
    layers = range(len(record.get("shifts", ())))
    roles = edge_roles(record["length"] - 1)  # the edge that is farthest back leaves the fork
    return scores.reindex(index=layers, columns=list(roles)).astype(float).fillna(0)


def steps_back(record: Record) -> dict[int, list[int]]:
    """The edges that each layer reads with a score of 0.02 or more, counted from the goal."""
    back = edge_scores(record).drop(columns="edges out of fork")
    return {
        layer: [k for k, score in enumerate(scores, 1) if score >= CLEAR]
        for layer, scores in enumerate(back.to_numpy())
    }


def share_shifted(record: Record) -> float:
    """The share of the edges' scores in heads that find an edge after its own tokens."""
    reads = [message for message in record["messages"] if message["key"].startswith("edge")]
    shifted = [read for read in reads if record["shifts"][read["layer"]][read["head"]]]
    part, whole = (sum(abs(read["score"]) for read in group) for group in (shifted, reads))
    return part / whole if whole else 0.0


def summary(records: Mapping[str, Record]) -> pd.DataFrame:
    """A column for each model: its circuit's size and checks, and the steps back of each layer."""
    return pd.DataFrame([*map(_in_words, records.values())], index=list(records)).fillna("").T


def _in_words(record: Record) -> dict[str, str]:
    words = {"chain length": str(record["length"])}
    if not record["messages"]:
        return words | {"connections": "none: it solves no chains"}
    words["pairs solved"] = f"{record['pairs']:,} of {record['n']:,}"
    words["connections"] = f"{len(record['messages'])} of {record['candidates']:,}"
    words |= {text: str(Estimate(*record[name])) for name, text in EFFECTS.items()}
    words["edges found on later tokens"] = f"{share_shifted(record):.0%}"
    for layer, steps in steps_back(record).items():
        words[f"layer {layer}"] = "back " + ", ".join(map(str, steps)) if steps else ""
    return words


def _longest(planner: Planner) -> int:
    return min(planner.config.nodes - 1, planner.config.edges) // 2


def _on_a_stem(rng: Random, length: int, stem: int) -> Shape:
    edges, fork, goal = forks.star(rng, arms=2, length=length)
    above = [*range(len(edges) + 1, len(edges) + 1 + stem), fork]
    return [*pairwise(above), *edges], above[0], goal


def _chains(planner: Planner, length: int) -> Callable[[Random], Shape]:
    return partial(_on_a_stem, length=length, stem=2 * (_longest(planner) - length))


def _right_at_fork(planner: Planner, length: int, n: int) -> Estimate:
    problems = planner.sample(_chains(planner, length), n, seed="accuracy")
    batch = planner.encode(problems, [problem.path[:-length] for problem in problems])
    steps = batch.step_ids([problem.path[-length] for problem in problems])
    return estimate(intervene(planner, batch).argmax(-1) == steps)


def _rounded(measured: Estimate) -> list[float]:
    return [round(number, 4) + 0 for number in measured]  # adding 0 turns -0.0 into 0.0
