import json
from dataclasses import replace
from pathlib import Path

import networkx as nx
import pytest
import safetensors
import safetensors.torch
import torch

import helpers
from helpers import files
from helpers.models import checkpoints
from helpers.models.transformer import causal
from helpers.tasks.families import is_held_out
from helpers.training import acceleration as hardware
from helpers.training import loop as training
from helpers.training.optimisers import Muon
from helpers.training.packing import EDGES, pack
from helpers.training.recipes import make_recipe

SMALL = {"width": 16, "device": "cpu"}


def unpack(planner, batch):
    """Each query of a packed batch, as its problem, its path and its columns."""
    for row, (tokens, segments) in enumerate(zip(batch.tokens, batch.segments, strict=True)):
        edges = "".join(planner.vocab[token] for token in tokens[segments == EDGES])
        for segment in segments[segments > EDGES].unique():
            query = "".join(planner.vocab[token] for token in tokens[segments == segment])
            path = [int(node) for node in query.split(":")[1].split(">")]
            yield planner.check(edges + query), path, row, segments == segment


@pytest.mark.parametrize("step", [0, 10**6])
def test_a_packed_batch_gives_the_logits_of_its_queries_one_by_one(planner, step):
    recipe = replace(make_recipe(planner.config.task, "smoke"), small_graphs=0.4)
    batch = pack(recipe, step)
    packed = planner.net(batch.tokens, batch.position_ids, batch.visible())
    queries = list(unpack(planner, batch))
    assert len(queries) == batch.queries > 2 * len(batch.tokens)
    for problem, path, row, columns in queries:
        alone = planner.run(planner.encode(problem, [path]))[0, -len(path) - 2 :]
        torch.testing.assert_close(packed[row, columns], alone, atol=2e-3, rtol=0)


def test_targets_are_the_shortest_steps_on_graphs_that_are_not_held_out(planner):
    batch = pack(make_recipe(planner.config.task), 10**6)
    for problem, path, row, columns in unpack(planner, batch):
        assert not is_held_out(problem.edges)
        targets = batch.targets[row, columns[-batch.targets.shape[1] :]]
        assert not targets[:2].any()
        for node, target in zip(path, targets[2:], strict=True):
            routes = nx.all_shortest_paths(problem.graph, node, problem.goal)
            right = {f">{route[1]}" if route[1:] else "," for route in routes}
            assert {planner.vocab[token] for token in target.nonzero()} == right
            assert len(target[target > 0].unique()) == 1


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
    def faulty(recipe, step):
        return fault(pack(recipe, step)) if step == when else pack(recipe, step)

    monkeypatch.setattr(training, "pack", faulty)


def interrupt(batch):
    raise KeyboardInterrupt


@pytest.mark.parametrize("when", [2, 5, 11])
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, monkeypatch, when):
    whole = helpers.train("trees", "smoke", checkpoint=tmp_path / "whole", **SMALL)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_at(patch, when, interrupt)
        helpers.train("trees", "smoke", checkpoint=tmp_path / "cut", **SMALL)
    if when > 4:
        with pytest.raises(ValueError, match=r"seed \(0 there, 1 here\)"):
            helpers.train("trees", "smoke", checkpoint=tmp_path / "cut", seed=1, **SMALL)
        fail_at(monkeypatch, 0, interrupt)  # so that starting afresh cannot pass
    resumed = helpers.train("trees", "smoke", checkpoint=tmp_path / "cut", **SMALL)
    torch.testing.assert_close(resumed.net.state_dict(), whole.net.state_dict(), atol=0, rtol=0)


def test_nan_stops_the_run_and_keeps_the_last_good_state(tmp_path, monkeypatch):
    fail_at(monkeypatch, 6, lambda batch: batch._replace(targets=batch.targets * torch.nan))
    with pytest.raises(FloatingPointError, match="step 4 is kept"):
        helpers.train("scc", "smoke", checkpoint=tmp_path / "m.safetensors", **SMALL)
    kept = helpers.load(tmp_path / "m.state.safetensors")
    assert kept.info["step"] == 4 and all(w.isfinite().all() for w in kept.net.parameters())
    assert not (tmp_path / "m.safetensors").exists()


def test_a_snapshot_during_growth_is_the_model_of_that_moment(tmp_path):
    helpers.train(
        "trees", "smoke", checkpoint=tmp_path / "m.safetensors", snapshot_every=3, **SMALL
    )
    assert len(list(tmp_path.glob("m-step-*"))) == 4
    early = helpers.load(tmp_path / "m-step-000003.safetensors")
    batch = early.encode(early.sample("deep", 2))
    everything = early.run(batch)
    early.net.in_use = make_recipe("trees", "smoke").stages[0].layers
    in_use = early.net(batch.tokens, batch.position_ids, causal(batch.real))
    torch.testing.assert_close(everything[batch.real], in_use[batch.real])


def test_training_on_from_a_checkpoint(tmp_path, trees):
    further = helpers.train("trees", "smoke", checkpoint=tmp_path / "m", init="trees", steps=2)
    moved = (further.net.embed.weight - trees.net.embed.weight).abs().max()
    assert 0 < moved < 1e-3


def test_a_shipped_checkpoint_is_not_overwritten(trees):
    before = files.sha256(trees.path)
    with pytest.raises(ValueError, match="overwrite=True"):
        helpers.train("trees", "smoke", checkpoint="trees")
    assert files.sha256(trees.path) == before


def test_without_a_compiler_training_falls_back_and_says_so(trees, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_: 1 / 0)
    batch = pack(make_recipe("trees", "smoke"), 0)
    backprop = hardware.Backprop(trees.untrained().net, False, batch, speed_up=True)
    assert "falling back to eager fp32" in capsys.readouterr().out
    assert backprop(batch).isfinite()


def test_damaged_foreign_and_newer_files_are_refused(tmp_path, trees):
    weights, path = safetensors.torch.load_file(trees.path), tmp_path / "m.safetensors"
    assert weights.keys() == trees.model.state_dict().keys()
    with safetensors.safe_open(trees.path, "pt") as file:
        metadata = file.metadata()
    for content, message in (
        (trees.path.read_bytes()[:-9], "truncated"),
        (safetensors.torch.save(weights), "not a planning-circuits checkpoint"),
        (safetensors.torch.save(weights, metadata | {"format_version": "2"}), "upgrade"),
        (safetensors.torch.save({}, metadata), "damaged"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            helpers.load(path)


def test_a_version_1_training_state_resumes(tmp_path):
    """The fixture is never regenerated: it stands for what users have stored."""
    stored = Path(__file__).with_name("version-1.state.safetensors")
    _, info, optimiser = checkpoints.read(stored)
    assert info["step"] == 8 and optimiser
    (tmp_path / "m.state.safetensors").write_bytes(stored.read_bytes())
    done = helpers.train("trees", "smoke", checkpoint=tmp_path / "m.safetensors", layers=2, width=8)
    assert json.dumps(done.info["log"][:2]) == json.dumps(info["log"]) and done.info["step"] == 12
