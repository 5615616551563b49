"""Causal scrubbing: its donors, its score, and its verdicts on models whose circuit is known."""

from functools import cache
from random import Random

import networkx as nx
import pytest
import torch
from causal_scrubbing.hypotheses import ANSWER, NOTHING, Clause, true_hypothesis
from causal_scrubbing.scrub import COIN, OWN, TOLERANCE, Scrubbing, scrub
from causal_scrubbing.trees import at_full_reach, draw_donors, lookalike, other_goal

import helpers
from helpers.studies.handbuilt.variants import VARIANTS, handbuilt
from helpers.tasks import sampling

WRONG = ("late", "gap", "short", "early pick", "exchanged", "answer only", "picks either child")
WORKING = (0, 1, 2, 3, 5)  # the plain variant's layers that do something


@cache
def variant(name):
    return handbuilt(**VARIANTS[name])


@cache
def scrubbed(name):
    """One run for each variant, so that its hypotheses share their donors."""
    model = variant(name)
    true = true_hypothesis(model)
    hypotheses = {"true": true}
    if name in ("plain", "colon"):
        hypotheses |= {other: true_hypothesis(variant(other)) for other in WRONG[:4]}
        hypotheses["exchanged"] = [true[0], true[2], true[1], *true[3:]]
        hypotheses["answer only"] = [ANSWER] * 6
        hypotheses["picks either child"] = [*true[:5], Clause(fork_nodes, either_way=True)]
    if name == "plain":
        hypotheses |= {f"without {k}": [*true[:k], NOTHING, *true[k + 1 :]] for k in WORKING}
    return scrub(model, at_full_reach(model, 32), hypotheses)


def fork_nodes(problem):
    return [problem.start, *problem.graph[problem.start]]


def test_a_lookalike_keeps_what_the_hypothesis_names_and_little_else():
    rng, shared = Random(0), 0
    for p in helpers.sample("deep", 100, lengths=range(4, 14)):
        kept = [*p.path[-3:], p.start, *p.graph[p.start]]
        other = helpers.Problem(*lookalike(p, kept, rng))
        fixed = [edge for edge in p.edges if {*edge} <= {*kept}]
        assert nx.is_arborescence(other.graph) and len(other.graph) == 16
        assert [edge for edge in other.edges if edge in fixed] == fixed
        assert other.path[-3:] == p.path[-3:] and len(other.path) == len(p.path)
        shared += len({*p.edges} & {*other.edges}) - len(fixed)
    assert shared < 200


def test_scrubbing_draws_new_donors_from_held_out_trees(trees):
    problems = trees.sample("deep", 50, lengths=range(2, 14))
    donors = draw_donors(problems, Clause(lambda p: p.path[-8:]), seed=0)
    assert all(sampling.is_held_out(p.edges) for p in donors)
    assert all({*a.edges} != {*b.edges} for a, b in zip(problems, donors, strict=True))


def test_either_way_keeps_the_fork_and_does_not_give_the_answer_away():
    problems = helpers.sample("deep", 100, lengths=range(1, 14))
    same_answer = {}
    for either_way in (False, True):
        donors = draw_donors(problems, Clause(fork_nodes, either_way), seed=0)
        pairs = list(zip(problems, donors, strict=True))
        assert all(fork_nodes(a) == fork_nodes(b) and len(a.path) == len(b.path) for a, b in pairs)
        assert all(sampling.is_held_out(donor.edges) for donor in donors)
        same_answer[either_way] = sum(a.path[1] == b.path[1] for a, b in pairs)
    assert same_answer[False] == 100 and 35 <= same_answer[True] <= 65


def test_the_baseline_has_the_same_fork_and_a_leaf_of_the_other_branch():
    for p in helpers.sample("deep", 50, lengths=range(2, 14)):
        other = other_goal(p)
        assert (other.edges, other.start) == (p.edges, p.start)
        assert p.graph.out_degree(other.goal) == 0
        assert nx.lowest_common_ancestor(p.graph, p.goal, other.goal) == p.start


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variants_true_hypothesis_is_accepted_and_a_coin_toss_is_not(name):
    result = scrubbed(name)
    assert (result.verdict("true"), result.verdict(COIN)) == ("accepted", "rejected")
    assert result.scores("true")[5].value == pytest.approx(1, abs=0.01)
    assert result.scores(COIN)[5].value == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("name", ["plain", "colon"])
def test_wrong_hypotheses_are_rejected_even_if_the_colon_or_the_last_layer_has_the_answer(name):
    result = scrubbed(name)
    assert {wrong: result.verdict(wrong) for wrong in WRONG} == dict.fromkeys(WRONG, "rejected")
    assert result.scores("answer only")[5].low > 0.95  # the last depth alone would have passed it


def test_the_true_hypothesis_needs_every_clause_and_fails_first_where_one_is_missing():
    for layer in WORKING:
        errors = scrubbed("plain").errors(f"without {layer}")
        assert next(k for k, error in enumerate(errors) if error.low > TOLERANCE) == layer


@torch.no_grad()
def test_the_chances_are_those_of_plain_hooks():
    model = variant("colon")
    problems = at_full_reach(model, 4)
    result = scrub(model, problems, {"answer only": [ANSWER] * 6})
    batch = model.encode_prompts(problems)
    right = batch.step_ids([p.path[1] for p in problems])
    misled = model.encode_prompts([other_goal(p) for p in problems])

    def chance(prompts, hooks):
        logits = model.model.run_with_hooks(prompts.tokens, fwd_hooks=hooks)
        return logits[:, -1].softmax(-1)[range(4), right]

    def write_last(donor):
        return lambda x, hook: torch.cat([x[:, :-1], donor[:, -1:]], 1)

    torch.testing.assert_close(result.intact, chance(batch, []), atol=1e-3, rtol=0)
    torch.testing.assert_close(result.baseline, chance(misled, []), atol=1e-3, rtol=0)
    for name in (OWN, "answer only"):
        hooks = []
        for layer in range(6):
            donors = problems if name == OWN else draw_donors(problems, ANSWER, seed=layer)
            _, cache = model.model.run_with_cache(model.encode_prompts(donors).tokens)
            hook = f"blocks.{layer}.hook_attn_out"
            hooks.append((hook, write_last(cache[hook])))
            found = result.chances[name][:, layer]
            torch.testing.assert_close(found, chance(misled, hooks), atol=1e-3, rtol=0)


def test_errors_do_not_cancel_and_an_interval_across_the_tolerance_is_inconclusive():
    own = torch.full([20, 1], 0.5)
    both_ways, a_few = own + torch.tensor([[0.4], [-0.4]] * 10), own.clone()
    a_few[:4] = 0
    chances = {OWN: own, "both ways": both_ways, "a few": a_few}
    result = Scrubbing(torch.zeros(20), torch.ones(20), chances)
    assert result.scores("both ways")[0].value == pytest.approx(0.5)
    assert (result.verdict("both ways"), result.verdict("a few")) == ("rejected", "inconclusive")
    assert result.only(torch.zeros(20, dtype=torch.bool)).verdict("a few") == "not applicable"


def test_nothing_is_accepted_of_an_untrained_model():
    model = variant("plain")
    problems = at_full_reach(model, 8)
    result = scrub(model.untrained(), problems, {"true": true_hypothesis(model)})
    assert set(result.verdicts()["verdict"]) == {"not applicable"}


def test_bad_input_is_refused_with_a_remedy(trees):
    problems = trees.sample("deep", 2, lengths=[4])
    with pytest.raises(ValueError, match="a Clause for each of the model's 6 layers"):
        scrub(trees, problems, {"short": [ANSWER] * 5})
    with pytest.raises(ValueError, match="name of a control"):
        scrub(trees, problems, {COIN: [ANSWER] * 6})
    with pytest.raises(ValueError, match="two children"):
        scrub(trees, [helpers.Problem([(0, 1), (1, 2)], 0, 2)], {})
    with pytest.raises(ValueError, match="hand-built"):
        true_hypothesis(trees)
