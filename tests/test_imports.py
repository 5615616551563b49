"""What is loaded is the model as it was, or it is refused."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
from test_loading import old_names
from tiny_models import PROBLEM, make_model, make_tokenizer, plain

import helpers
from helpers.interop import bridge
from helpers.models.transformer import Transformer
from helpers.studies.language import frozen, pretrained

CLOSE = {"atol": 1e-3, "rtol": 1e-4}
pytestmark = pytest.mark.filterwarnings("error:These weights")
at_chance = pytest.mark.filterwarnings("ignore:This model is no better")


def native(config, weights, **changes):
    """TransformerLens's own model, which is the reference."""
    settings = bridge.settings(config)
    vars(settings).update(changes)
    model = bridge.boot(settings).eval()
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    return model


@torch.no_grad()
def assert_same(planner, model):
    batch = planner.encode_prompts(planner.sample(planner.task.main_family, 2))
    expected = model(batch.tokens)
    torch.testing.assert_close(planner.run(batch), getattr(expected, "logits", expected), **CLOSE)


@at_chance
@pytest.mark.parametrize("attn_only, norm", [(True, True), (True, False), (False, False)])
def test_a_model_without_mlps_or_norms(trees, attn_only, norm, tmp_path):
    config = replace(trees.config, attn_only=attn_only, norm=norm, heads=2, layers=2)
    model = native(config, Transformer.random(config, 0).state_dict())
    weights = dict(model.state_dict())
    stated = {"activation": "gelu"} | ({} if norm else {"norm": False})
    for source in (weights, old_names(weights, 2), model):
        planner = helpers.load(source, trees.vocab, heads=2, **stated)
        assert planner.config == config
        assert_same(planner, model)
    planner.save(tmp_path / "m")
    assert_same(helpers.load(tmp_path / "m"), model)
    if not norm:  # random weights are as bad either way
        with pytest.raises(ValueError, match="norm=False"):
            helpers.load(weights, trees.vocab, heads=2)


def test_folded_norms_are_found_by_trial(own, trees):
    own.model.enable_compatibility_mode(disable_warnings=True)
    weights = {name: w for name, w in own.weights().items() if "ln" not in name}
    planner = helpers.load(weights, trees.vocab, heads=1)
    assert planner.is_plain
    assert_same(planner, own.model)
    with pytest.raises(ValueError, match="Only some"):
        helpers.load(weights | {"ln_final.weight": torch.ones(128)}, trees.vocab)


def test_no_norms_are_found_by_trial():
    """The hand-built model's norms all divide by about one number, which its weights can do."""
    built = helpers.load("handbuilt")
    _, cache = built.run_with_cache(built.encode_prompts(built.sample("deep", 1)))
    size = cache["resid_pre", 0].std(-1, correction=0).mean()
    old = built.weights()
    weights = {name: weight for name, weight in old.items() if "ln" not in name}
    readers = {"unembed": "ln_final"}
    for block in (f"blocks.{layer}" for layer in range(built.config.layers)):
        readers |= {f"{block}.attn.{name}": f"{block}.ln1" for name in "qkv"}
        readers[f"{block}.mlp.in"] = f"{block}.ln2"
    for reader, norm in readers.items():
        scaled = old[f"{reader}.weight"] * old[f"{norm}.weight"] / size
        weights[f"{reader}.weight"] = scaled - scaled.mean(1, keepdim=True)
        weights[f"{reader}.bias"] = (
            old[f"{reader}.bias"] + old[f"{reader}.weight"] @ old[f"{norm}.bias"]
        )
    planner = helpers.load(weights, built.vocab, heads=built.config.heads, activation="gelu")
    assert not planner.config.norm
    assert_same(planner, native(planner.config, weights))


def test_a_relu_model_is_not_taken_for_gelu(trees):
    """With ReLU, the neurons can be scaled at will. With GELU, that ruins the model."""
    weights = trees.weights()
    for name in weights:
        scale = 0.05 if ".mlp.in." in name else 20 if name.endswith("mlp.out.weight") else 1
        weights[name] = scale * weights[name]
    with pytest.raises(ValueError, match="activation='relu'"):
        helpers.load(weights, trees.vocab, heads=1)
    planner = helpers.load(weights, trees.vocab, heads=1, activation="relu")
    assert_same(planner, native(trees.config, weights, act_fn="relu"))
    assert not any(path.fault for path in planner.solve(trees.sample("twin", 4)))


@at_chance
def test_scales_without_biases_are_rms_norm(trees):
    model = native(trees.config, trees.weights(), normalization_type="RMS")
    assert_same(helpers.load(model.state_dict(), trees.vocab, heads=1, activation="gelu"), model)
    for norm, message in ((False, "Leave it out"), ("batch", "norm is 'batch'")):
        with pytest.raises(ValueError, match=message):
            helpers.load(model.state_dict(), trees.vocab, norm=norm)


def test_an_export_comes_back_as_a_folder_a_model_or_weights(scc, tmp_path):
    scc.export(tmp_path)
    gpt2 = plain(tmp_path)
    for planner in (
        helpers.load(tmp_path),
        helpers.load(gpt2),
        helpers.load(tmp_path / "model.safetensors", scc.vocab, "scc"),
    ):
        assert planner.config == scc.config and planner.is_plain
        assert_same(planner, gpt2)


@at_chance
def test_a_gpt2_with_its_own_defaults_loads_and_other_models_are_told_how(trees, tmp_path):
    sizes = {"vocab_size": 35, "max_position_embeddings": 64}
    gpt2 = plain(make_model(tmp_path / "gpt2", "gpt2", **sizes))
    assert_same(helpers.load(gpt2, trees.vocab), gpt2)
    assert_same(helpers.load(gpt2.transformer.state_dict(), trees.vocab, heads=4), gpt2)
    helpers.load(gpt2).export(tmp_path / "again")
    assert_same(helpers.load(tmp_path / "again"), gpt2)
    scaled = make_model(tmp_path / "scaled", "gpt2", scale_attn_weights=False, **sizes)
    for folder in (scaled, make_model(tmp_path / "llama", "llama", **sizes)):
        with pytest.raises(ValueError, match="build_bridge_from_module"):
            helpers.load(plain(folder), trees.vocab)
    words = make_model(tmp_path / "words", "gpt2")
    for source in (words, plain(words)):
        with pytest.raises(ValueError, match="task='language'"):
            helpers.load(source)


@pytest.mark.parametrize("sizes", [{"nodes": 60}, {"loops": 3}])
def test_a_resized_model_keeps_its_recipe_but_not_its_scores(sizes, tmp_path):
    stored, resized = helpers.load("graphs"), helpers.load("graphs", **sizes)
    assert not resized.is_as_stored and not resized.resized(None, None, None).is_as_stored
    resized.save(tmp_path / "m")
    again = helpers.load(tmp_path / "m")
    assert again.config == resized.config and stored.info["log"]
    assert all(again.info[key] == stored.info[key] for key in ("recipe", "log"))


def test_the_recipe_outlives_the_file_that_it_came_from(trees, tmp_path):
    trees.save(tmp_path / "first")
    planner = helpers.load(tmp_path / "first")
    (tmp_path / "first").unlink()
    planner.save(tmp_path / "second")
    assert helpers.load(tmp_path / "second").info["log"] == trees.info["log"] != []


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """As `train` writes it, with random weights."""
    folder = tmp_path_factory.mktemp("models")
    base = make_model(folder / "base", "gpt2")
    model, encoder = pretrained.fetch(base, added=[" wumpus"])
    settings = pretrained.new_settings(base, model)
    settings["trainable_token_indices"] = [len(encoder.vocab) - 1]
    weights = pretrained.adapter_weights(pretrained.adapted(model, settings))
    weights = {name: 0.05 * torch.randn_like(weight) for name, weight in weights.items()}
    config = {"task": "language", "nodes": 7, "edges": 6, "lora": settings, "added": [" wumpus"]}
    path = folder / "adapter" / "adapter_model.safetensors"
    pretrained.write_adapter(path, config, encoder.tokenizer, weights, {})
    return path.parent


@torch.no_grad()
def test_an_edit_to_an_adapters_settings_is_followed(adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "copy")
    before = helpers.load(folder)
    settings = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"lora_alpha": 64}))
    after, batch = helpers.load(folder), before.encode_prompts(PROBLEM)
    model = plain(settings["base_model_name_or_path"])
    model.resize_token_embeddings(len(before.vocab))
    expected = peft.PeftModel.from_pretrained(model, folder).eval()(batch.tokens).logits
    torch.testing.assert_close(after.run(batch), expected, **CLOSE)
    assert (before.run(batch) - expected).abs().max() > 0.1
    assert before.is_as_stored and not after.is_as_stored
    (folder / "adapter_config.json").write_text("{")
    with pytest.raises(ValueError, match="adapter_config.json"):
        helpers.load(folder)


def test_an_edit_to_an_adapters_tokenizer_is_followed(adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "copy")
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([" zumpus"])
    tokenizer.save_pretrained(folder)
    planner = helpers.load(folder)
    assert planner.vocab[-1] == " zumpus" and not planner.is_as_stored


def test_loading_an_adapter_leaves_every_seed_alone(adapter, monkeypatch):
    seeded, state = [], torch.get_rng_state()
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeded.append)
    assert helpers.load(adapter).model
    assert not seeded and torch.equal(torch.get_rng_state(), state)


@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="int8 needs AVX2")
@pytest.mark.parametrize(
    "case", ["zero row", "zero column", "equal row", "all zero", "one sample", "constant input"]
)
def test_a_frozen_product_with_parts_that_do_not_vary(case):
    torch.manual_seed(0)
    matrix, bias, x = torch.randn(32, 16), torch.randn(16), torch.randn(64, 32)
    place, value = {
        "zero row": (matrix[3], 0),
        "zero column": (matrix[:, 3], 0),
        "equal row": (matrix[3], 1),
        "all zero": (matrix, 0),
    }.get(case, (x, 2))
    place.fill_(value)
    usual = x[:1].clone() if case == "one sample" else x.clone()
    found = frozen.linear(matrix, bias, usual, int8=True)(x.requires_grad_())
    (gradient,) = torch.autograd.grad(found.sum(), x)
    for ours, exact in ((found, x @ matrix + bias), (gradient, matrix.sum(1).expand_as(x))):
        assert (ours - exact).norm() <= 0.03 * exact.norm()
