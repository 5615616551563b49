from functools import partial
from random import Random

import networkx as nx
import pytest
import scipy.stats
import torch
from transformer_lens.patching import get_act_patch_resid_pre

import helpers
from helpers import files, stats
from helpers.analysis import measurements, pairs, patching
from helpers.analysis.engine import resampled
from helpers.analysis.interventions import intervene
from helpers.analysis.sites import HEAD_SITES, SITES, Edit, Site
from helpers.tasks.sampling import is_held_out

CLOSE = {"atol": 2e-3, "rtol": 0}


@pytest.fixture
def found(planner, family):
    return pairs.population(planner, pairs.change_edge, family, 3, lengths=[4])


def plain(planner, batch, *hooks):
    logits = planner.model.run_with_hooks(batch.tokens, fwd_hooks=list(hooks))
    return logits[range(len(batch)), batch.last]


@pytest.mark.parametrize("change, reverse", [("other goal", True), ("one edge changed", False)])
@torch.no_grad()
def test_the_map_is_transformer_lenss(trees, change, reverse):
    prompts = files.example("tree"), files.example(f"tree, {change}")
    pair = pairs.line_up(trees, [prompts])
    ours, theirs = (trees.vocab.index(f">{n}") for n in ((4, 11) if reverse else (5, 7)))

    def difference(logits):
        return logits[0, -1, ours] - logits[0, -1, theirs]

    high, low = (difference(trees.model(b.tokens)) for b in (pair.clean, pair.corrupted))
    source, base = (pair.corrupted, pair.clean) if reverse else (pair.clean, pair.corrupted)
    cache = trees.model.run_with_cache(source.tokens)[1]
    expected = get_act_patch_resid_pre(trees.model, base.tokens, cache, difference)
    result = helpers.patch(trees, *prompts, reverse=reverse)
    torch.testing.assert_close(result.effect, (expected - low) / (high - low), atol=1e-4, rtol=0)
    assert result._repr_png_().startswith(b"\x89PNG")


def test_the_fast_sweep_is_the_hooked_one_on_a_ragged_population(planner, family):
    found = [
        pairs.population(planner, change, family, 3, nodes=nodes)
        for change, nodes in ((pairs.change_goal, 16), (pairs.change_edge, 9))
    ]
    both = pairs.line_up(
        planner,
        [pair for p in found for pair in zip(p.clean.problems, p.corrupted.problems, strict=True)],
    )
    cells = torch.stack(list(patching.roles(both).values()), 1)
    assert torch.equal(cells.sum(1), both.clean.real.long())
    with planner.model.hooks(fwd_hooks=[("hook_embed", lambda x, hook: x)]):
        hooked = patching.sweep(planner, both, cells)
    torch.testing.assert_close(patching.sweep(planner, both, cells), hooked, **CLOSE)


@pytest.mark.parametrize("name", [name for name in SITES if name != "resid_mid"])
@pytest.mark.parametrize("value", ["patch", "mean", "resample", "zero"])
@torch.no_grad()
def test_every_site_matches_a_plain_hook(planner, family, name, value):
    batch, other = (planner.encode(planner.sample(family, 3, seed=s, lengths=[3])) for s in (0, 1))
    head = planner.config.heads - 1 if name in HEAD_SITES else None
    site = Site(name, 2, batch.path | batch.back(2), head)
    source = {"patch": other, "resample": resampled(batch)}.get(value, batch)
    _, cache = planner.model.run_with_cache(source.tokens, names_filter=site.hook, stop_at_layer=3)
    new = cache[site.hook]
    new = {"mean": new.mean(0).expand_as(new), "zero": 0 * new}.get(value, new)

    def hook(x, hook):
        x = x.clone()
        for row, position in site.where.nonzero().tolist():
            at = (row, head, position) if name == "pattern" else (row, position, head)
            at = at if head is not None else at[:2]
            x[at] = new[at]
        return x

    ours = intervene(planner, batch, [Edit(site, other if value == "patch" else value)])
    torch.testing.assert_close(ours, plain(planner, batch, (site.hook, hook)), **CLOSE)
    assert (ours - intervene(planner, batch)).abs().max() > 5e-3


@torch.no_grad()
def test_the_head_map_is_one_plain_hook_a_head(scc):
    found = pairs.population(scc, pairs.change_goal, "scc", 6)
    cache = scc.model.run_with_cache(found.clean.tokens)[1]
    expected = torch.empty(6, 4)
    for layer in range(6):
        for head in range(4):

            def patch(z, hook, head=head):
                z[:, :, head] = cache[hook.name][:, :, head]
                return z

            logits = plain(scc, found.corrupted, (f"blocks.{layer}.attn.hook_z", patch))
            expected[layer, head] = found.recovered(logits).sum() / found.gap.sum()
    result = helpers.patch_heads(scc, found.scored_by(scc.untrained()))  # it scores them afresh
    torch.testing.assert_close(result.effect, expected, **CLOSE)
    assert (result.table["low"] <= result.table["high"]).all() and expected.max() > 0.3
    assert result._repr_png_().startswith(b"\x89PNG")


def test_a_knockout_is_an_attention_mask(planner, found):
    batch = found.clean
    blocked = batch.path[:, :, None] & batch.back(1)[:, None]
    edits = [Edit(Site("pattern", layer, blocked), "zero") for layer in range(6)]
    masked = planner.model(
        batch.tokens, attention_mask=blocked[:, None], position_ids=batch.position_ids
    )
    torch.testing.assert_close(
        intervene(planner, batch, edits), masked[range(3), batch.last], **CLOSE
    )


@pytest.mark.parametrize("receiver", ["q", "k", "v", "mlp_out", "resid_post"])
@torch.no_grad()
def test_a_direct_path_is_patching_with_all_else_frozen(planner, found, receiver):
    sender, into = Site("z", 1, head=0), Site(receiver, 5 if receiver == "resid_post" else 2)
    clean, base = (
        planner.model.run_with_cache(b.tokens)[1] for b in (found.clean, found.corrupted)
    )
    z = base[sender.hook].clone()
    z[:, :, 0] = clean[sender.hook][:, :, 0]
    between = [Site(name, layer).hook for layer in range(1, 6) for name in ("attn_out", "mlp_out")]
    frozen = [(h, lambda x, hook, h=h: base[h]) for h in between[1:] if h != into.hook]
    with planner.model.hooks(fwd_hooks=[(sender.hook, lambda x, hook: z), *frozen]):
        received = planner.model.run_with_cache(found.corrupted.tokens)[1][into.hook]
    expected = plain(planner, found.corrupted, (into.hook, lambda x, hook: received))
    ours = intervene(planner, found.corrupted, [Edit(sender, found.clean, into=into)])
    torch.testing.assert_close(ours, expected, **CLOSE)
    assert not torch.equal(ours, plain(planner, found.corrupted))


def test_direct_paths_into_one_receiver_add_up(planner, found):
    def logits(*senders, into):
        return intervene(
            planner, found.corrupted, [Edit(s, found.clean, into=into) for s in senders]
        )

    parts, query = [Site("resid_pre", 1), Site("attn_out", 1), Site("mlp_out", 1)], Site("q", 2)
    whole = intervene(planner, found.corrupted, [Edit(query, found.clean)])
    torch.testing.assert_close(logits(*parts, into=query), whole, **CLOSE)
    with pytest.raises(ValueError, match="share one"):
        intervene(planner, found.clean, [Edit(part, "zero", into=Site("q", 2)) for part in parts])


@pytest.mark.parametrize("shape", [(128,), (3, 128), (3, 1, 128)])
def test_steering_vectors(planner, found, shape):
    site, vector = Site("resid_pre", 2), torch.linspace(-3, 3, 128)
    ours = intervene(planner, found.clean, [Edit(site, vector.expand(shape), add=True)])
    torch.testing.assert_close(
        ours, plain(planner, found.clean, (site.hook, lambda x, hook: x + vector)), **CLOSE
    )


@pytest.mark.parametrize("change", [pairs.change_goal, pairs.change_edge])
def test_pairs_differ_in_one_token_and_in_their_answer(planner, family, change):
    found = pairs.population(planner, change, family, 40)
    assert len(found) == 40 and ((found.clean.tokens != found.corrupted.tokens).sum(1) == 1).all()
    for a, b, path in zip(
        found.clean.problems, found.corrupted.problems, found.clean.paths, strict=True
    ):
        ours, theirs = (
            {r[1] for r in nx.all_shortest_paths(p.graph, path[-1], p.goal)} for p in (a, b)
        )
        assert not ours & theirs and is_held_out(a.edges) and is_held_out(b.edges)
        assert (nx.is_arborescence if family == "deep" else nx.is_strongly_connected)(b.graph)


def test_attention_that_follows_a_swapped_edge_has_not_moved(trees):
    problems, rng = trees.sample("deep", 30, lengths=range(8, 16)), Random(0)
    assert pairs.pattern_distance(trees, problems, problems).max() == 0
    backward = [helpers.Problem(p.edges[::-1], p.start, p.goal) for p in problems]
    assert pairs.pattern_distance(trees, problems, backward)[:, 1].mean() < 0.3
    swapped = pairs.swap_edges(problems[0], rng)
    assert sum(a != b for a, b in zip(swapped.edges, problems[0].edges, strict=True)) == 2


def test_edge_steps_match_networkx(planner, family):
    (p,) = planner.sample(family, 1)
    steps = measurements.edge_steps(planner.encode(p))[0]
    reach = dict(nx.all_pairs_shortest_path_length(nx.line_graph(p.graph)))
    for i, query in enumerate(p.edges):
        assert steps[3 * i, : 3 * len(p.edges) : 3].tolist() == [
            reach[k].get(query, -1) for k in p.edges
        ]


def test_unusable_pairs_are_refused_by_name(trees):
    with pytest.raises(ValueError, match="do not line up"):
        helpers.patch(trees, "0>1,0>2|1:0", "0>1,0>2,2>3|2:0")
    with pytest.raises(ValueError, match="no fork"):
        helpers.patch(trees, "0>1,1>2|1:0", "0>1,1>2|2:0")
    silent = trees.untrained()
    silent.model.unembed.weight.data.zero_()
    with pytest.raises(pairs.NoGap, match="no logit gap"):
        helpers.patch(silent, "0>1,0>2|1:0", "0>1,0>2|2:0")


def test_a_population_has_every_pair_asked_for_or_says_why_not(trees):
    long, short = (trees.sample("twin", 6, lengths=[k]) for k in (7, 5))
    change = partial(pairs.change_edge, hops=6)
    with pytest.raises(ValueError, match="Only 6 of the 18 .*in 12, its path has no edge 6 back"):
        pairs.population(trees, change, short + long + short)
    found = pairs.population(trees, change, short + long, 6)
    assert found.clean.problems == long and found.excluded.total() == 6
    with pytest.raises(ValueError, match="Only 6 of the 7"):
        pairs.population(trees, change, long, 7)
    with pytest.raises(ValueError, match="at least one problem"):
        pairs.population(trees, change, [])
    silent = trees.untrained()
    silent.weights()["unembed.weight"].zero_()
    with pytest.raises(pairs.NoGap, match="Only 0 of the 8"):
        pairs.population(silent, pairs.change_goal, "deep", 8)


@pytest.mark.parametrize("hits, n", [(0, 7), (3, 7), (7, 7), (9993, 10_000)])
def test_wilsons_interval_is_scipys(hits, n):
    expected = scipy.stats.binomtest(hits, n).proportion_ci(method="wilson")
    assert stats.proportion(hits, n)[1:3] == pytest.approx(tuple(expected))


def test_intervals_cover_the_truth_about_95_times_in_100():
    draws = torch.rand(60, 2, 50, generator=torch.Generator().manual_seed(0))
    ratios = [stats.estimate(a, per=b + 0.5) for a, b in draws]
    shares = [stats.estimate(a < 0.5) for a, _ in draws]
    for found in (ratios, shares):
        assert sum(e.low <= 0.5 <= e.high for e in found) >= 52
        assert max(e.high - e.low for e in found) < 0.3
