"""The sites inside a block, the maps' metrics and scale, and models without MLPs or norms."""

import copy

import pytest
import torch
from torch.nn.functional import kl_div

import helpers
from helpers.analysis import pairs, patching
from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.analysis.sites import SITES
from helpers.inputs.recipes import make_recipe

CLOSE = {"atol": 3e-3, "rtol": 1e-3}
CLEAN, CORRUPTED = "0>1,1>2,0>3,3>4|2:0", "0>1,1>2,0>3,3>4|4:0"


@pytest.fixture(params=[True, False], ids=["fast", "plain"])
def either(own, request):
    own.fast = request.param
    return own


@torch.no_grad()
def test_an_edit_at_resid_mid_reaches_the_mlp_and_every_later_layer(either):
    batch, other = either.encode_prompts(CLEAN), either.encode_prompts(CORRUPTED)
    _, ours = either.model.run_with_cache(batch.tokens)
    _, theirs = either.model.run_with_cache(other.tokens)
    torch.testing.assert_close(
        activations(either, batch, "resid_mid", 2), ours["resid_mid", 2], **CLOSE
    )

    def hook(stream, hook):  # an MLP acts on each token alone, so this is the same patch
        stream[:, -1] = theirs[hook.name][:, -1]

    expected = either.model.run_with_hooks(
        batch.tokens, fwd_hooks=[("blocks.2.hook_resid_post", hook)]
    )
    patched = intervene(either, batch, Edit(Site("resid_mid", 2, batch.at(batch.last)), other))
    torch.testing.assert_close(patched, expected[:, -1], **CLOSE)
    assert patched.argmax() != intervene(either, batch).argmax()


@torch.no_grad()
def test_zeroing_neurons_is_zeroing_their_weights(either):
    batch, chosen = either.encode_prompts(CLEAN), range(0, 512, 2)
    ablated = intervene(either, batch, Edit(Site("neurons", 5, neuron=chosen), "zero"))
    assert (ablated - intervene(either, batch)).abs().max() > 0.1
    either.weights()["blocks.5.mlp.out.weight"][:, chosen] = 0
    torch.testing.assert_close(ablated, intervene(either, batch), **CLOSE)


def test_neurons_that_write_nothing_can_still_be_read():
    planner = helpers.load("handbuilt")
    batch = planner.encode_prompts(CLEAN)
    theirs = torch.stack([planner.run_with_cache(batch)[1]["post", n] for n in range(6)], 1)
    torch.testing.assert_close(activations(planner, batch, "neurons"), theirs, **CLOSE)


@pytest.mark.parametrize(
    "site, message",
    [
        (Site("neurons", 0, neuron=512), "from 0 to 511"),
        (Site("mlp_out", 0, neuron=1), "site for single neurons"),
        (Site("neurons", 0, head=0), "site for a single head"),
    ],
)
def test_a_neuron_that_is_not_there_is_refused(trees, site, message):
    with pytest.raises(ValueError, match=message):
        intervene(trees, trees.encode_prompts(CLEAN), Edit(site, "zero"))


BY_HAND = {
    "log_prob": lambda logits, clean, right: logits.log_softmax(-1)[right],
    "prob": lambda logits, clean, right: logits.softmax(-1)[right],
    "kl": lambda logits, clean, right: (
        -kl_div(logits.log_softmax(-1), clean.softmax(-1), reduction="sum")
    ),
    (lambda logits, fork: logits[:, 7]): lambda logits, clean, right: logits[7],
}


@pytest.mark.parametrize("metric", BY_HAND)
def test_a_metric_scores_the_patched_logits_on_its_own_scale(either, metric):
    found = pairs.population(either, pairs.change_goal, "twin", 6)
    where = found.clean.path
    patched = intervene(either, found.corrupted, Edit(Site("mlp_out", 5, where), found.clean))

    def score(logits):
        rows = zip(logits, found.logits[:, 0], found.steps[:, 0], strict=True)
        return torch.stack([BY_HAND[metric](*row) for row in rows])

    floor = score(found.logits[:, 1])
    recovered, gap = score(patched) - floor, score(found.logits[:, 0]) - floor
    swept = patching.sweep(either, found, [where], "mlp_out", metric=metric)
    torch.testing.assert_close(swept[:, 5, 0], recovered, **CLOSE)
    for rows in (slice(None), [4, 0, 2]):
        expected = (recovered * gap.sign())[rows].sum() / gap[rows].abs().sum()
        assert found[rows].effect(1 * swept[rows, 5, 0]).value == pytest.approx(
            float(expected), abs=1e-3
        )


@pytest.mark.parametrize("metric", BY_HAND)
def test_patching_the_last_stream_has_an_effect_of_one_by_every_metric(trees, metric):
    whole = helpers.patch(trees, CLEAN, CORRUPTED, site="resid_post", metric=metric)
    assert whole.effect[-1, -1] == pytest.approx(1, abs=1e-3)


def test_a_sweep_keeps_its_scale_when_it_is_copied_and_refuses_other_pairs(trees, tmp_path):
    found, others = (pairs.population(trees, pairs.change_goal, "twin", 4, seed=s) for s in (0, 1))
    swept = patching.sweep(trees, found, patching.roles(found), metric="prob")
    for same in (copy.deepcopy(swept), swept.clone()):
        assert found.effect(same[:, 5, -1]) == found.effect(swept[:, 5, -1])
    torch.save(swept, tmp_path / "swept.pt")
    saved = torch.load(tmp_path / "swept.pt")[:, 5, -1]
    assert found.effect(saved, metric="prob").value == pytest.approx(
        found.effect(swept[:, 5, -1]).value, abs=1e-4
    )
    assert f"{swept[0, 5, -1]:.2f}" == f"{float(saved[0]):.2f}"
    with pytest.raises(ValueError, match="other pairs"):
        others.effect(swept[:, 5, -1])


@pytest.mark.parametrize(
    "metric, message",
    [
        ("loss", "Unknown metric"),
        (lambda logits: 0, "takes"),
        (lambda logits, fork: logits.mean(), "each row"),
    ],
)
def test_a_metric_that_cannot_score_a_row_is_refused(trees, metric, message):
    with pytest.raises(ValueError, match=message):
        helpers.patch(trees, CLEAN, CORRUPTED, metric=metric)


def test_no_map_gives_shares_of_an_effect_that_is_not_there(trees):
    blank = trees.untrained()
    found = pairs.population(blank, pairs.change_goal, "deep", 20)
    swept = patching.sweep(blank, found, patching.roles(found))
    for measure in (
        lambda **keys: helpers.patch(blank, CLEAN, CORRUPTED, **keys),
        lambda **keys: helpers.patch_heads(blank, found, **keys),
        lambda **keys: found.effect(swept[:, 0, 0], **keys),
    ):
        with pytest.raises(ValueError, match="no effect to explain"):
            measure()
        measure(min_gap=0)


def test_every_map_shows_its_gap(trees):
    pair = pairs.line_up(trees, [(CLEAN, CORRUPTED)])
    for result in (helpers.patch(trees, CLEAN, CORRUPTED), helpers.patch_heads(trees, pair)):
        assert result.gap == pytest.approx(float(pair.gap), abs=1e-2)
        assert any(f"{result.gap:.1f} logits" in ax.get_title() for ax in result.figure().axes)


@pytest.mark.parametrize("attn_only, norm", [(True, True), (False, False), (True, False)])
def test_a_model_without_mlps_or_norms_trains_saves_loads_and_patches(tmp_path, attn_only, norm):
    sizes = {"layers": 2, "width": 16, "attn_only": attn_only, "norm": norm}
    helpers.train("trees", "smoke", checkpoint=tmp_path / "m", device="cpu", **sizes).save(
        tmp_path / "n"
    )
    quick, plain = helpers.load(tmp_path / "n"), helpers.load(tmp_path / "n")
    plain.fast, names = False, str(list(quick.weights()))
    assert (".mlp." not in names, "ln" in names) == (attn_only, norm)
    assert make_recipe("trees", init=tmp_path / "n").config == quick.config
    pair = pairs.line_up(quick, [(CLEAN, CORRUPTED)])
    for site in SITES:
        if attn_only and site in ("mlp_out", "neurons"):
            with pytest.raises(ValueError, match="attention-only"):
                helpers.patch(quick, CLEAN, CORRUPTED, site=site)
            continue
        ours, theirs = (patching.sweep(p, pair, [pair.clean.query], site) for p in (quick, plain))
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)
    edit = Edit(Site("attn_out", 0), "zero", into=Site("q", 1))
    torch.testing.assert_close(*(intervene(p, pair.clean, edit) for p in (quick, plain)), **CLOSE)
    assert quick.solve(CLEAN) == plain.solve(CLEAN) and quick.is_plain


def test_solving_with_a_hook_runs_a_finished_row_no_more(trees):
    long = trees.sample("deep", 1, lengths=[12])
    problems, rows_run = [*long, *trees.sample("deep", 5, lengths=[1])], []
    hook = "blocks.0.hook_resid_pre", lambda stream, hook: rows_run.append(len(stream))
    assert trees.solve(problems, [hook]) == [problem.path for problem in problems]
    assert sum(rows_run) == sum(len(problem.path) for problem in problems)


def test_a_map_names_its_metric_in_full(trees):
    *_, bar = helpers.patch(trees, CLEAN, CORRUPTED).figure().axes
    assert "logit difference" in bar.get_ylabel()
