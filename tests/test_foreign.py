"""Other people's models and adapters give their library's own numbers, or a refusal."""

import copy
import pickle
from functools import cache
from pathlib import Path

import pandas as pd
import peft
import pytest
import torch
import transformers
from tiny_models import (
    END,
    GROUPED,
    OTHER,
    PROBLEM,
    TEXT,
    decisive,
    make_config,
    make_model,
    make_tokenizer,
    plain,
    save_model,
)
from tokenizers import normalizers, processors
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge

import helpers
from helpers.analysis import pairs
from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.analysis.sites import SITES
from helpers.studies.circuits import finder as circuits
from helpers.studies.circuits.gates import Gated

SHORT = helpers.Problem([("cat", "dog")], "cat", "dog")
WORKING = ["gpt2", "gpt_neox", "llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"]
OTHERS = ["opt", "gpt_neo", "falcon", "olmo2", "gpt_oss", "bloom", "mpt", "gemma3"]
REFUSED = {  # by model, the sites that cannot be edited
    "opt": ["neurons", "pattern"],
    "gpt_neo": ["pattern"],
    "gpt_neox": ["resid_mid"],
    "falcon": ["resid_mid"],
    "gpt_oss": ["neurons"],
}
ONE_EDGE = pd.DataFrame([{"layer": 0, "head": 0, "query": "fork", "key": "goal"}])


def multimodal_gemma():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 4, "patch_size": 2}
    text = make_config("gemma3_text")
    return transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @cache
    def of_kind(kind):
        config = multimodal_gemma() if kind == "gemma3" else make_config(kind)
        return save_model(tmp_path_factory.mktemp(kind), config)

    return of_kind


@pytest.fixture(scope="module")
def loaded(folder):
    return cache(lambda kind: helpers.load(folder(kind), task="language"))


@torch.no_grad()
def assert_logits_are_those_of(model, planner, problems=(PROBLEM, SHORT)):
    """Ours come from one padded batch, and the library's from each prompt alone."""
    batch = planner.encode_prompts(problems)
    rows = [tokens[real][None] for tokens, real in zip(batch.tokens, batch.real, strict=True)]
    theirs = torch.cat([model(input_ids=row).logits[:, -1] for row in rows])
    assert_same(intervene(planner, batch), theirs)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


# Loading.


@pytest.mark.parametrize("kind", WORKING + OTHERS)
def test_logits_are_the_librarys(loaded, folder, kind):
    assert_logits_are_those_of(plain(folder(kind)), loaded(kind))


@pytest.mark.parametrize(
    ("settings", "is_fast"),
    [
        ({"scale_attn_weights": False}, True),
        ({"scale_attn_by_inverse_layer_idx": True}, True),
        ({"activation_function": "gelu"}, False),
        ({"layer_norm_epsilon": 1e-3}, False),
    ],
)
def test_a_gpt2_has_the_fast_path_only_if_that_gives_its_logits(tmp_path, settings, is_fast):
    planner = helpers.load(make_model(tmp_path, "gpt2", **settings), task="language")
    assert planner.is_plain == is_fast
    assert_logits_are_those_of(plain(tmp_path), planner)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("ctrl", {"dff": 8}, "CTRLLMHeadModel"),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}, "other logits"),
    ],
)
def test_what_transformerlens_runs_wrongly_or_not_at_all_is_refused(
    tmp_path, kind, settings, message
):
    with pytest.raises(ValueError, match=message):
        helpers.load(make_model(tmp_path, kind, **settings), task="language")


def test_a_model_with_no_output_layer_is_not_given_a_random_one(tmp_path):
    transformers.AutoModel.from_config(make_config("llama")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no lm_head.weight"):
        helpers.load(tmp_path, task="language")


def test_a_loaded_model_no_longer_depends_on_its_file(folder, tmp_path):
    planner = helpers.load(make_model(tmp_path, "llama"), task="language")
    with (file := tmp_path / "model.safetensors").open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert_logits_are_those_of(plain(folder("llama")), planner)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "opt"])
@torch.no_grad()
def test_the_model_takes_text_and_the_planner_pickles(loaded, folder, kind):
    planner, model = loaded(kind), plain(folder(kind))
    tokens = torch.tensor([make_tokenizer().encode(END + TEXT)])  # as TransformerLens starts it
    assert_same(planner.model(TEXT), model(tokens).logits)
    planner.run_with_cache(planner.encode(PROBLEM))
    assert_logits_are_those_of(model, pickle.loads(pickle.dumps(planner)))
    with (
        planner.model.hooks(fwd_hooks=[("blocks.0.hook_resid_pre", lambda x, hook: x)]),
        pytest.raises(ValueError, match="hooks"),
    ):
        pickle.dumps(planner)


@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "opt", "mpt"])
def test_padding_is_harmless_in_fp64(loaded, folder, kind):
    planner = copy.deepcopy(loaded(kind))
    planner.model.double()
    assert_logits_are_those_of(plain(folder(kind)), planner)


# Tokenizers.


@pytest.mark.parametrize("adds_one", [False, True])
def test_a_prompt_has_a_start_token_only_if_its_tokenizer_adds_one(tmp_path, adds_one):
    tokenizer = make_tokenizer()
    if adds_one:
        start = processors.TemplateProcessing(f"{END} $A", special_tokens=[(END, 0)])
        tokenizer.backend_tokenizer.post_processor = start
    planner = helpers.load(save_model(tmp_path, make_config("gpt2"), tokenizer), task="language")
    tokens = planner.encode_prompts(PROBLEM).tokens[0].tolist()
    assert tokens == tokenizer.encode(TEXT) and (tokens[0] == 0) == adds_one


@pytest.mark.parametrize("normaliser", [normalizers.NFC(), normalizers.Lowercase()])
def test_a_label_that_the_tokenizer_normalises_comes_back_as_the_users(tmp_path, normaliser):
    tokenizer, label = make_tokenizer(), "Cafe\u0301"
    tokenizer.backend_tokenizer.normalizer = normaliser
    planner = helpers.load(save_model(tmp_path, make_config("gpt2"), tokenizer), task="language")
    problem = helpers.Problem([("cat", label), ("cat", "dog")], "cat", label)
    assert planner.encoder.read(problem, tokenizer.encode(f" {label}, done")) == ["cat", label]


# Adapters.


def lora(**settings):
    return peft.LoraConfig(**{"target_modules": "all-linear"} | settings)


def tuned(folder, settings, tokens=None):
    """With every trainable weight moved, as training would."""
    model = plain(folder)
    torch.manual_seed(0)
    model.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(model, settings).eval()
    for weight in model.parameters():
        weight.data += 0.1 * weight.requires_grad * torch.randn_like(weight)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")  # peft's advice on these settings
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", lora()),
        ("gpt2", lora(target_modules=["wte", "c_attn"])),
        ("gpt2", lora(target_modules=["lm_head"])),
        ("gpt2", lora(use_dora=True)),
        ("gpt2", lora(modules_to_save=["wte", "ln_f"])),
        ("gpt2", lora(trainable_token_indices=list(range(250, 400)))),
        ("gpt2", peft.IA3Config()),
        ("gemma", lora(target_modules=["embed_tokens", "v_proj"])),
        ("llama", lora(modules_to_save=["lm_head"], use_dora=True, task_type="CAUSAL_LM")),
    ],
)
def test_an_adapter_has_pefts_logits(folder, tmp_path, kind, settings):
    model = tuned(folder(kind), settings)
    model.save_pretrained(tmp_path)
    assert_logits_are_those_of(model, helpers.load(tmp_path, task="language"))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_brings_its_own_tokens(folder, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([" wumpus"])
    model = tuned(folder("gpt2"), lora(), len(tokenizer))
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    planner = helpers.load(tmp_path, task="language")
    problem = helpers.Problem([("cat", "wumpus")], "cat", "wumpus")
    assert len(tokenizer) - 1 in planner.encode(problem).tokens
    assert_logits_are_those_of(model, planner, [problem])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "prompt tuning"),
        (peft.PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "prefix tuning"),
        (lora(alora_invocation_tokens=[5], task_type="CAUSAL_LM"), "aLoRA"),
    ],
)
def test_an_adapter_that_is_no_change_of_weights_is_refused(folder, tmp_path, settings, message):
    tuned(folder("llama"), settings).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        helpers.load(tmp_path, task="language")


def test_an_adapter_whose_file_lacks_weights_is_refused(folder, tmp_path):
    tuned(folder("llama"), lora(target_modules=["q_proj"])).save_pretrained(tmp_path)
    config = Path(tmp_path, "adapter_config.json")
    config.write_text(config.read_text().replace("q_proj", "v_proj"))
    with pytest.raises(ValueError, match="missing adapter keys"):
        helpers.load(tmp_path, task="language")


# Interventions.


@pytest.mark.parametrize("kind", WORKING[1:] + OTHERS)
def test_each_site_is_patched_faithfully_or_refused(loaded, kind):
    planner, refused = loaded(kind), []
    batch = planner.encode_prompts([PROBLEM, SHORT])
    logits = intervene(planner, batch)
    for name in SITES:
        try:
            assert_same(intervene(planner, batch, Edit(Site(name, 1), batch)), logits)
        except ValueError as error:
            assert f"{Site(name, 1).hook} cannot be" in str(error)
            refused.append(name)
        else:
            ablated = intervene(planner, batch, Edit(Site(name, 1), "zero"))
            assert (ablated - logits).abs().max() > 1e-3, name
    assert refused == REFUSED.get(kind, [])


@pytest.mark.parametrize("kind", ["gpt_neox", "qwen3", "gemma2", "gpt_oss", "bloom"])
def test_the_finders_gates_span_the_two_runs(loaded, kind):
    pair = pairs.line_up(loaded(kind), [(PROBLEM, OTHER)])
    gated = Gated(loaded(kind), pair)
    assert_same(gated.recovered(torch.ones(gated.shape)), pair.gap)
    assert_same(gated.recovered(torch.zeros(gated.shape)), torch.zeros(1))


def test_a_pattern_that_cannot_be_edited_can_be_read_but_gives_no_circuit(loaded, folder):
    planner = decisive(loaded("opt"))
    pair = pairs.line_up(planner, [(PROBLEM, OTHER), (OTHER, PROBLEM)])
    with torch.no_grad():
        theirs = plain(folder("opt"))(pair.clean.tokens, output_attentions=True).attentions
    assert_same(activations(planner, pair.clean, "pattern"), torch.stack(theirs, 1))
    for tool in (
        lambda: helpers.patch(planner, PROBLEM, OTHER, site="pattern"),
        lambda: helpers.patch_heads(planner, pair, site="pattern"),
        lambda: circuits.effect_alone(planner, pair, ONE_EDGE),
    ):
        with pytest.raises(ValueError, match="hook_pattern cannot be edited"):
            tool()


def test_gated_attention_is_not_split_into_connections(tmp_path):
    settings = GROUPED | {"layer_types": ["full_attention"] * 2}
    planner = helpers.load(make_model(tmp_path, "qwen3_5_text", **settings), task="language")
    planner = decisive(planner)
    with pytest.raises(ValueError, match="not its pattern times its values"):
        circuits.effect_alone(planner, pairs.line_up(planner, [(PROBLEM, OTHER)]), ONE_EDGE)


def test_attention_to_a_sink_is_patched_as_by_a_plain_hook(loaded):
    planner, site = loaded("gpt_oss"), Site("pattern", 1)
    clean, corrupted = map(planner.encode_prompts, (PROBLEM, OTHER))
    pattern = planner.run_with_cache(clean)[1][site.hook]
    assert pattern.sum(-1).min() < 0.9
    expected = planner.run(corrupted, [(site.hook, lambda own, hook: pattern)])[:, -1]
    assert_same(intervene(planner, corrupted, Edit(site, clean)), expected)


@pytest.mark.parametrize("name", "kv")
@torch.no_grad()
def test_grouped_queries_are_patched_by_key_value_head(loaded, folder, name):
    planner, model = loaded("llama"), plain(folder("llama"))
    pair = pairs.line_up(planner, [(PROBLEM, OTHER)])
    projection, seen = getattr(model.model.layers[0].self_attn, f"{name}_proj"), []

    def difference(batch, hook):
        with projection.register_forward_hook(lambda _, inputs, output: hook(output)):
            return float(pair.difference(model(batch.tokens).logits[:, -1]))

    high, low = difference(pair.clean, seen.append), difference(pair.corrupted, seen.append)
    second_head = torch.cat([seen[1][..., :8], seen[0][..., 8:]], -1)
    expected = (difference(pair.corrupted, lambda _: second_head) - low) / (high - low)
    by_head = helpers.patch_heads(planner, pair, site=name, min_gap=0).effect
    by_token = helpers.patch(planner, PROBLEM, OTHER, site=name, head=1, min_gap=0).effect
    assert by_head.shape == (2, 2)
    assert float(by_head[0, 1]) == pytest.approx(expected, abs=1e-3)
    assert float(by_token[0, pair.clean.goal]) == pytest.approx(expected, abs=1e-3)
    with pytest.raises(ValueError, match="head"):
        helpers.patch(planner, PROBLEM, OTHER, site=name, head=2)


@pytest.mark.parametrize(
    ("kind", "sender", "message"),
    [
        ("gpt_neox", Site("attn_out", 1), "side by side"),
        ("gpt_neox", Site("z", 1, head=0), "side by side"),
        ("falcon", Site("attn_out", 0), "no norm of its own"),
        ("olmo2", Site("attn_out", 0), "no norm of its own"),
    ],
)
def test_a_direct_path_that_is_not_there_is_refused(loaded, kind, sender, message):
    edit = Edit(sender, "zero", into=Site("mlp_out", 1))
    with pytest.raises(ValueError, match=message):
        intervene(loaded(kind), loaded(kind).encode(PROBLEM), edit)


def test_a_model_that_normalises_its_stream_has_no_direct_paths(tmp_path):
    folder = make_model(tmp_path, "bloom", apply_residual_connection_post_layernorm=True)
    planner = helpers.load(folder, task="language")
    edit = Edit(Site("attn_out", 0), "zero", into=Site("mlp_out", 1))
    with pytest.raises(ValueError, match="not the sum"):
        intervene(planner, planner.encode(PROBLEM), edit)


@pytest.mark.parametrize(
    ("kind", "writes", "reads"),
    [
        ("gpt_neox", "attention", "post_attention_layernorm"),
        ("llama", "self_attn", "post_attention_layernorm"),
        ("gemma2", "post_attention_layernorm", "pre_feedforward_layernorm"),
    ],
)
@torch.no_grad()
def test_a_direct_path_is_that_of_plain_hooks(loaded, folder, kind, writes, reads):
    planner, model, written = loaded(kind), plain(folder(kind)), []
    batch, (first, second) = planner.encode_prompts(PROBLEM), model.base_model.layers
    getattr(first, writes).register_forward_hook(lambda _, x, out: written.append(out[0]))
    getattr(second, reads).register_forward_pre_hook(lambda _, x: x[0] - written[0])
    edit = Edit(Site("attn_out", 0), "zero", into=Site("mlp_out", 1))
    assert_same(intervene(planner, batch, edit), model(batch.tokens).logits[:, -1])


def users_bridge(**settings):
    sizes = {"d_model": 16, "d_head": 16, "n_heads": 1, "n_layers": 2, "n_ctx": 65, "d_vocab": 35}
    return TransformerBridge.boot_native(TransformerBridgeConfig(**sizes, seed=0, **settings))


def test_a_users_silenced_heads_get_no_site_refused_and_their_hooks_see_no_check(own):
    model, rows = users_bridge(), []
    model.blocks[0].attn.W_O.data.zero_()
    model.add_hook(
        "blocks.1.attn.hook_z", lambda z, hook: rows.append(len(z)) or z.new_zeros(z.shape)
    )
    own.model = model
    batch = own.encode_prompts("0>1,0>2|1:0")
    edits = [Edit(Site(name, layer), "zero") for name in ("q", "pattern", "z") for layer in (0, 1)]
    assert_same(intervene(own, batch, edits), intervene(own, batch))
    assert rows == [1, 1]


def test_a_users_bridge_is_checked_like_any_other(own):
    with pytest.raises(ValueError, match="padded batch"):
        helpers.load(users_bridge(attention_dir="bidirectional"), vocab=own.vocab)
    own.model = users_bridge(attn_only=True)
    with pytest.raises(ValueError, match="attention-only"):
        helpers.patch(own, "0>1,0>2|1:0", "0>1,0>2|2:0", site="mlp_out")


def test_the_checks_pass_once_norms_are_folded_and_in_bf16(loaded):
    planner = copy.deepcopy(loaded("llama"))
    batch, edit = planner.encode(PROBLEM), Edit(Site("z", 0), "zero", into=Site("k", 1))
    expected = intervene(planner, batch, edit).log_softmax(-1)
    planner.model.enable_compatibility_mode(disable_warnings=True)
    assert_same(intervene(planner, batch, edit).log_softmax(-1), expected)
    planner.model.to(torch.bfloat16)
    assert (intervene(planner, batch, edit).log_softmax(-1) - expected).abs().max() < 0.3
