"""The rule for verdicts, and the claims' tests on models whose answers are known."""

import json
from functools import partial

import pytest
import torch
from claim_tests import among_edges, known_answers, routes, search, stopping, summary, verdicts
from claim_tests.catalogue import BY_FIGURE, CLAIMS
from claim_tests.known_answers import known_model
from claim_tests.verdicts import Check

from helpers.analysis.interventions import intervene
from helpers.analysis.pairs import population
from helpers.models.planner import Planner
from helpers.models.transformer import Config, Transformer
from helpers.stats import UNDEFINED, Estimate
from helpers.studies.handbuilt.variants import VARIANTS, handbuilt
from helpers.tasks.changes import change_edge, change_goal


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
        ([check(0.13, 0.27, 0.25, control=0.14)], "inconclusive"),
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


@pytest.fixture
def result():
    seen = verdicts.Test("Is it?", None)
    used = verdicts.Test("Is it used?", None, verdicts.Known("plain", "late"))
    claim = verdicts.Claim("C1", "It is.", 1, seen, used, note="A note.")
    return verdicts.Result(claim, {seen: [check(0.9, 1)], used: [check(0.5, 0.6)]})


def test_a_record_has_every_documented_field(result):
    record = json.loads(json.dumps(result.record()))
    criterion = "it: above the control and at least 0.8"
    figures = {"value": 0.95, "interval": [0.9, 1], "control": 0, "criterion": criterion, "n": 100}
    assert record.items() >= {"id": "C1", "claim": "It is.", "note": "A note.", **figures}.items()
    assert record["checks"][0] == figures | {"question": "Is it?", "decides": ["verdict"]}
    assert (record["verdict"], record["causal"], record["version"]) == ("supported", "partly", 3)
    assert [one["decides"] for one in record["checks"]] == [["verdict"], ["causal"]]
    assert record["calibrated"] == ["causal"] and not record["known_answer_control"]

    test = result.claim.causal
    one_for_both = verdicts.Result(result.claim._replace(verdict=test), {test: [check(0.9, 1)]})
    record = one_for_both.record()
    assert [one["decides"] for one in record["checks"]] == [["verdict", "causal"]]
    assert record["known_answer_control"]


def test_a_missing_or_shallow_model_gets_no_verdict(result, trees):
    claims = [result.claim._replace(layers=7), result.claim._replace(id="C10", model="scc")]
    for found in verdicts.judge(claims, {"trees": trees}, 8).values():
        record = found.record()
        assert record["verdict"] == record["causal"] == "not applicable"
        assert (record["criterion"], record["checks"]) == (verdicts.NOT_AT_HAND, [])


def test_every_calibrated_test_gives_the_known_answer():
    table = known_answers.calibrate(CLAIMS)
    assert len(table) == 30 and table.query("found != expected").to_dict("records") == []
    for _, rows in table.groupby(["claim", "decides"]):
        assert sorted(rows["found"]) == ["refuted", "refuted", "supported"]


def test_no_test_is_counted_for_two_claims():
    measures = [test.measure for claim in CLAIMS for test in claim.tests]
    assert len(set(measures)) == len(measures)


@pytest.mark.parametrize("mlp", range(4))
def test_each_mlp_that_the_paper_names_is_found_to_end_the_path(mlp):
    checks = stopping.mlps_end_the_path(handbuilt(copy=mlp, back=(4,)), 32)
    assert verdicts.verdict(checks) == ("supported" if mlp < 3 else "refuted")


@pytest.fixture(scope="module")
def nearby():
    """For each of layers 0 to 2, pairs that serve every variant."""
    return [search.nearby_pairs(known_model("plain"), 20, k) for k in range(3)]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_search_is_found_in_just_the_layers_that_a_variant_has_it(nearby, variant):
    planner = known_model(variant)
    design = planner.info["design"]
    for k, layer in enumerate([design["copy"], *design["back"][:2]]):
        (attends,) = search.heads_attend(planner, 20, [k])
        heads, shift = search.search_heads(planner, 20, k)
        suffices = search.enough(planner, nearby[k], k, k, heads, shift)
        expected = "supported" if layer == k else "refuted"
        assert verdicts.verdict([attends]) == verdicts.verdict([suffices]) == expected, k


def test_graphs_too_small_for_several_routes_give_no_figures():
    config = Config("scc", layers=3, heads=1, width=16, nodes=6, edges=9)
    assert routes.first_steps(Planner(Transformer.random(config, 0)), 8, {1: [0]}) == {}


def test_backward_order_is_solved_within_the_hand_built_reach_and_not_by_chance():
    solves = among_edges.solves_backward_order
    assert verdicts.verdict(solves(known_model("plain"), 80, lengths=4)) == "supported"
    assert verdicts.verdict(solves(known_model("plain").untrained(), 8)) == "refuted"


def test_one_edge_in_layer_3_is_not_several():
    assert verdicts.verdict(search.attends_to_several(known_model("plain"), 16)) == "refuted"


@pytest.mark.parametrize("change", [change_goal, partial(change_edge, hops=1)])
def test_a_hidden_change_reaches_the_fork_only_through_the_named_heads(scc, change):
    planner = scc.untrained()
    pairs = population(planner, change, "scc", 6)

    def difference(heads, shift):
        edits = search.knockouts(planner, pairs, 1, heads, shift)
        return torch.dist(
            *(intervene(planner, run, edits) for run in (pairs.clean, pairs.corrupted))
        )

    for shift in 0, 3:
        assert difference([], shift) < 1e-5 and difference([2], shift) > 1e-4


def test_each_claim_rests_on_one_figure():
    placed = [claim.id for claims in BY_FIGURE.values() for claim in claims]
    assert sorted(placed) == sorted(claim.id for claim in CLAIMS)


@pytest.mark.parametrize(
    "seen, used, expected",
    [
        (check(0.9, 1), check(0.9, 1), "We agree"),
        (check(0.9, 1), check(0, 0.1), "We agree in part"),  # seeing it is not enough
        (check(0, 0.1), check(0.7, 0.9), "We disagree"),
        (check(0.7, 0.9), check(0.7, 0.9), "Too close to call"),
        (None, None, "Not tested"),
    ],
)
def test_agreement_with_a_figure_follows_both_verdicts(result, seen, used, expected):
    claim = result.claim
    checks = {claim.verdict: [seen], claim.causal: [used]} if seen else {}
    word, reasons = summary.on_figure([verdicts.Result(claim, checks)])
    assert word == expected and "It is. (C1)" in reasons
    assert ("[70%, 90%]" in reasons) == (expected == "Too close to call")
