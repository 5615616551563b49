"""Other people's weights in, and ours out."""

import json
import warnings

import pytest
import safetensors.torch
import torch

import helpers
from helpers.analysis import pairs
from helpers.storage import sealed

ORDER = [*range(10, 16), *range(10)]
AUTHORS_VOCAB = [",", ":", "|", *(f">{n}" for n in ORDER), *(str(n) for n in ORDER)]
Q, OTHER = "0>1,1>2,2>3,0>4,4>5,5>6|3:0", "0>1,1>2,2>3,0>4,4>5,5>6|6:0"
pytestmark = pytest.mark.filterwarnings("error:This model is no better")


def reordered(planner):
    """Our weights as the paper's authors would have them: their vocabulary, and a position more."""
    weights = {name: weight.clone() for name, weight in planner.model.state_dict().items()}
    ids = [planner.vocab.index(token) for token in AUTHORS_VOCAB]
    for name in ("embed.weight", "unembed.weight", "unembed.bias"):
        weights[name] = weights[name][ids]
    weights["pos_embed.weight"] = torch.cat([weights["pos_embed.weight"], torch.ones(1, 128)])
    return weights


def old_names(new, heads):
    """As `HookedTransformer.state_dict()` gave them."""
    layers = range(sum(name.endswith("attn.q.weight") for name in new))
    old = {
        "embed.W_E": new["embed.weight"],
        "pos_embed.W_pos": new["pos_embed.weight"],
        "unembed.W_U": new["unembed.weight"].T,
        "unembed.b_U": new["unembed.bias"],
    }
    for norm in ("ln_final", *(f"blocks.{n}.ln{k}" for n in layers for k in (1, 2))):
        for kind in ("weight", "bias"):
            if f"{norm}.{kind}" in new:
                old[f"{norm}.{kind[0]}"] = new[f"{norm}.{kind}"]
    for attn, mlp in ((f"blocks.{n}.attn", f"blocks.{n}.mlp") for n in layers):
        for x in "qkv":
            old[f"{attn}.W_{x.upper()}"] = new[f"{attn}.{x}.weight"].view(heads, -1, 128).mT
            old[f"{attn}.b_{x.upper()}"] = new[f"{attn}.{x}.bias"].view(heads, -1)
        old[f"{attn}.W_O"] = new[f"{attn}.o.weight"].T.reshape(heads, -1, 128)
        old[f"{attn}.b_O"] = new[f"{attn}.o.bias"]
        old[f"{attn}.mask"] = torch.ones(65, 65, dtype=torch.bool).tril()
        old[f"{attn}.IGNORE"] = torch.tensor(-torch.inf)
        for x in ("in", "out") if f"{mlp}.in.weight" in new else ():
            old[f"{mlp}.W_{x}"], old[f"{mlp}.b_{x}"] = (
                new[f"{mlp}.{x}.weight"].T,
                new[f"{mlp}.{x}.bias"],
            )
    return {name: weight.contiguous() for name, weight in old.items()}


def same_model(ours, theirs):
    problems = ours.sample(ours.task.main_family, 8) + [Q]
    assert theirs.solve(problems) == ours.solve(problems)
    maps = (helpers.patch(planner, Q, OTHER).effect for planner in (ours, theirs))
    torch.testing.assert_close(*maps, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "planner, names, kept",
    [("trees", "old", "pt"), ("scc", "old", "safetensors"), ("scc", "new", "memory")],
    indirect=["planner"],
)
def test_a_state_dict_in_the_authors_vocabulary(planner, tmp_path, names, kept):
    source = reordered(planner)
    source = old_names(source, planner.config.heads) if names == "old" else source
    if kept != "memory":
        save = torch.save if kept == "pt" else safetensors.torch.save_file
        save(source, source := tmp_path / f"m.{kept}")
    imported = helpers.load(source, vocab=AUTHORS_VOCAB, task=planner.config.task)
    assert repr(imported) == repr(planner) and imported.vocab == AUTHORS_VOCAB
    same_model(planner, imported)
    imported.save(tmp_path / "ours.safetensors")
    same_model(planner, helpers.load(tmp_path / "ours.safetensors"))


def test_heads_are_found_where_the_names_do_not_say(scc):
    weights = {f"module.{name}": weight for name, weight in scc.model.state_dict().items()}
    weights["module.pos_embed.weight"] = weights["module.pos_embed.weight"][3 * 9 :]  # 15 edges
    imported = helpers.load({"model": weights}, scc.vocab, "trees")  # trees usually have one head
    assert imported.config.heads == 4


def test_a_bridge_becomes_the_model(own, trees):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_native(helpers.load(reordered(own), AUTHORS_VOCAB).model.cfg)
    bridge.load_state_dict(reordered(own))
    imported = helpers.load(bridge, vocab=AUTHORS_VOCAB)
    assert imported.model is bridge
    same_model(trees, imported)
    bridge.blocks[3].attn.W_O.data.zero_()
    assert imported.solve(Q) != trees.solve(Q)


def test_the_wrong_vocabulary_gives_a_warning(trees):
    with pytest.warns(UserWarning, match="no better than chance"):
        helpers.load(reordered(trees), vocab=trees.vocab)


class Trap:
    def __reduce__(self):
        return warnings.warn, ("This model is no better, and its pickle ran",)


def test_faulty_imports_are_refused_by_name(trees, tmp_path):
    weights = reordered(trees)
    torch.save({"embed.weight": Trap()}, tmp_path / "trap.pt")
    for source, vocab, message in (
        (tmp_path / "trap.pt", AUTHORS_VOCAB, "more than weights"),
        (weights, AUTHORS_VOCAB[:-1], r"lacks \['9'\]"),
        (weights, ["0", *AUTHORS_VOCAB[1:]], r"lacks \[','\]"),
        (weights, [",", ":", "|", "0", ">0"], "35 tokens"),
        (weights, set(AUTHORS_VOCAB), "no order"),
        ({"tokens.weight": torch.ones(1)}, AUTHORS_VOCAB, "no 'embed.weight'"),
        (weights | {"ln_final.bias": torch.full([128], torch.nan)}, AUTHORS_VOCAB, "NaN"),
        (weights | {"pos_embed.weight": torch.ones(40, 128)}, AUTHORS_VOCAB, "64 positions"),
        (trees.path, AUTHORS_VOCAB, "Leave `vocab` out"),
        (3, None, "Cannot load"),
    ):
        with pytest.raises(ValueError, match=message):
            helpers.load(source, vocab=vocab)


def test_a_checkpoints_own_vocabulary_is_used(trees, tmp_path):
    weights, metadata = reordered(trees), sealed.read_safetensors(trees.path)[1]
    weights["pos_embed.weight"] = weights["pos_embed.weight"][:-1]
    del metadata["digest"]
    metadata["vocab"] = json.dumps(AUTHORS_VOCAB)
    safetensors.torch.save_file(weights, tmp_path / "m", metadata)
    same_model(trees, helpers.load(tmp_path / "m"))


def test_save_writes_the_model_as_it_is_now(own, tmp_path):
    own.save(tmp_path / "same")
    assert helpers.load(tmp_path / "same").info == own.info
    own.model.enable_compatibility_mode(disable_warnings=True)
    own.model.blocks[4].attn.W_O.data.zero_()
    own.save(tmp_path / "edited")
    same_model(own, edited := helpers.load(tmp_path / "edited"))
    assert edited.info["log"] == []
    own.model.blocks[0].mlp.original_component.act = torch.tanh
    with pytest.raises(ValueError, match="only weights"):
        own.save(tmp_path / "edited")
    with pytest.raises(ValueError, match="shipped"):
        edited.save("trees")


@torch.no_grad()
def test_an_export_is_a_gpt2_with_the_same_logits(planner, family, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    planner.export(tmp_path)
    model, tokenizer = (
        auto.from_pretrained(tmp_path) for auto in (AutoModelForCausalLM, AutoTokenizer)
    )
    (problem,) = planner.sample(family, 1)
    batch, inputs = planner.encode_prompts(problem), tokenizer(str(problem), return_tensors="pt")
    assert torch.equal(inputs["input_ids"], batch.tokens)
    torch.testing.assert_close(model(**inputs).logits, planner.run(batch), atol=1e-3, rtol=0)
    written = tokenizer.decode(model.generate(**inputs, max_new_tokens=16)[0])
    assert written == str(problem) + "".join(f">{n}" for n in planner.solve(problem)[0][1:]) + ","


def test_an_exported_model_comes_back_as_a_bridge(trees, tmp_path):
    from transformer_lens.model_bridge.sources import build_bridge_from_module
    from transformers import GPT2LMHeadModel

    trees.export(tmp_path)
    gpt2 = GPT2LMHeadModel.from_pretrained(tmp_path, attn_implementation="eager")
    imported = helpers.load(
        build_bridge_from_module(gpt2, "GPT2LMHeadModel", hf_config=gpt2.config)
    )
    same_model(trees, imported)
    found = pairs.population(trees, pairs.change_goal, "deep", 4)
    maps = (helpers.patch_heads(planner, found).effect for planner in (trees, imported))
    torch.testing.assert_close(*maps, atol=1e-3, rtol=0)


@torch.no_grad()
def test_bare_tokens_of_mixed_sizes_in_any_vocabulary(trees):
    weights = dict(trees.model.state_dict())
    for name in ("embed.weight", "unembed.weight", "unembed.bias"):
        weights[name] = weights[name].flip(0)
    planner = helpers.load(weights, vocab=trees.vocab[::-1], heads=1)
    batch = planner.encode_prompts([Q, "0>1,0>2|2:0"])
    bare, expected = planner.model(batch.tokens)[:, -1], planner.run(batch)[:, -1]
    torch.testing.assert_close(bare, expected, atol=1e-3, rtol=0)
