"""The rule for verdicts, and the claims' tests on models whose answers are known."""

import json
from functools import partial

import pandas as pd
import pytest
import torch

from helpers import drawing, files, stats
from helpers.analysis import backtracking, calibration, claims, verdicts
from helpers.analysis.interventions import intervene
from helpers.analysis.pairs import change_edge, change_goal, population
from helpers.models.handbuilt import VARIANTS, handbuilt
from helpers.running import upkeep
from helpers.stats import UNDEFINED, Check, Estimate


def check(low, high, threshold=0.8, control=0.0, **options):
    measured = Estimate((low + high) / 2, low, high, 100)
    return Check("it", measured, threshold, control=Estimate(*[control] * 3, 25), **options)


@pytest.mark.parametrize(
    "checks, expected",
    [
        ([check(0.8, 0.9)], "supported"),
        ([check(0.7, 0.9)], "inconclusive"),
        ([check(0.5, 0.7)], "partly"),
        ([check(0.3, 0.5)], "inconclusive"),  # between partly and refuted
        ([check(0.1, 0.3)], "refuted"),
        ([check(0.9, 1), check(0.9, 1), check(0, 0.1)], "partly"),
        ([check(0.7, 0.9), check(0, 0.1)], "refuted"),  # however the first comes out
        ([check(0.85, 0.9, control=0.95)], "refuted"),
        ([check(0.85, 0.9, control=0.95, beat_control=False)], "supported"),
        ([check(0.45, 0.5, control=0.45)], "refuted"),  # half way only as the control is
        ([check(0, 0.1, 0.1, upper=True)], "supported"),
        ([check(0.05, 0.15, 0.1, upper=True)], "inconclusive"),
        ([check(0.3, 0.4, 0.1, upper=True)], "refuted"),
        ([Check("no gap", UNDEFINED, 0.1, upper=True)], "refuted"),
        ([], "not applicable"),
    ],
)
def test_the_rule(checks, expected):
    assert verdicts.verdict(checks) == expected


@pytest.mark.parametrize("value", [0.05, 0.16, 0.2, 0.24, 0.4])
def test_a_wider_interval_never_reverses_a_verdict(value):
    widths = (0, 0.01, 0.03, 0.1, 0.3)
    found = [verdicts.verdict([check(value - w, value + w, 0.25, control=0.14)]) for w in widths]
    assert found[0] != "inconclusive" and set(found) == {found[0], "inconclusive"}


def test_version_1_still_gives_its_own_verdicts():
    wide = [check(0.13, 0.27, 0.25, control=0.14)]
    assert stats.claim_record("C8b", "", wide)["verdict"] == "refuted"
    assert verdicts.verdict(wide) == "inconclusive"


@pytest.fixture
def claim():
    outcomes = {
        verdicts.VERDICT: check(0.9, 1),
        verdicts.CAUSAL: check(0.5, 0.6),
        verdicts.NEITHER: check(0, 0.1),
    }
    results = [(verdicts.Test("Is it?", kinds, None), [one]) for kinds, one in outcomes.items()]
    return verdicts.Claim("C1", "It is.", results, "A note.", calibrated=["causal"])


def test_a_record_keeps_the_old_fields_and_a_check_on_record_decides_nothing(claim):
    record = json.loads(json.dumps(claim.record()))
    old = stats.claim_record("C1", "It is.", claim.deciding("verdict"))
    assert all(record[key] == old[key] for key in old if key != "checks")
    assert record["checks"][0].items() >= old["checks"][0].items()
    assert (record["verdict"], record["causal"], record["version"]) == ("supported", "partly", 2)
    assert [one["decides"] for one in record["checks"]] == [["verdict"], ["causal"], []]
    assert not record["known_answer_control"]
    assert claim._replace(calibrated=verdicts.BOTH).record()["known_answer_control"]


def test_the_readme_gets_both_verdicts(claim, tmp_path):
    files.write(tmp_path / "README.md", "<!-- verdicts -->\n<!-- /verdicts -->")
    files.write(tmp_path / "claims.json", json.dumps([claim.record()]))
    upkeep._store_verdicts(tmp_path, tmp_path)
    text = (tmp_path / "README.md").read_text()
    assert "| C1 | It is. | supported | partly | causal |" in text and "- C1: A note." in text


def test_stored_sweep_rows_count_as_version_1_beside_new_ones(claim):
    stored = pd.read_csv(files.ROOT / "data" / "recurrence.csv").head(1)
    stored = stored.drop(columns="claims_version", errors="ignore")
    new = pd.DataFrame(
        [{"run": "new", "status": "done"} | verdicts.sweep_columns([claim.record()])]
    )
    table = pd.concat([stored, new], ignore_index=True).convert_dtypes()
    assert list(verdicts.versions(table)) == [1, 2] and table["causal C1"][1] == "partly"
    assert "version 1" in drawing.sweep_summary(stored).axes[1].get_xlabel()
    names = [text.get_text() for text in drawing.sweep_summary(table).axes[0].get_yticklabels()]
    assert names[0].endswith("(version 1)") and names[1].endswith("(version 2)")


def test_every_calibrated_test_gives_the_known_answer():
    table = calibration.calibrate()
    assert table.query("found != expected").to_dict("records") == []
    for _, rows in table.groupby(["claim", "decides"]):
        assert sorted(rows["found"]) == ["refuted", "refuted", "supported"]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("test", [backtracking.heads_attend, backtracking.heads_suffice])
def test_the_search_is_found_in_just_the_layers_that_a_variant_has_it(variant, test):
    planner = handbuilt(**VARIANTS[variant])
    design = planner.info["design"]
    has = [layer == step for step, layer in enumerate([design["copy"], *design["back"][:2]])]
    found = [verdicts.verdict([one]) for one in test(planner, 20, [0, 1, 2])]
    assert found == ["supported" if it_has else "refuted" for it_has in has]


def test_backward_order_is_solved_within_the_hand_built_reach_and_not_by_chance():
    planner = handbuilt()
    assert verdicts.verdict(claims.solves_backward_order(planner, 80, lengths=4)) == "supported"
    assert verdicts.verdict(claims.solves_backward_order(planner.untrained(), 8)) == "refuted"


def test_one_edge_in_layer_3_is_not_several():
    checks = backtracking.layer_3_attends_to_several(handbuilt(), 16)
    assert verdicts.verdict(checks) == "refuted"


@pytest.mark.parametrize("change", [change_goal, partial(change_edge, hops=1)])
@pytest.mark.parametrize("shift", [0, 3])
def test_a_hidden_change_reaches_the_fork_only_through_the_readers(scc, change, shift):
    planner = scc.untrained()
    pairs = population(planner, change, "scc", 6)

    def difference(heads):
        edits = backtracking.hide_change(planner, pairs, backtracking.Readers(1, heads, shift))
        clean, corrupted = (
            intervene(planner, run, edits) for run in (pairs.clean, pairs.corrupted)
        )
        return torch.dist(clean, corrupted)

    assert difference([]) < 1e-5 and difference([2]) > 1e-4
