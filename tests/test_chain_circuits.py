"""The finder on bare chains, against models whose search is known."""

import json

import pytest

import helpers
from helpers import files
from helpers.studies.circuits import chain_circuits


@pytest.mark.parametrize(
    ("back", "edges_on", "shifted"), [((1, 3, 4), "target", 0), ((2, 4), "next source", 1)]
)
def test_a_stored_record_gives_the_design_back(back, edges_on, shifted):
    planner = helpers.handbuilt(back=back, edges_on=edges_on)
    record = json.loads(json.dumps(chain_circuits.measure(planner, 120), allow_nan=False))
    assert record["length"] == len(back) + 1
    steps = {layer: read for layer, read in chain_circuits.steps_back(record).items() if read}
    assert steps == {layer: [k] for k, layer in enumerate(back, 1)}
    assert chain_circuits.share_shifted(record) == shifted
    assert chain_circuits.edge_scores(record)["edge 2 back"].idxmax() == back[1]
    assert chain_circuits.summary({"it": record}).loc[f"layer {back[1]}", "it"] == "back 2"


def test_a_model_that_guesses_has_no_circuit(trees):
    record = chain_circuits.measure(trees.untrained(), 8)
    assert (record["length"], record["messages"], chain_circuits.steps_back(record)) == (0, [], {})
    assert "none" in chain_circuits.summary({"untrained": record}).loc["connections", "untrained"]


def test_the_stored_runs_follow_the_rule_for_the_chains_length():
    records = files.read_record(files.ROOT / "data" / "no-growth.json")["runs"]
    assert list(chain_circuits.summary(records)) == list(records) != []
    for record in records.values():
        solved = [value >= chain_circuits.SOLVED for value, *_ in record["accuracy"]]
        assert record["length"] == [*solved, False].index(False)
