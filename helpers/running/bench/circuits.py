"""The circuit finder's speed, against exact patching of the same messages."""

import time

import torch

from helpers.analysis.circuits import STEPS, as_gates, find_circuit
from helpers.analysis.messages import GatedModel
from helpers.analysis.pairs import change_goal, population
from helpers.analysis.roles import find_shifts
from helpers.models import fast
from helpers.models.loading import load
from helpers.running.bench.timing import Figures

SAMPLE = 20  # messages that are patched exactly; each takes one run, whichever it is


def finder(name: str) -> Figures:
    """A whole default `find_circuit`; then its scoring, against one patched run a message.

    Both ways of scoring use the same pairs, the same hooks and the same fast path.
    """
    planner = load(name)
    fast.forget()
    began = time.perf_counter()
    circuit = find_circuit(planner)
    whole = time.perf_counter() - began

    pairs = population(planner, change_goal, planner.task.main_family, planner.task.pairs)[::2]
    gated = GatedModel(planner, pairs, find_shifts(planner, pairs))
    began = time.perf_counter()
    gated.scores(STEPS)
    ours = time.perf_counter() - began

    # The strongest are timed, since their exact effects are also worth comparing with the scores.
    sample = circuit.ranking.head(SAMPLE)
    all_but_one = [~as_gates(sample.loc[[row]], gated.shape) for row in sample.index]
    began = time.perf_counter()
    recovered = [gated.recovered(gates) for gates in all_but_one]
    exact = (time.perf_counter() - began) * len(circuit.ranking) / len(sample)
    lost = [1 - pairs.effect(each).value for each in recovered]
    agreement = torch.tensor([lost, sample["score"].tolist()]).corrcoef()[0, 1]
    return {
        "find_circuit (s)": whole,
        "messages kept": len(circuit.messages),
        "messages scored": len(circuit.ranking),
        "faithfulness": circuit.faithfulness.value,
        "scoring (s)": ours,
        f"exact, scaled from {len(sample)} (s)": exact,
        "ratio": exact / ours,
        f"correlation on those {len(sample)}": float(agreement),
    }
