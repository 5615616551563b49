"""Every fast path equals the reference, on random graphs, sizes and edits."""

from dataclasses import replace
from random import Random

import pytest
import torch

import helpers
from helpers.analysis import pairs, patching
from helpers.analysis.interventions import activations, intervene, switch_off
from helpers.analysis.sites import HEAD_SITES, SITES, Edit, Site
from helpers.interop.reference import Reference
from helpers.models.planner import Planner
from helpers.models.transformer import Config, Transformer
from helpers.speed import fast
from helpers.studies.programs.subjects import read_subject

CLOSE = {"atol": 2e-4, "rtol": 1e-3}


@pytest.fixture(scope="module")
def both():
    """One small model with sharp attention, on the fast path and on the reference."""
    net = Transformer.random(Config("scc", 3, 2, 32, 10, 15), 0)
    with torch.no_grad():
        for weight in net.blocks.parameters():
            weight.mul_(2.5 if weight.ndim == 2 else 1).add_(0.05)
        net.unembed.bias[-10:] += 1.5  # so that it writes several steps
    quick, slow = Planner(net), Planner(net)
    slow.fast = False
    with torch.no_grad():
        assert isinstance(quick.reader(1), fast.Fast) and isinstance(slow.reader(1), Reference)
    return quick, slow


def agree(both, measure):
    ours, expected = map(measure, both)
    torch.testing.assert_close(ours, expected, **CLOSE)
    return expected


def ragged_pairs(planner, rng):
    posed = []
    for _ in range(3):
        change = rng.choice([pairs.change_goal, pairs.change_edge])
        found = pairs.population(
            planner, change, "scc", 2, seed=rng.randrange(99), nodes=rng.randint(7, 10)
        )
        posed += zip(found.clean.problems, found.corrupted.problems, strict=True)
    return pairs.line_up(planner, posed * 2)  # twice, so that every row can be resampled


def random_edit(rng, planner, batch, donor, only_query):
    generator = torch.Generator().manual_seed(rng.randrange(999))
    name, layer = rng.choice(SITES), rng.randrange(3)
    where = torch.rand(batch.real.shape, generator=generator) < 0.5
    where = where & batch.query if only_query else rng.choice([where, batch.back(1), None])
    if name == "pattern" and where is not None and rng.random() < 0.5:
        where = (
            where[:, :, None] & (torch.rand(batch.real.shape, generator=generator) < 0.5)[:, None]
        )
    site = Site(name, layer, where, rng.choice([None, 0, 1]) if name in HEAD_SITES else None)
    whole = torch.rand(site.shape(planner, batch), generator=generator)
    # At `resid_mid` an edit is exact only to rounding, which a norm magnifies in a flat vector.
    flat = whole if name == "resid_mid" else whole[0, 0].flatten()[:1]
    value = rng.choice([donor, donor, "mean", "zero", "resample", whole, flat])
    into = None
    if name in ("z", "attn_out", "mlp_out", "resid_pre") and layer < 2 and rng.random() < 0.5:
        into = Site(rng.choice(["q", "k", "v", "mlp_out", "resid_post"]), 2)
    return Edit(site, value, add=rng.random() < 0.3, into=into)


@pytest.mark.parametrize("seed", range(40))
def test_interventions(both, seed):
    rng = Random(seed)
    found = ragged_pairs(both[0], rng)
    batch, only_query = found.corrupted, seed % 2
    edits = [random_edit(rng, both[0], batch, found.clean, only_query) for _ in range(1 + seed % 3)]
    edits = list({edit.into.hook if edit.into else edit: edit for edit in edits}.values())
    agree(both, lambda planner: intervene(planner, batch, edits))
    read = rng.choice(SITES), rng.randrange(3)
    agree(both, lambda planner: activations(planner, batch, *read, at=batch.last, edits=edits))
    queries = slice(rng.choice([0, batch.goal - 4, batch.start]), None)
    agree(both, lambda planner: activations(planner, batch, "pattern", at=queries, edits=edits))
    site, at = rng.choice(["logits", "resid_post"]), batch.last - seed % 5
    agree(both, lambda planner: activations(planner, batch, site, at=at, edits=edits))


@pytest.mark.parametrize("site", SITES)
def test_patching_maps(both, site):
    rng = Random(site)
    found, reverse = ragged_pairs(both[0], rng)[:6], rng.random() < 0.5
    head, roles = 1 if site in ("k", "z") else None, patching.roles(found, depth=2)
    swept = agree(both, lambda planner: patching.sweep(planner, found, roles, site, head, reverse))
    for layer in range(3):  # and both are what one plain edit at a time gives
        source, base = (found.corrupted, found.clean) if reverse else (found.clean, found.corrupted)
        edit = Edit(Site(site, layer, roles["fork"], head), source)
        expected = found.recovered(intervene(both[1], base, [edit]))
        torch.testing.assert_close(swept[:, layer, -1], expected, **CLOSE)
    agree(both, lambda planner: patching.sweep(planner, found, [found.clean.path], site))
    if site in HEAD_SITES:
        agree(
            both, lambda planner: helpers.patch_heads(planner, found, site=site, min_gap=0).effect
        )


def test_generation(both):
    problems = [p for nodes in range(2, 11) for p in both[0].sample("scc", 7, nodes=nodes)]
    paths = both[0].solve(problems)
    assert paths == both[1].solve(problems) and len({len(path) for path in paths}) > 1
    off = switch_off(both[0], [Site("z", 0, head=1), Site("k", 1, head=0), Site("mlp_out", 2)])
    assert both[0].solve(problems, off) == both[1].solve(problems, off) != paths


def test_kept_edge_lists_follow_edited_weights_and_tokens(own):
    batch = own.encode_prompts(own.sample("twin", 4))
    intervene(own, batch)
    own.weights()["blocks.0.attn.v.weight"].mul_(0.5)
    torch.testing.assert_close(intervene(own, batch), own.run(batch)[:, -1], atol=2e-3, rtol=0)
    batch.tokens[:, :3] = batch.tokens[:, 3:6]
    torch.testing.assert_close(intervene(own, batch), own.run(batch)[:, -1], atol=2e-3, rtol=0)


@pytest.mark.parametrize("rows", [4, 250])
def test_no_more_is_kept_than_allowed(both, monkeypatch, rows):
    fast.forget()
    monkeypatch.setattr(fast, "KEPT_BYTES", 300_000)
    for seed in range(3):
        batch = both[0].encode_prompts(both[0].sample("scc", rows, seed=seed))
        agree(both, lambda planner, batch=batch: intervene(planner, batch))
    assert sum(past.nbytes for past in fast._kept.values()) <= 300_000
    assert bool(fast._kept) == (rows == 4)


def test_a_donor_whose_edge_list_ends_elsewhere(both):
    batch, donor = both[0].encode_prompts("0>1,0>2,2>3,1>4|4:0"), both[0].encode("5>6,6>7,7>8|8:5")
    edit = Edit(Site("resid_post", 1, batch.at(batch.last)), donor)
    agree(both, lambda planner: intervene(planner, batch, edit))


def test_autocast_leaves_nothing_behind(both):
    batch = both[0].encode_prompts(both[0].sample("scc", 2, seed=1234))
    with torch.autocast("cpu", torch.bfloat16):
        intervene(both[0], batch)
    agree(both, lambda planner: intervene(planner, batch))


def test_what_is_kept_is_not_shared_by_the_same_weights_with_another_activation(trees):
    nets = (
        Transformer.holding(replace(trees.config, relu=r), trees.weights()) for r in (False, True)
    )
    first, second = map(Planner, nets)
    batch = first.encode_prompts(first.sample("deep", 4))
    intervene(first, batch)  # which keeps the edge lists' keys and values
    kept = activations(second, batch, "resid_post", 5, at=batch.last)
    second.fast = False
    expected = activations(second, batch, "resid_post", 5, at=batch.last)
    torch.testing.assert_close(kept, expected, atol=1e-2, rtol=1e-3)
    assert len({read_subject(each, None, None).fingerprint for each in (first, second)}) == 2
