"""The program, what is read from a looped model's channels, and the tests that compare the two."""

from random import Random

import jupytext
import networkx as nx
import numpy as np
import pytest
import torch
from program_tests import mistakes, programs, states, swaps
from program_tests.handbuilt import handbuilt
from program_tests.programs import FITTING, Run, arms
from scipy.optimize import minimize
from scipy.stats import mannwhitneyu

import helpers
from helpers import files
from helpers.explorer.views import PATH, View
from helpers.storage import checkpoints, sealed
from helpers.studies.looped import knowledge
from helpers.studies.looped.model import Design, Looped, read_rows
from helpers.studies.looped.stored import read_looped
from scripts import prune_graphs

LOOPS, LENGTH = 5, 10
CELLS = jupytext.read(files.ROOT / "notebooks" / "program.py").cells
(SOURCE,) = (cell.source for cell in CELLS if "program" in cell.metadata.get("tags", ()))


@pytest.fixture(scope="module")
def program():
    exec(f"from collections import namedtuple\n{SOURCE}", names := {"Run": Run})
    return names["program"]


@pytest.fixture(scope="module")
def wrong(program):
    """It goes back one edge a loop."""

    def loop(tokens):
        def sources(place, behind):
            return {edge.first for edge in tokens[:place] if edge.own in behind}

        return [t._replace(behind=t.behind | sources(k, t.behind)) for k, t in enumerate(tokens)]

    return lambda problem, loops: program(problem, loops, loop)


@pytest.fixture(scope="module")
def by_hand():
    return handbuilt(LOOPS, 2 * LENGTH + 1, 2 * LENGTH)


@pytest.fixture(scope="module")
def pruned():
    return helpers.load("pruned", loops=LOOPS, nodes=2 * LENGTH + 1)


def test_the_program_is_short_and_calls_no_solver():
    assert len(SOURCE.splitlines()) <= 60
    assert not any(word in SOURCE for word in ("import", "nx.", ".path", ".distance"))


@pytest.mark.parametrize("family", ["chains", "dag", "scc"])
def test_the_explorers_sets_are_the_notebooks_and_hold_only_ancestors(pruned, program, family):
    for problem in pruned.sample(family, 3, nodes=12):
        sets = knowledge.doubling(pruned.encode_prompts([problem]), 4)
        assert sets.equal(programs.as_tensor(program, [problem], 4))
        firsts = [*(source for source, _ in problem.edges), problem.goal]
        for first, behind in zip(firsts, program(problem, 4).sets[-1], strict=True):
            assert behind <= nx.ancestors(problem.graph, first) | {first}


def test_the_querys_set_doubles_in_a_forward_list_and_not_in_a_backward_one(program):
    edges = [(k, k + 1) for k in range(20)]
    for order, sizes in ((edges, [1, 2, 4, 8, 16]), (edges[::-1], [1, 2, 3, 4, 5])):
        run = program(helpers.Problem(order, 0, 20), 4)
        assert [len(sets[-1]) for sets in run.sets] == sizes


def test_the_channels_read_from_the_expanded_model_are_the_tied_models(pruned):
    batch, seen = pruned.encode_prompts(arms(pruned, LENGTH, 1, "test")), []
    tied = read_looped(checkpoints.read_stored(pruned.path))
    tied.loop.register_forward_hook(lambda _, __, x: seen.append(x.normalised().labels[:, 0]))
    read = read_rows(batch.tokens, batch.position_ids, batch.index[None, -1:], batch.encoder)
    tied(read, pruned.config.nodes, LOOPS)
    expected = torch.stack(seen).permute(0, 2, 3, 1)  # by loop, token, label and channel
    expected = torch.cat([expected[:, :-2], expected[:, -1:]], 1)  # the `|` holds no set
    (found,) = knowledge.channels(pruned, batch)
    # The tied model keeps its labels in an order of its own.
    torch.testing.assert_close(found[1:].sort(2)[0], expected.sort(2)[0], atol=2e-2, rtol=0)


def test_what_a_hand_built_model_knows_is_read_exactly(by_hand):
    for problem in arms(by_hand, LENGTH, 3, "test"):
        model, expected = knowledge.known(by_hand, by_hand.encode_prompts([problem]))
        assert model.sets.equal(expected.sets)
        nodes, query = np.array(list(problem.children)), len(problem.edges)
        for known, reach in zip(model.sets[:, query], model.reach[:, query], strict=True):
            within = problem.graph.subgraph(nodes[known.numpy()].tolist())
            assert reach == max(nx.shortest_path_length(within, target=problem.goal).values())


@pytest.mark.parametrize("seed", range(4))
def test_the_fit_finds_scipys_optimum_for_a_rare_class_with_far_outliers(seed):
    x = np.random.default_rng(seed).standard_t(1.5, (2000, 3)) ** 3
    y = x[:, 0] + x[:, 1] > np.quantile(x[:, 0] + x[:, 1], 0.97)
    padded = np.c_[x, np.ones(len(x))]

    def loss(weights):
        penalty = 0.05 * (padded**2).mean(0) @ weights**2
        return np.logaddexp(0, padded @ weights * (1 - 2 * y)).sum() + penalty

    ours = knowledge._logistic(torch.tensor(x), torch.tensor(y)).numpy()
    assert loss(ours) <= 1.001 * minimize(loss, np.zeros(4)).fun


def lowest(scores):
    return min(score.value for by_loop in scores.values() for score in by_loop.values())


@pytest.mark.parametrize("model", ["by_hand", "pruned"])
def test_states_and_swap_pass_for_the_program_and_fail_for_a_wrong_one(
    request, model, program, wrong
):
    planner = request.getfixturevalue(model)
    problems = arms(planner, LENGTH, FITTING + 24, "test")
    batch = planner.encode_prompts(problems)
    found = knowledge.channels(planner, batch)
    for account, passes in ((program, True), (wrong, False)):
        f1 = states.match(batch, found, programs.as_tensor(account, problems, LOOPS))
        kept = swaps.kept(planner, account, batch[:FITTING], batch[FITTING:])
        assert (lowest(f1) >= states.MARK, lowest(kept) >= swaps.MARK) == (passes, passes)


def test_the_program_foretells_mistakes_and_a_wrong_one_does_not(by_hand, program, wrong):
    problems = arms(by_hand, mistakes.half_solved(by_hand, 16), 80, "test")
    right = mistakes.both_right(by_hand, problems)
    scores, others = (mistakes.confidence(account, problems, LOOPS) for account in (program, wrong))
    expected = mannwhitneyu(scores[right], scores[~right]).statistic / right.sum() / (~right).sum()
    assert mistakes.auc(scores, right).value == pytest.approx(expected)
    assert expected >= mistakes.MARK > mistakes.auc(others, right).value


@pytest.mark.parametrize(("score", "solved"), [(1, False), (4, True)])
def test_the_programs_orders_decide_whether_the_model_succeeds(pruned, program, score, solved):
    problems, rng = arms(pruned, 18, 10, "test"), Random(0)
    ordered = [mistakes.ordered_for(score, program, p, LOOPS, rng) for p in problems]
    assert [set(p.edges) for p in ordered] == [set(p.edges) for p in problems]
    assert (mistakes.both_right(pruned, ordered) == solved).mean() >= 0.7


def test_a_view_of_a_token_names_its_reach_and_needs_a_looped_model(pruned, trees):
    problem = helpers.Problem([*((k, k + 1) for k in range(9)), (0, 10)], start=0, goal=9)
    title = View(pruned, problem, layer=2, token=PATH).figure().axes[0].get_title()
    assert "after loop 2: reach 3 (the program's 3)" in " ".join(title.split())
    near_the_goal = View(pruned, problem).walk.knowledge[1].reach[:4, len(problem.edges) + 8]
    assert near_the_goal.tolist() == [0, 0, 3, 7]  # a token's own node cannot be read
    with pytest.raises(ValueError, match="Only a looped model"):
        View(trees, problem, token=PATH).figure()
    with pytest.raises(ValueError, match="token"):
        View(pruned, problem, token=10).figure()


def test_the_pruned_model_comes_from_the_weights_that_are_kept_for_it(pruned):
    source = checkpoints.read_stored(files.BEFORE_PRUNING)
    assert pruned.info["init_digest"] == sealed.digest(source.weights)


@torch.no_grad()
def test_putting_the_best_heads_and_channels_first_changes_no_logit():
    learner = prune_graphs.learner_of(Looped.random(Design(8, 3, 2), 0))
    group = prune_graphs.batch(learner, 0)[0]
    before, weights = learner.logits(group), learner.net.loop.q.mix.clone()
    for block in (learner.net.first, learner.net.loop, learner.net.last):
        prune_graphs.best_first(learner, block)
    prune_graphs.rotate(learner.net, 2)
    assert not learner.net.loop.q.mix.allclose(weights)
    torch.testing.assert_close(learner.logits(group), before, atol=1e-3, rtol=0)


def test_pruning_gives_one_head_that_has_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr(prune_graphs, "FADING", 1)
    monkeypatch.setattr(prune_graphs, "STEPS", 4)
    monkeypatch.setattr(prune_graphs, "CUTS", {2: 0, 1: 2})
    monkeypatch.setattr(prune_graphs, "FARTHEST", prune_graphs.SHORTEST)
    prune_graphs.main(tmp_path / "pruned")
    planner = helpers.load(tmp_path / "pruned", nodes=8)
    assert planner.config.heads == 1 and planner.channel_axes().shape[1] == 3
    assert planner.run(planner.encode(planner.sample("chains", 2))).isfinite().all()
