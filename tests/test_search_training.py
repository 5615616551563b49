"""The graphs model's recipe."""

import math

import networkx as nx
import pytest
import torch

import helpers
from helpers import files
from helpers.inputs.recipes import make_recipe
from helpers.running.progress import Progress
from helpers.storage import checkpoints
from helpers.studies.search.model import Search
from helpers.studies.search.recipe import SearchRecipe, best_try


def tied_weights(planner):
    return checkpoints.read_stored(planner.path).weights


def test_answers_are_networkxs_shortest_steps_in_small_graphs():
    recipe, farthest = make_recipe("graphs", "smoke"), 0
    for step in range(recipe.steps):
        questions = recipe.lesson(step).questions
        for *ends, padding, goals, asked, answers in zip(
            *questions.graphs, questions.at, questions.answers, strict=True
        ):
            graph = nx.DiGraph(torch.stack(ends, 1)[padding == 0].tolist())
            assert len(graph) <= 24
            routes = list(nx.all_shortest_paths(graph, int(asked[0]), int(goals.argmax())))
            right = {route[1] if route[1:] else len(goals) for route in routes}
            assert set(answers[0].nonzero().flatten().tolist()) == right
            farthest = max(farthest, len(routes[0]) - 1)
    assert 3 < farthest <= 12


def test_the_loss_is_the_expanded_models_next_token_loss():
    planner = helpers.load("graphs", nodes=24, edges=130, loops=1)
    questions, net = make_recipe("graphs", "smoke").lesson(3).questions, planner.tied_copy()
    graphs = questions.graphs
    *_, last = net.until_settled(graphs, 1)
    logits = net.logits(graphs, net.edge_scores(graphs, last.tally), questions.at)
    one = type(questions)(graphs, questions.at[:3, :1], questions.answers[:3, :1])

    losses = []
    for row in range(3):
        edges = torch.stack([graphs.sources[row], graphs.targets[row]], 1)[graphs.padding[row] == 0]
        problem = helpers.Problem(edges.tolist(), int(one.at[row]), int(graphs.goals[row].argmax()))
        log_probs = planner.run(planner.encode_prompts(problem))[0, -1].log_softmax(-1)
        tokens = [f">{step}" for step in problem.right_steps(problem.start)] or [","]
        right = log_probs[[planner.vocab.index(token) for token in tokens]]
        losses.append(-right.mean().item() - math.log(len(tokens)))
    assert one.loss(logits[:3, :1]).item() == pytest.approx(sum(losses) / 3, abs=1e-3)


def test_the_exam_passes_the_shipped_weights_and_fails_random_ones():
    recipe = make_recipe("graphs", "smoke")
    assert set(recipe.exam(helpers.load("graphs").tied_copy()).values()) == {1}
    assert max(recipe.exam(Search.random(3, 0)).values()) < 0.9


def test_the_try_with_the_best_exam_is_kept(tmp_path, monkeypatch):
    for best, scores in enumerate([[1, 0], [0, 1]]):
        monkeypatch.setattr(SearchRecipe, "exam", lambda *_, left=scores: {"x": left.pop(0)})
        run = helpers.train("graphs", "smoke", checkpoint=tmp_path / f"m{best}", snapshot_every=4)
        assert best_try(run.info["log"])["try"] == best
        if not best:
            first = tied_weights(helpers.load(tmp_path / "m0-step-000004.safetensors"))
        assert tied_weights(run)["query"].equal(first["query"]) == (not best)


def test_an_interrupted_run_opens_and_resumes_exactly(tmp_path, monkeypatch):
    whole = helpers.train("graphs", "smoke", checkpoint=tmp_path / "whole")

    def interrupt(self, run):
        if run.step == 6:
            raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Progress, "advance", interrupt)
        helpers.train("graphs", "smoke", checkpoint=tmp_path / "cut")
    assert helpers.load(tmp_path / "cut.state.safetensors").info["step"] == 4
    resumed = helpers.train("graphs", "smoke", checkpoint=tmp_path / "cut")
    torch.testing.assert_close(tied_weights(resumed), tied_weights(whole), atol=0, rtol=0)


def test_the_shipped_model_trains_on_and_stays_right(tmp_path):
    start = tmp_path / "start"
    helpers.load("graphs").save(start)
    settings = {"checkpoint": tmp_path / "m", "init": start, "steps": 20, "family": "maze"}
    further = helpers.train("graphs", "smoke", **settings)
    assert not tied_weights(further)["query"].equal(tied_weights(helpers.load(start))["query"])
    assert not any(path.fault for path in further.solve(further.sample("scc", 20, nodes=100)))
    files.checkpoint_path(start).unlink()
    assert helpers.train("graphs", "smoke", **settings).info["log"] == further.info["log"]


def test_it_learns_from_a_users_own_graphs():
    own = [helpers.Problem([("a", "b"), ("b", "c"), ("a", "d")], "a", "c")]
    graphs = make_recipe("graphs", "smoke", family=own).lesson(0).questions.graphs
    assert graphs.sources.shape[1] == 3


@pytest.mark.parametrize(
    ("settings", "is_looped"),
    [
        ({}, True),
        ({"family": "dag", "nodes": 12, "order": "forward"}, True),
        ({"init": "graphs"}, True),
        ({"init": "scc"}, False),
        ({"layers": 2}, False),
        ({"format": helpers.Format(step=" {node}")}, False),
    ],
)
def test_an_architectures_settings_ask_for_an_ordinary_transformer(settings, is_looped):
    assert isinstance(make_recipe("graphs", **settings), SearchRecipe) == is_looped


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("graphs", {"init": "graphs", "heads": 2}, "no use for heads"),
        ("scc", {"init": "graphs"}, "for the task 'graphs'"),
    ],
)
def test_a_setting_that_the_looped_model_cannot_follow_is_refused(task, settings, message):
    with pytest.raises(ValueError, match=message):
        make_recipe(task, **settings)


@pytest.mark.parametrize("family", [None, "scc"])
def test_edges_limits_the_graphs_that_it_trains_on(family):
    graphs = make_recipe("graphs", "smoke", edges=20, family=family).pool.graphs
    assert (graphs.padding == 0).sum(1).max() == 20
