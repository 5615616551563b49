"""The finder, against plain TransformerLens hooks and models whose circuit is known."""

from copy import copy
from functools import partial
from itertools import product

import pandas as pd
import pytest
import torch
from test_formats import wordy  # noqa: F401  (a fixture)

import helpers
from helpers.analysis import patching
from helpers.analysis.pairs import NoGap, change_edge, change_goal, line_up, population
from helpers.studies.circuits import finder as circuits
from helpers.studies.circuits.gates import Gated
from helpers.studies.circuits.roles import find_shifts, role_ids, roles_to
from helpers.studies.handbuilt.variants import VARIANTS


def named(messages):
    return list(pd.DataFrame(messages)[circuits.COLUMNS].itertuples(index=False, name=None))


@pytest.fixture(scope="module")
def tree_pairs(trees):
    return population(trees, change_goal, "deep", 120)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_true_message_ranks_above_every_false_one(name, tree_pairs):
    planner = helpers.handbuilt(**VARIANTS[name])
    circuit = helpers.find_circuit(planner, tree_pairs, steps=4)
    true = set(named(planner.info["circuit"]))
    assert set(named(circuit.ranking)[: len(true)]) == true
    assert set(named(circuit.messages)) <= true
    assert circuit.faithfulness.value > 0.9
    assert max(abs(circuit.random.value), abs(circuit.without.value)) < 0.1
    assert circuit.shifts.to_numpy().any() == ("neighbour" in name)


def test_an_edge_on_its_neighbour_is_missed_without_shifts(tree_pairs):
    planner = helpers.handbuilt(edges_on="next source")
    pairs, true = tree_pairs[:40].scored_by(planner), pd.DataFrame(planner.info["circuit"])
    gated = Gated(planner, pairs)
    assert gated.effect(circuits.as_gates(true, gated)).value < 0.5
    assert circuits.effect_alone(planner, pairs, true).value > 0.98


def test_each_true_message_is_needed(tree_pairs):
    planner = helpers.load("handbuilt")
    true = pd.DataFrame(planner.info["circuit"])
    for row in true.index:
        assert circuits.effect_alone(planner, tree_pairs[:60], true.drop(row)).value < 0.97


def test_an_untrained_model_has_no_such_circuit(tree_pairs):
    planner = helpers.load("handbuilt")
    untrained, true = planner.untrained(), pd.DataFrame(planner.info["circuit"])
    with pytest.raises(NoGap, match="no effect to explain"):
        helpers.find_circuit(untrained, tree_pairs[:60])
    with pytest.raises(NoGap, match="no effect to explain"):
        circuits.effect_alone(untrained, tree_pairs[:60], true)
    gated = Gated(untrained, tree_pairs[:60])
    ranking = circuits.rank(gated.scores(4), gated.candidates(), gated.names)
    assert set(named(ranking)[: len(true)]) & set(named(true)) == {(0, 0, "fork", "goal")}
    assert gated.effect(circuits.as_gates(true, gated)).high < 0.9


def test_scores_settle_by_default_on_a_few_pairs(trees):
    gated = Gated(trees, population(trees, change_goal, "twin", 4))
    exact = gated.scores(48)
    assert (gated.scores() - exact).abs().max() < 0.02 < (gated.scores(4) - exact).abs().max()


def slowly_gated(planner, pairs, gates, shifts, roles):
    """Build each head's output from its messages, one pair of roles at a time."""
    _, corrupted = planner.run_with_cache(pairs.corrupted)
    both = pairs.clean, pairs.corrupted
    own, queries = {}, role_ids(both, roles)

    def keep(name, activation, hook):
        own[name] = activation

    def rebuild(name, z, hook):
        layer, z = hook.layer(), torch.zeros_like(z)
        pattern, v = f"blocks.{layer}.attn.hook_pattern", f"blocks.{layer}.attn.hook_v"
        for head in range(planner.config.heads):
            keys = role_ids(both, roles, shift=int(shifts[layer, head]))
            for query, key in product(range(len(roles)), repeat=2):
                between = (queries == query)[:, :, None] & (keys == key)[:, None, :]
                gate = gates[layer, head, query, key]
                for run, share in ((own, gate), (corrupted, 1 - gate)):
                    z[:, :, head] += share * (run[pattern][:, head] * between) @ run[v][:, :, head]
        return z

    hooks = [
        (f"blocks.{layer}.attn.hook_{name}", hook)
        for layer in range(planner.config.layers)
        for name, hook in (("v", keep), ("pattern", keep), ("z", rebuild))
    ]
    logits = planner.run(pairs.clean, [(name, partial(hook, name)) for name, hook in hooks])
    return pairs.recovered(logits[torch.arange(len(pairs)), pairs.clean.last])


@pytest.mark.parametrize("change", [change_goal, change_edge])
def test_gated_runs_agree_with_plain_hooks(scc, change):
    problems = scc.sample("scc", 2, lengths=[5]) + scc.sample("scc", 2, nodes=10, lengths=[4])
    pairs, generator = population(scc, change, problems, 3), torch.Generator().manual_seed(0)
    assert not pairs.clean.readable.all()  # some rows are padded
    shifts = torch.randint(3, (6, 4), generator=generator)
    gated = Gated(scc, pairs, shifts)
    gates = torch.rand(gated.shape, generator=generator) ** 0.3
    for ours, theirs in (
        (gates, slowly_gated(scc, pairs, gates, shifts, gated.names)),
        (torch.zeros(gated.shape), 0 * pairs.gap),
        (gated.candidates(), pairs.gap),  # so no other message can matter
    ):
        torch.testing.assert_close(gated.recovered(ours), theirs, atol=2e-3, rtol=0)


def test_scores_add_up_and_do_not_depend_on_the_fast_path(trees, tree_pairs):
    slow = copy(trees)
    slow.fast = False
    ours, theirs = (Gated(planner, tree_pairs[:4]).scores(4) for planner in (trees, slow))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert Gated(trees, tree_pairs[:4]).scores(32).sum() == pytest.approx(1, abs=0.02)
    assert all(weight.grad is None for weight in trees.model.parameters())


def test_roles_are_those_of_patching_and_follow_both_goals(trees):
    edges = "0>1,1>2,2>3,1>4,4>5,5>6,6>7,0>8"
    pair = line_up(trees, [(f"{edges}|3:0", f"{edges}|7:0")])
    both, names = (pair.clean, pair.corrupted), roles_to()
    roles = [names[role] for role in role_ids(both, names)[0]]
    out, back = "edges out of fork", "edge {} back".format
    assert roles[:24:3] == [back(3), out, back(1), out, back(3), back(2), back(1), "rest"]
    assert roles[24:] == ["goal", "colon", "path", "fork"]
    assert patching.roles(pair).keys() <= set(names)
    assert torch.equal(role_ids(both, names, shift=2)[0, 2:24], role_ids(both, names)[0, :22])


def test_roles_reach_as_far_as_the_search_does():
    """Listed forward, the query's fourth loop reads the edge 8 back, which knows all the rest."""
    planner = helpers.load("pruned", loops=4, nodes=25, edges=24)
    arms = planner.sample("chains", 8, lengths=[12], order="forward")
    pairs = population(planner, change_goal, arms)
    circuit = helpers.find_circuit(planner, pairs, steps=8)
    assert {(3, 0, "fork", "edge 4 back"), (4, 0, "fork", "edge 8 back")} <= set(
        named(circuit.messages)
    )
    assert "edge 11 back" in set(circuit.ranking["key"])
    shallow = population(planner, change_goal, planner.sample("chains", 2, lengths=[2]))
    assert circuits.effect_alone(planner, shallow, circuit.messages).n == 2


def test_the_curve_and_the_knockouts_are_what_patching_those_connections_gives(tree_pairs):
    planner = helpers.handbuilt(colon=True)  # which has a spare copy of its search
    circuit = helpers.find_circuit(planner, tree_pairs[:60], steps=4)
    alone = partial(circuits.effect_alone, planner, tree_pairs[1:60:2])
    curve = circuit.curve.set_index(["circuit", "size"])["faithfulness"]
    kept = len(circuit.messages)
    assert curve["top", 1] < 0.1 and curve["matched", kept] < 0.1 < 0.9 < curve["top", kept]
    assert curve["top", 4] == pytest.approx(alone(circuit.ranking.head(4)).value, abs=1e-3)
    for row, loss in circuit.knockouts["loss"].items():
        left = alone(circuit.messages.drop(row)).value
        assert loss == pytest.approx(circuit.faithfulness.value - left, abs=1e-3)
    assert circuit.knockouts["loss"].max() > 0.5
    assert len(circuit.evidence().axes) == 2


def test_a_matched_circuit_has_as_many_connections_for_each_layer_and_reader():
    generator = torch.Generator().manual_seed(0)
    candidates = torch.rand(3, 4, 5, 5, generator=generator) < 0.6
    circuit = candidates & (torch.rand(3, 4, 5, 5, generator=generator) < 0.3)
    drawn = circuits.matched(circuit, candidates, 20)
    assert (drawn.sum((2, 4)) == circuit.sum((1, 3))).all() and not (drawn & ~candidates).any()
    assert len(drawn.unique(dim=0)) == 20


def test_a_circuit_refuses_to_measure_a_model_that_has_changed(tree_pairs):
    planner = helpers.handbuilt()
    circuit = helpers.find_circuit(planner, tree_pairs[:20], steps=4)
    planner.weights()["blocks.1.attn.o.weight"].zero_()
    with pytest.raises(ValueError, match="has changed since"):
        _ = circuit.curve


def test_the_shipped_models_keep_edges_on_their_own_tokens(planner, family):
    assert not find_shifts(planner, population(planner, change_goal, family, 30).clean).any()


def test_the_circuit_is_checked_on_pairs_that_did_not_choose_it():
    """The even pairs need no step back, and the odd ones need one."""
    near, far = ([f"0>1,0>2,1>3,2>4|{goal}:0" for goal in goals] for goals in ((1, 2), (3, 4)))
    planner = helpers.load("handbuilt")
    circuit = helpers.find_circuit(planner, line_up(planner, [near, far] * 4))
    assert set(circuit.messages["key"]) == {"goal", "edges out of fork"}
    assert circuit.faithfulness.n == 4 and circuit.faithfulness.value < 0.1


def test_any_format_gives_the_same_scores(wordy, trees):  # noqa: F811
    problems = trees.sample("deep", 3, lengths=[5])
    pairs = {planner: population(planner, change_goal, problems) for planner in (wordy, trees)}
    scores = [Gated(planner, own).scores(2) for planner, own in pairs.items()]
    torch.testing.assert_close(*scores, atol=1e-3, rtol=0)


def test_the_result_is_a_table_and_a_picture(trees, tree_pairs):
    with torch.inference_mode():
        circuit = helpers.find_circuit(trees, tree_pairs[:40].scored_by(trees), steps=4)
    assert list(circuit.messages) == ["layer", "head", "query", "key", "score"]
    assert {(0, 0, "fork", "goal"), (1, 0, "fork", "edge 1 back")} <= set(named(circuit.messages))
    arrows = [p for p in circuit.figure().axes[0].patches if hasattr(p, "get_arrowstyle")]
    assert len(arrows) == len(circuit.messages)
    assert circuit._repr_png_().startswith(b"\x89PNG")


def test_bad_input_is_named(trees, tree_pairs):
    with pytest.raises(ValueError, match="pairs is a list.*line_up"):
        helpers.find_circuit(trees, [("0>1,0>2|1:0", "0>1,0>2|2:0")])
    with pytest.raises(ValueError, match="at least two pairs"):
        helpers.find_circuit(trees, tree_pairs[:1])
    with pytest.raises(ValueError, match="target is 95"):
        helpers.find_circuit(trees, tree_pairs, target=95)
    with pytest.raises(ValueError, match="encoded for a model with other tokens"):
        helpers.find_circuit(helpers.load("scc"), tree_pairs)
    message = pd.DataFrame([(0, 0, "fork", "start")], columns=circuits.COLUMNS)
    with pytest.raises(ValueError, match="Unknown key 'start'"):
        circuits.effect_alone(trees, tree_pairs[:4], message)
