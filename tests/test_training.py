import json
import math
import multiprocessing
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from random import Random

import networkx as nx
import numpy as np
import pytest
import torch

import helpers
from helpers import files
from helpers.analysis.interventions import intervene
from helpers.inputs.recipes import make_recipe
from helpers.inputs.settings import Settings
from helpers.interop.widening import widened
from helpers.models.planner import Planner
from helpers.models.transformer import Transformer, causal
from helpers.storage import checkpoints
from helpers.storage import runs as storage
from helpers.studies.depth.recipe import CurriculumRecipe
from helpers.tasks.sampling import is_held_out
from helpers.training import monitor
from helpers.training.batches import GraphRecipe
from helpers.training.optimisers import Muon
from helpers.training.rows import EDGES

CPU = torch.device("cpu")
FORMATS = {
    "own separators": helpers.Format("{source}-{target};", "#{goal}?{start}", "-{node}"),
    "start first": helpers.Format("{source}>{target}", "|{start}:{goal}", ">{node}"),
    "step of two tokens": helpers.Format(
        "({source} {target})", " {goal} from {start}", " to {node}"
    ),
    "step and stop": helpers.Format("{source}>{target}", "|{goal}:{start} ;", " {node} ;"),
}
SMALL = {"width": 16, "device": "cpu"}


@pytest.fixture
def light(monkeypatch):
    """Small groups and few watched problems, for tests in which nothing need be learnt."""
    monkeypatch.setattr("helpers.studies.depth.recipe.GROUP_TOKENS", 96)
    for kind in (GraphRecipe, CurriculumRecipe):
        monkeypatch.setattr(kind, "MOST_WATCHED", 4)


def pack(recipe, step, *reach):
    return recipe.batch(recipe.config.encoder, step, *reach)


def with_small_graphs(recipe):
    return replace(recipe, mix=replace(recipe.mix, small_graphs=0.4))


def plain_net(planner):
    return Transformer.holding(planner.config, planner.weights())


def dense(batch, vocab):
    """The weight of every token as a target, at each column after the edge lists."""
    targets = torch.zeros(*batch.tokens.shape, vocab)
    rows = torch.arange(len(targets))[:, None, None]
    places = rows, batch.columns[..., None], batch.answers
    return targets.index_put_(places, batch.weights, accumulate=True)[:, batch.skip :]


def unpack(planner, batch):
    """Each query of a packed batch, as its problem, its path and its columns."""
    for row, (tokens, segments) in enumerate(zip(batch.tokens, batch.segments, strict=True)):
        edges = "".join(planner.vocab[token] for token in tokens[segments == EDGES])
        for segment in segments[segments > EDGES].unique():
            query = "".join(planner.vocab[token] for token in tokens[segments == segment])
            path = [int(node) for node in query.split(":")[1].split(">")]
            yield planner.check(edges + query), path, row, segments == segment


@torch.no_grad()
@pytest.mark.parametrize("step", [0, 10**6])
def test_a_packed_batch_gives_the_logits_of_its_queries_one_by_one(planner, step):
    recipe = with_small_graphs(make_recipe(planner.config.task, "smoke"))
    (batch,) = pack(recipe, step)
    packed = plain_net(planner)(batch.tokens, batch.position_ids, batch.visible())
    problems, paths, rows, columns = zip(*unpack(planner, batch), strict=True)
    assert len(problems) == batch.queries > 2 * len(batch.tokens)
    apart = planner.encode(problems, paths)
    for logits, query, *place in zip(planner.run(apart), apart.query, rows, columns, strict=True):
        torch.testing.assert_close(packed[tuple(place)], logits[query], atol=2e-3, rtol=0)


def test_targets_are_the_shortest_steps_on_graphs_that_are_not_held_out(planner):
    (batch,) = pack(make_recipe(planner.config.task), 10**6)
    every = dense(batch, len(planner.vocab))
    for problem, path, row, columns in unpack(planner, batch):
        assert not is_held_out(problem.edges)
        targets = every[row, columns[batch.skip :]]
        assert not targets[:2].any()
        for node, target in zip(path, targets[2:], strict=True):
            routes = nx.all_shortest_paths(problem.graph, node, problem.goal)
            right = {f">{route[1]}" if route[1:] else "," for route in routes}
            assert {planner.vocab[token] for token in target.nonzero()} == right
            assert len(target[target > 0].unique()) == 1


def test_the_loss_is_torchs_cross_entropy_on_the_weighted_targets():
    recipe = make_recipe("scc", "smoke", layers=2, width=16)
    learner, (batch,) = recipe.learner(None, CPU, False), pack(recipe, 9)
    logits = learner.net(batch.tokens, batch.position_ids, batch.visible())[:, batch.skip :]
    targets = dense(batch, logits.shape[-1])
    theirs = torch.nn.functional.cross_entropy(logits.mT, targets.mT, reduction="sum")
    torch.testing.assert_close(learner.backprop([batch]), theirs / targets.sum())


def test_the_monitor_scores_a_model_as_its_own_answers_do(trees):
    recipe = make_recipe("trees", "smoke", init="trees")
    learner = recipe.learner(None, CPU, False)
    learner.net.blocks[4].attn["o"].weight.data.zero_()  # so that it is often wrong
    with torch.no_grad():
        entry, planner = recipe.measure(learner, recipe.stages[-1], []), Planner(learner.net)
    for family, score in entry["accuracy"].items():
        problems = planner.sample(family, entry["n"], seed=monitor.SEED)
        right = [p.is_shortest(a) for p, a in zip(problems, planner.solve(problems), strict=True)]
        assert score == pytest.approx(np.mean(right), abs=1e-4)
    assert 0 < np.mean(list(entry["accuracy"].values())) < 1
    assert min(entry["attention"][layer] for layer in "012") > 0.8


def test_muon_agrees_with_torch():
    generator = torch.Generator().manual_seed(0)
    ours = [torch.randn(shape, generator=generator) for shape in ((8, 32), (32, 8), (8, 32))]
    theirs = [weight.clone() for weight in ours]
    optimisers = [
        Muon(ours, 0.05, torch.float32),
        torch.optim.Muon(theirs, 0.1, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
    ]
    optimisers[0].param_groups[0]["lr"] = 0.1
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn(a.shape, generator=generator)
            b.grad = a.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=0)  # torch's works in bf16


def fail_at(monkeypatch, when, fault):
    for kind in (GraphRecipe, CurriculumRecipe):

        def faulty(recipe, encoder, step, *reach, batch=kind.batch):
            groups = batch(recipe, encoder, step, *reach)
            return [fault(group) for group in groups] if step == when else groups

        monkeypatch.setattr(kind, "batch", faulty)


def interrupt(batch):
    raise KeyboardInterrupt


@contextmanager
def killed_at(step):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_at(patch, step, interrupt)
        yield


def assert_same_weights(one, other):
    torch.testing.assert_close(one.weights(), other.weights(), atol=0, rtol=0)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """An uninterrupted run of six growing layers, with its snapshots."""
    path = tmp_path_factory.mktemp("whole") / "m.safetensors"
    return helpers.train("trees", "smoke", checkpoint=path, snapshot_every=3, **SMALL)


def test_a_resumed_run_ends_with_the_same_weights(tmp_path, monkeypatch, whole):
    def train(**settings):
        return helpers.train("trees", "smoke", checkpoint=tmp_path / "cut", **SMALL | settings)

    for when in (2, 5, 11):  # before any state, at the end of growth, and after it
        with killed_at(when):
            train()
        if when > 4:
            with pytest.raises(ValueError, match=r"seed \(0 there, 1 here\)"):
                train(seed=1)
    fail_at(monkeypatch, 0, interrupt)  # so that starting afresh cannot pass
    assert_same_weights(train(), whole)


def test_nan_stops_the_run_and_keeps_the_last_good_state(tmp_path, monkeypatch):
    fail_at(monkeypatch, 6, lambda batch: replace(batch, weights=batch.weights * torch.nan))
    with pytest.raises(FloatingPointError, match="step 4 is kept"):
        helpers.train("scc", "smoke", checkpoint=tmp_path / "m.safetensors", **SMALL)
    kept = helpers.load(tmp_path / "m.state.safetensors")
    assert kept.info["step"] == 4 and all(w.isfinite().all() for w in kept.weights().values())
    assert not (tmp_path / "m.safetensors").exists()


def test_a_snapshot_during_growth_is_the_model_of_that_moment(whole):
    assert len(list(whole.path.parent.glob("m-step-*"))) == 4
    early = helpers.load(whole.path.with_name("m-step-000003.safetensors"))
    batch, net = early.encode(early.sample("deep", 2)), plain_net(early)
    net.in_use = make_recipe("trees", "smoke").stages[0].layers
    in_use = net(batch.tokens, batch.position_ids, causal(batch.readable))
    torch.testing.assert_close(early.run(batch)[batch.real], in_use[batch.real])


def test_training_on_from_a_checkpoint(tmp_path, light, trees):
    further = helpers.train("trees", "smoke", checkpoint=tmp_path / "m", init="trees", steps=2)
    moved = (further.weights()["embed.weight"] - trees.weights()["embed.weight"]).abs().max()
    assert 0 < moved < 1e-3


def test_a_run_is_the_same_however_its_init_is_named(tmp_path):
    shipped, by_name = files.checkpoint_path("graphs"), make_recipe("graphs", init="graphs")
    assert make_recipe("graphs", init=shipped) == by_name
    (tmp_path / "copy").write_bytes(shipped.read_bytes())
    by_copy = make_recipe("graphs", init=tmp_path / "copy")
    info = {"recipe": by_name.stored(), "init_digest": storage.init_digest(by_name)}
    assert replace(by_copy, init="graphs") == by_name and not storage.differences(info, by_copy)


def test_a_shipped_checkpoint_is_not_overwritten(trees):
    before = files.sha256(trees.path)
    with pytest.raises(ValueError, match="other settings"):
        helpers.train("trees", "smoke", checkpoint="trees")
    for name in ("trees", trees.path.parent / ".." / "checkpoints" / trees.path.name):
        with pytest.raises(ValueError, match="shipped"):
            helpers.train("trees", "smoke", checkpoint=name, overwrite=True)
    assert files.sha256(trees.path) == before


def test_without_a_compiler_training_falls_back_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_: 1 / 0)
    recipe = make_recipe("trees", "smoke", width=16)
    learner, batch = recipe.learner(None, CPU, False), pack(recipe, 0)
    learner.begin(recipe.stages[0]._replace(steps=10**6), batch)
    assert "falling back to eager fp32" in capsys.readouterr().out
    assert learner.backprop(batch).isfinite()


@pytest.mark.parametrize("name", ["m.safetensors", "m", "m.001"])
def test_a_version_1_training_state_resumes(tmp_path, name):
    """The fixture is never regenerated: it stands for what users have stored."""
    stored = Path(__file__).with_name("version-1.state.safetensors")
    _, info, optimiser = checkpoints.read_stored(stored)
    assert info["step"] == 8 and optimiser
    (tmp_path / "m.state.safetensors").write_bytes(stored.read_bytes())
    done = helpers.train("trees", "smoke", checkpoint=tmp_path / name, layers=2, width=8)
    assert json.dumps(done.info["log"][:2]) == json.dumps(info["log"]) and done.info["step"] == 12


def tiny(path, **settings):
    return helpers.train("trees", "smoke", checkpoint=path, layers=2, **SMALL | settings)


def test_an_unfinished_run_loads_as_that_steps_snapshot(tmp_path, monkeypatch):
    fail_at(monkeypatch, 5, interrupt)
    with pytest.raises(KeyboardInterrupt):
        helpers.train("trees", "smoke", checkpoint=tmp_path / "m", snapshot_every=4, **SMALL)
    state, snapshot = (
        helpers.load(tmp_path / f"m{end}.safetensors") for end in (".state", "-step-000004")
    )
    assert_same_weights(state, snapshot)
    assert not state.weights()["blocks.5.attn.o.weight"].any()


def test_a_truncated_state_is_refused_until_overwrite_starts_again(tmp_path):
    state = tmp_path / "m.state.safetensors"
    state.write_bytes(Path(__file__).with_name("version-1.state.safetensors").read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged.*overwrite=True, or delete it"):
        tiny(tmp_path / "m", steps=2)
    assert tiny(tmp_path / "m", steps=2, overwrite=True).info["step"] == 2 and not state.exists()


def test_names_with_dots_keep_their_runs_apart(tmp_path, monkeypatch):
    fail_at(monkeypatch, 5, interrupt)
    for rate in (0.001, 0.003):
        with pytest.raises(KeyboardInterrupt):
            tiny(tmp_path / f"lr{rate}", learning_rate=rate, snapshot_every=4)
    ends = ".state.safetensors", "-step-000004.safetensors"
    expected = {f"lr{rate}{end}" for rate in (0.001, 0.003) for end in ends}
    assert {path.name for path in tmp_path.glob("lr*")} == expected


@pytest.mark.parametrize("overwrite", [True, False])
def test_a_series_of_snapshots_is_one_runs(tmp_path, overwrite):
    tiny(tmp_path / "m", snapshot_every=4)
    if not overwrite:
        (tmp_path / "m").unlink()
    tiny(tmp_path / "m", snapshot_every=3, steps=6, overwrite=overwrite)
    assert sorted(helpers.load(p).info["step"] for p in tmp_path.glob("m-step-*")) == [3, 6]
    assert len(list(tmp_path.glob("m-earlier/*"))) == (0 if overwrite else 3)


def test_a_retrained_init_is_refused_by_name(tmp_path):
    tiny(tmp_path / "first", steps=2)
    for _ in range(2):
        tiny(tmp_path / "second", steps=2, init=tmp_path / "first")
    tiny(tmp_path / "first", steps=2, seed=1, overwrite=True)
    with pytest.raises(ValueError, match="init .* has other weights"):
        tiny(tmp_path / "second", steps=2, init=tmp_path / "first")


def test_settings_mean_what_they_say(tmp_path):
    done = helpers.train(
        "trees",
        "smoke",
        checkpoint=tmp_path / "m",
        seed=np.int64(1),
        layers=None,
        grow="false",
        learning_rate=np.float32(0.01),
        steps="2",
        **SMALL,
    )
    recipe = done.info["recipe"]
    assert [recipe[key] for key in ("seed", "layers", "grow", "learning_rate")] == [
        1,
        6,
        False,
        0.01,
    ]
    with pytest.raises(ValueError, match="other settings"):
        tiny(tmp_path / "m", overwrite="false")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_works_with_gradients_off_and_a_tilde(tmp_path, monkeypatch, mode):
    monkeypatch.setenv("HOME", str(tmp_path))
    with mode():
        tiny("~/m.safetensors", steps=2)
        assert not torch.is_grad_enabled()
    assert helpers.load("~/m.safetensors").path == tmp_path / "m.safetensors"


@pytest.mark.parametrize("seed", range(24))
def test_any_setting_trains_a_step_or_is_refused_by_name(tmp_path, light, seed):
    rng = Random(seed)
    choices = {
        "layers": [1, 2, 7, 0],
        "heads": [1, 2, 3, 8],
        "nodes": [6, 7, 17, 5],
        "edges": [5, 6, 29, 30, 41],
        "family": ["twin", "scc", "uniform"],
        "order": ["forward", "backward"],
        "grow": [True, False],
        "sinusoids": [False],
        "seed": [2**32 - 1, -1],
        "learning_rate": [1, 1e-9, 0],
    }
    settings = {name: rng.choice(choices[name]) for name in rng.sample(list(choices), 3)}
    task, preset = rng.choice(["trees", "scc"]), rng.choice(["smoke", "smoke", "original"])
    try:
        done = helpers.train(task, preset, checkpoint=tmp_path / "m", steps=3, width=8, **settings)
    except ValueError as error:
        assert any(name in str(error) for name in settings.keys() & Settings.model_fields.keys())
        assert not list(tmp_path.iterdir())
    else:
        assert done.info["step"] == 3 and done.solve(done.sample(done.task.main_family, 1))


@torch.no_grad()
def test_the_curriculums_targets_are_shortest_steps_on_graphs_that_are_not_held_out():
    recipe = make_recipe("graphs", "full", layers=2)
    planner = Planner(Transformer.random(replace(recipe.config, layers=2, heads=2, width=16), 0))
    reach = {"arms": 20}
    groups = [group for step in (0, 2000, 2001) for group in pack(recipe, step, reach)]
    for group in groups:
        packed = plain_net(planner)(group.tokens, group.position_ids, group.visible())
        every, queries = dense(group, len(planner.vocab)), list(unpack(planner, group))[::5]
        problems, paths, *_ = zip(*queries, strict=True)
        apart = intervene(planner, planner.encode(problems, paths))
        for (problem, path, row, columns), alone in zip(queries, apart, strict=True):
            assert not is_held_out(problem.edges)
            targets = every[row, columns[group.skip :]][2:]
            for node, target in zip(path, targets, strict=True):
                routes = nx.all_shortest_paths(problem.graph, node, problem.goal)
                right = {f">{route[1]}" if route[1:] else "," for route in routes}
                assert {planner.vocab[token] for token in target.nonzero()} == right
            torch.testing.assert_close(packed[row, columns][-1], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("steps", [1, 2, 3, 30, None])
@pytest.mark.parametrize(("preset", "reviews"), [("full", 1), ("prosqa", 3)])
def test_each_final_stage_starts_at_its_own_rate_and_falls_evenly(steps, preset, reviews):
    recipe = make_recipe("language", preset, steps=steps)
    step = sum(stage.steps for stage in recipe.stages[:-reviews])
    assert not step or not recipe.final_at(step - 1)
    for number, review in enumerate(recipe.stages[-reviews:], 1):
        for done in range(review.steps):
            share = min(1 - done / review.steps, (step + 1) / recipe.warmup)
            assert recipe.final_at(step) == number
            assert math.isclose(recipe.rate(step), recipe.learning_rate * review.rate * share)
            step += 1


def test_a_widened_model_is_the_old_one_on_the_old_graphs(scc):
    config = make_recipe("graphs", init="scc").config
    wide = Planner(widened(plain_net(scc), scc.vocab, config))
    problems = scc.sample("scc", 8)
    old_tokens = [wide.vocab.index(token) for token in scc.vocab]
    logits = intervene(wide, wide.encode(problems))[:, old_tokens]
    torch.testing.assert_close(logits, intervene(scc, scc.encode(problems)), atol=2e-3, rtol=0)
    assert len(wide.weights()["embed.weight"].unique(dim=0)) == len(wide.vocab) == 85
    with pytest.raises(ValueError, match="at least as many nodes"):
        widened(plain_net(wide), wide.vocab, scc.config)


@pytest.mark.parametrize("fresh", [True, False])
def test_a_run_under_the_curriculum_resumes_exactly(tmp_path, monkeypatch, light, fresh):
    settings = {"layers": 3, "nodes": 12, "heads": 2, "width": 40, "device": "cpu"}
    if not fresh:
        start = helpers.train("scc", "smoke", checkpoint=tmp_path / "start", steps=1, **settings)
        settings |= {"init": start.path, "nodes": 20}
    monkeypatch.setattr("helpers.studies.depth.curriculum.PASS_MARK", 0)
    whole = helpers.train("graphs", "smoke", checkpoint=tmp_path / "whole", **settings)
    assert [entry["reach"]["arms"] for entry in whole.info["log"]] == [4, 5]
    with killed_at(6):
        helpers.train("graphs", "smoke", checkpoint=tmp_path / "cut", **settings)
    fail_at(monkeypatch, 0, interrupt)
    resumed = helpers.train("graphs", "smoke", checkpoint=tmp_path / "cut", **settings)
    assert_same_weights(resumed, whole)


def test_a_forked_process_trains_after_its_parent_has(tmp_path, light):
    def train(name):
        settings = {"layers": 2, "nodes": 6, "heads": 1, "width": 12, "steps": 1, "device": "cpu"}
        helpers.train("graphs", "smoke", checkpoint=tmp_path / name, **settings)

    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    child = multiprocessing.get_context("fork").Process(target=train, args=["child"])
    try:
        train("parent")
        child.start()
        child.join(60)
        child.kill()
    finally:
        torch.set_num_threads(usual)
    assert child.exitcode == 0 and (tmp_path / "child").exists()


def test_a_snapshot_or_a_namesake_is_not_taken_for_the_run(tmp_path):
    tiny(tmp_path / "a.safetensors", snapshot_every=4)
    helpers.load(tmp_path / "a-step-000004.safetensors").save(tmp_path / "b")
    for name, message in (("b", "step 4 of 12"), ("a", "would share its snapshots")):
        with pytest.raises(ValueError, match=message):
            tiny(tmp_path / name)


@pytest.mark.parametrize("helps", [False, True])
def test_a_run_first_says_how_it_trains_with_or_without_bf16(helps, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("helpers.running.train.bf16_helps", lambda device: helps)
    tiny(tmp_path / "m", steps=2)
    first = capsys.readouterr().out.splitlines()[0]
    assert first.startswith(f"Training: eager {'bf16' if helps else 'fp32'}")
    assert ("falling back to fp32" in first) != helps


@pytest.mark.parametrize("name", FORMATS)
def test_any_format_is_asked_the_same_queries_and_packed_as_a_planner_writes_it(scc, name):
    usual = with_small_graphs(make_recipe("scc", "smoke"))
    recipe = replace(usual, config=replace(usual.config, format=FORMATS[name]))
    planner = Planner(Transformer.random(replace(recipe.config, layers=1, width=8), 0))
    (batch,), (paper,) = pack(recipe, 9), pack(usual, 9)
    problems, paths, rows, _ = zip(*unpack(scc, paper), strict=True)
    assert batch.queries == len(problems)
    assert [t.shape for t in batch.tensors.values()] == [
        t.shape for t in pack(recipe, 10)[0].tensors.values()
    ]
    targets = dense(batch, len(planner.vocab))
    for index, (problem, path, row) in enumerate(zip(problems, paths, rows, strict=True)):
        query = batch.segments[row] == 1 + index - rows.index(row)
        own, alone = query | (batch.segments[row] == EDGES), planner.encode(problem, [path])
        assert batch.tokens[row, own].equal(alone.tokens[0])
        assert batch.position_ids[row, own].equal(alone.position_ids[0])
        # Its targets are what follows each token, from the answer's first to the ending.
        answer = [*alone.tokens[0, alone.answer + 1 :], *planner.encoder.ending]
        wanted = targets[row, query[batch.skip :]]
        assert wanted.any(1).sum() == len(answer)
        assert wanted[range(-len(answer), 0), torch.tensor(answer)].all()


@pytest.mark.parametrize("name", list(FORMATS)[:3])
def test_a_run_keeps_its_format(tmp_path, name):
    with killed_at(5):
        tiny(tmp_path / "m", format=FORMATS[name])
    for other in (None, FORMATS["step and stop"]):
        with pytest.raises(ValueError, match="other settings: format"):
            tiny(tmp_path / "m", format=other)
    done = tiny(tmp_path / "m", format=FORMATS[name])
    assert done.format == helpers.load(tmp_path / "m").format == FORMATS[name]
    assert done.solve(done.sample("deep", 1))


def test_a_wider_model_keeps_the_format_of_its_init(tmp_path):
    settings = {"format": FORMATS["step of two tokens"], "nodes": 12, "layers": 2, "steps": 1}
    first = helpers.train("scc", "smoke", checkpoint=tmp_path / "m", **SMALL | settings)
    config, problems = make_recipe("scc", init=first.path, nodes=20).config, first.sample("scc", 4)
    wide = Planner(widened(plain_net(first), first.vocab, config))
    old_tokens = [wide.vocab.index(token) for token in first.vocab]
    logits = [intervene(planner, planner.encode(problems)) for planner in (wide, first)]
    torch.testing.assert_close(logits[0][:, old_tokens], logits[1], atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="Leave out `format`"):
        helpers.train("scc", checkpoint=tmp_path / "n", init=first.path, format=helpers.Format())


def test_a_run_resumes_and_reloads_after_its_init_is_deleted(tmp_path):
    first = tiny(tmp_path / "first", steps=1, heads=2, format=FORMATS["start first"])

    def train(**settings):
        return helpers.train(
            "trees", "smoke", checkpoint=tmp_path / "m", init=first.path, device="cpu", **settings
        )

    with killed_at(5):
        train()
    first.path.unlink()
    assert train().config == train().config == first.config
    with pytest.raises(ValueError, match=r"layers \(2 there, 3 here\)"):
        train(layers=3)


@pytest.mark.parametrize("own", [True, False])
def test_a_released_run_from_a_grown_models_path_is_the_same_run(tmp_path, own):
    """It stored the path as typed, and `grow` as true. The first release had no `init_digest`."""
    init, grown = tmp_path / "grown", {"log": [{"reach": {"arms": 20, "rivals": 20}}]}
    checkpoints.save(init, checkpoints.read_stored(files.checkpoint_path("scc")).model(), grown)
    start = checkpoints.read_stored(init)
    recipe = replace(make_recipe("graphs", "smoke", init=init, grow=True), init=str(init))
    notes = {"recipe": recipe.stored(), "step": recipe.steps}
    if own:
        notes["init_digest"] = storage.init_digest(recipe)
    checkpoints.save(tmp_path / "m", start.model(), notes)
    assert helpers.train("graphs", "smoke", checkpoint=tmp_path / "m", init=init).info["step"] == 8
    with pytest.raises(ValueError, match="other settings: grow"):
        helpers.train("graphs", "smoke", checkpoint=tmp_path / "m", init=init, grow=False)


def test_an_edited_looped_model_trains_on_as_an_ordinary_one(tmp_path, light):
    edited = helpers.load("pruned", loops=1, nodes=6, edges=7)
    edited.model.blocks[1].attn.W_O.data.mul_(0.5)
    edited.save(tmp_path / "edited")
    settings = {"init": tmp_path / "edited", "nodes": 6, "edges": 7, "steps": 1, "device": "cpu"}
    further = helpers.train("graphs", "smoke", checkpoint=tmp_path / "m", **settings)
    assert further.config == edited.config and further.info["step"] == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only there are batches drawn ahead")
def test_batches_are_drawn_ahead_for_a_gpu_without_running_the_users_script_again(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import multiprocessing, torch\n"
        "from helpers.speed.acceleration import drawn_ahead\n"
        "multiprocessing.set_start_method('forkserver', force=True)\n"
        "print(list(drawn_ahead(lambda step: step**2, range(4), torch.device('cuda'))))\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "[0, 1, 4, 9]\n"
