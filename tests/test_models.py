"""`planner.model` is the only truth: however it is changed, everything else follows."""

import copy
import pickle
from statistics import fmean

import pytest
import torch
from transformer_lens.patching import get_act_patch_resid_pre

import helpers
from helpers.analysis import evaluation, pairs, patching
from helpers.analysis.interventions import Edit, Site, activations, intervene

Q, OTHER = "0>1,1>2,2>3,0>4,4>5,5>6|3:0", "0>1,1>2,2>3,0>4,4>5,5>6|6:0"
CLOSE = {"atol": 2e-3, "rtol": 0}
TWINS = helpers.sample("twin", 6)


def right(planner):
    """The share of paths."""
    return fmean(p.is_shortest(path) for p, path in zip(TWINS, planner.solve(TWINS), strict=True))


def zero_in_place(model):
    model.blocks[3].attn.W_O.data.zero_()


def fold_then_zero(model):
    model.enable_compatibility_mode(disable_warnings=True)
    zero_in_place(model)


def assign_data(model):
    model.blocks[3].attn.o.weight.data = torch.zeros(128, 128)


def replace_parameter(model):
    model.blocks[3].attn.o.original_component.weight = torch.nn.Parameter(torch.zeros(128, 128))


def torch_hook(model):
    model.blocks[3].attn.register_forward_hook(lambda _, args, out: (0 * out[0], *out[1:]))


def lens_hook(model):
    model.add_hook("blocks.3.hook_attn_out", lambda x, hook: 0 * x)


def cast_then_zero(model):
    zero_in_place(model.double())


def replace_forward(model):
    model.blocks[3].attn.o.original_component.forward = lambda x: 0 * x


def replace_activation(model):
    for block in model.blocks:
        block.mlp.original_component.act = torch.tanh


def hook_the_wrapped_model(model):
    model.original_model.register_forward_hook(lambda _, args, logits: -logits)


def swap_layers(model):
    layers = model.original_model.layers
    layers[0], layers[3] = layers[3], layers[0]


def rescale_attention(model):
    model.blocks[3].attn.original_component.scale = 1e9


def block_attention(model):
    model.blocks[3].attn.original_component.causal_mask[:, :45] = True


@pytest.mark.parametrize(
    "change",
    [
        zero_in_place,
        fold_then_zero,
        assign_data,
        replace_parameter,
        torch_hook,
        lens_hook,
        cast_then_zero,
        replace_forward,
        replace_activation,
        hook_the_wrapped_model,
        swap_layers,
        rescale_attention,
        block_attention,
    ],
)
@torch.no_grad()
def test_every_tool_follows_a_change_to_a_copy_of_the_model(trees, change):
    batch = trees.encode_prompts(TWINS)
    assert trees.model and trees.is_plain
    intact = intervene(trees, batch)  # also leaves the edge lists' keys and values in memory
    changed = copy.deepcopy(trees)
    assert changed.is_plain
    change(changed.model)

    logits, cache = changed.model.run_with_cache(batch.tokens)
    expected = logits[:, -1].float()
    assert (expected - intact).abs().max() > 1
    torch.testing.assert_close(intervene(changed, batch), expected, **CLOSE)
    torch.testing.assert_close(intervene(changed, batch), expected, **CLOSE)
    patterns = activations(changed, batch, "pattern", 5)
    torch.testing.assert_close(patterns, cache["pattern", 5].float(), **CLOSE)
    stream = activations(changed, batch, "resid_post", 5, at=batch.last)
    torch.testing.assert_close(stream, cache["resid_post", 5][:, -1].float(), atol=1e-2, rtol=1e-3)
    assert right(changed) <= 0.5
    assert right(trees) == 1


def test_a_global_torch_hook_is_followed(own):
    def silence(module, args, output):
        return 0 * output if isinstance(module, torch.nn.LayerNorm) and output.ndim == 3 else None

    with torch.nn.modules.module.register_module_forward_hook(silence):
        assert not own.is_plain
    assert own.is_plain


def test_running_the_model_leaves_it_plain(own):
    batch = own.encode(Q)
    own.run_with_cache(batch)
    own.run(batch, [("hook_embed", lambda x, hook: x)])
    own.model.run_with_hooks(batch.tokens, fwd_hooks=[("blocks.0.attn.hook_z", lambda x, hook: x)])
    assert own.is_plain and own.is_as_stored


def test_resetting_the_hooks_makes_it_plain_again(own, tmp_path):
    lens_hook(own.model)
    assert not own.is_plain
    own.model.reset_hooks()
    assert own.is_plain
    own.save(tmp_path / "m")
    assert helpers.load(tmp_path / "m").info["recipe"] == own.info["recipe"] is not None


def test_another_model_can_be_put_in(own, scc):
    own.model = own.untrained().model
    assert right(own) == 0 and not own.is_as_stored
    own.model = helpers.load("trees").model
    assert right(own) == 1
    with pytest.raises(ValueError, match="helpers.load"):
        helpers.load("scc").model = own.model
    with pytest.raises(ValueError, match="helpers.load"):
        own.model = scc.model  # it is large enough, but its goal stands elsewhere
    with pytest.raises(ValueError, match="TransformerBridge"):
        own.model = torch.nn.Linear(1, 1)


def test_attention_measures_see_hooks(own):
    problems = own.sample("deep", 4)
    backward = [helpers.Problem(p.edges[::-1], p.start, p.goal) for p in problems]
    assert pairs.pattern_distance(own, problems, backward).max() > 0.1
    own.model.add_hook(lambda name: name.endswith("attn.hook_q"), lambda x, hook: 0 * x)
    assert pairs.pattern_distance(own, problems, backward).max() < 1e-6


def test_a_direct_path_from_itself_changes_nothing_after_folding(own):
    own.model.enable_compatibility_mode(disable_warnings=True)
    batch = own.encode(TWINS)
    edit = Edit(Site("z", 1), batch, into=Site("v", 2))
    torch.testing.assert_close(intervene(own, batch, [edit]), intervene(own, batch), **CLOSE)


@pytest.mark.parametrize("dtype, within", [(torch.float64, 1e-3), (torch.bfloat16, 0.1)])
def test_a_cast_model_gives_the_fp32_result(own, trees, dtype, within):
    own.model.to(dtype)
    ours, expected = (helpers.patch(p, Q, OTHER, site="z").effect for p in (own, trees))
    torch.testing.assert_close(ours, expected, atol=within, rtol=0)
    assert helpers.explore(own, Q).view.summary().startswith("Model's path (right)")
    assert right(pickle.loads(pickle.dumps(own))) == 1


def test_a_stored_evaluation_is_not_given_for_a_changed_model(own):
    zero_in_place(own.model)
    counts = evaluation.stored_evaluation(own, 4)
    assert counts["right"].sum() < 0.5 * counts["n"].sum()


@torch.no_grad()
def test_bare_tokens_work_at_every_size(planner, family):
    sizes = [planner.sample(family, 3, nodes=nodes) for nodes in (2, 7, 16)]
    for problems in (*sizes, sum(sizes, [])):
        batch = planner.encode(problems)
        bare, expected = planner.model(batch.tokens), planner.run(batch)
        torch.testing.assert_close(bare[batch.real], expected[batch.real], **CLOSE)


def test_transformer_lens_generates_on_a_small_graph(trees):
    tokens = trees.encode_prompts(Q).tokens
    written = trees.model.generate(tokens, 4, do_sample=False, stop_at_eos=False, verbose=False)
    assert [trees.vocab[token] for token in written[0, -4:]] == [">1", ">2", ">3", ","]


@torch.no_grad()
def test_transformer_lens_patches_a_small_graph_as_we_do(trees):
    pair = pairs.line_up(trees, [(Q, OTHER)]).fixed()
    cache = trees.model.run_with_cache(pair.clean.tokens)[1]
    theirs = get_act_patch_resid_pre(
        trees.model,
        pair.corrupted.tokens,
        cache,
        lambda logits: (pair.recovered(logits[:, -1]) / pair.gap)[0],
    )
    torch.testing.assert_close(helpers.patch(trees, Q, OTHER).effect, theirs, **CLOSE)


def test_a_planner_is_pickled_with_its_edits_or_not_at_all(own):
    assert own.model and right(pickle.loads(pickle.dumps(own))) == 1
    fold_then_zero(own.model)
    assert pickle.loads(pickle.dumps(own)).solve(TWINS) == own.solve(TWINS)
    lens_hook(own.model)
    with pytest.raises(ValueError, match="hooks"):
        pickle.dumps(own)


def test_gradients_can_be_taken_through_a_run(own):
    batch = own.encode_prompts(Q)
    _, cache = own.run_with_cache(batch, incl_bwd=True, return_type="loss")
    assert cache["blocks.1.attn.hook_z_grad"].abs().max() > 0
    assert not own.run(batch).requires_grad and own.run(batch, grad=True).requires_grad

    def logit(push, grad=False):
        edit = Edit(Site("resid_pre", 2, batch.path), push * torch.linspace(-1, 1, 128), add=True)
        return intervene(own, batch, [edit], grad=grad)[0, own.vocab.index(">1")]

    push = torch.tensor(0.0, requires_grad=True)
    logit(push, grad=True).backward()
    slope = (logit(0.01) - logit(-0.01)) / 0.02
    assert float(push.grad) == pytest.approx(float(slope), rel=0.05, abs=0.01)


@pytest.mark.parametrize("fast", [True, False])
def test_a_nan_weight_gives_no_answer(own, fast):
    own.fast = fast
    own.model.blocks[0].attn.W_O.data[0, 0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        own.solve(Q)


def test_a_stored_evaluation_is_not_filed_under_a_replaced_file(own, tmp_path):
    own.save(tmp_path / "m")
    earlier = helpers.load(tmp_path / "m")
    own.untrained().save(tmp_path / "m")
    evaluation.stored_evaluation(earlier, 2)
    assert evaluation.stored_evaluation(helpers.load(tmp_path / "m"), 2)["right"].sum() == 0


def test_patching_nothing_recovers_nothing_after_a_change(own):
    found = pairs.population(own, pairs.change_goal, "twin", 4)
    zero_in_place(own.model)
    assert patching.sweep(own, found, [found.clean.real & False]).abs().max() < 1e-4


@pytest.mark.parametrize("change", [zero_in_place, lens_hook, rescale_attention])
def test_effects_are_on_the_scale_of_the_model_that_gave_them(own, change):
    """Patching the goal before layer 0 gives the clean run, so its effect is 1 in any model."""
    found, other = pairs.population(own, pairs.change_goal, TWINS), copy.deepcopy(own)
    goal, gap = found.clean.back(0), found.gap
    before = patching.sweep(own, found, [goal])
    change(other.model)
    of_a_copy = patching.sweep(other, found, [goal])
    change(own.model)
    after = patching.sweep(own, found, [goal])
    patched = intervene(own, found.corrupted, Edit(Site("resid_pre", 0, goal), found.clean))
    assert found.gap.abs().mean() < 0.8 * gap.mean()
    columns = [swept[:, 0, 0] for swept in (before, of_a_copy, after)]
    for values in (*columns, columns[-1].clone(), found.recovered(patched)):
        assert found.effect(values).value == pytest.approx(1, abs=1e-3)


def test_padding_is_no_part_of_a_loss(trees):
    batch = trees.encode([trees.sample("deep", 1, lengths=[k])[0] for k in (2, 12)])
    loss, _ = trees.run_with_cache(batch, return_type="loss")
    logits, targets = trees.run(batch)[:, :-1], batch.real[:, 1:]
    expected = torch.nn.functional.cross_entropy(logits[targets], batch.tokens[:, 1:][targets])
    assert float(loss) == pytest.approx(float(expected), abs=1e-3)


def test_a_batch_of_another_model_is_refused(trees, scc):
    with pytest.raises(ValueError, match="Make it again"):
        intervene(scc, trees.encode(Q))


def test_building_the_model_leaves_the_users_seed_alone(own):
    torch.manual_seed(0)
    expected = torch.rand(1)
    torch.manual_seed(0)
    assert helpers.load("trees").model and torch.rand(1) == expected
