"""The circuit finder's speed, against exact patching of the same connections."""

import time

import torch

from helpers.analysis.pairs import change_goal, population
from helpers.interop.loading import load
from helpers.speed import fast
from helpers.studies.circuits.finder import as_gates, find_circuit
from helpers.studies.circuits.gates import Gated
from helpers.studies.circuits.roles import find_shifts
from scripts.benchmark.timing import Figures

SAMPLE = 20  # connections that are patched exactly; each takes one run, whichever it is


def finder(name: str) -> Figures:
    """A whole default `find_circuit`; then its scoring, against one patched run a connection.

    Both ways of scoring use the same pairs, the same hooks and the same fast path.
    """
    planner = load(name)
    fast.forget()
    began = time.perf_counter()
    circuit = find_circuit(planner)
    whole = time.perf_counter() - began

    pairs = population(planner, change_goal, planner.task.main_family, planner.pairs)[::2]
    gated = Gated(planner, pairs, find_shifts(planner, pairs.clean))
    began = time.perf_counter()
    gated.scores()
    ours = time.perf_counter() - began

    # The strongest are timed, since their exact effects are also worth comparing with the scores.
    sample = circuit.ranking.head(SAMPLE)
    all_but_one = [~as_gates(sample.loc[[row]], gated) for row in sample.index]
    began = time.perf_counter()
    recovered = [gated.recovered(gates) for gates in all_but_one]
    exact = (time.perf_counter() - began) * len(circuit.ranking) / len(sample)
    lost = [1 - gated.pairs.effect(each).value for each in recovered]
    agreement = torch.tensor([lost, sample["score"].tolist()]).corrcoef()[0, 1]
    return {
        "find_circuit (s)": whole,
        "connections kept": len(circuit.messages),
        "connections scored": len(circuit.ranking),
        "faithfulness": circuit.faithfulness.value,
        "scoring (s)": ours,
        f"exact, scaled from {len(sample)} (s)": exact,
        "ratio": exact / ours,
        f"correlation on those {len(sample)}": float(agreement),
    }
