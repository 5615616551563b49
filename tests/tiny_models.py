"""Tiny random Hugging Face models, with a tokenizer that knows our wordings and half our nouns."""

from copy import deepcopy
from functools import cache

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, Tokenizer

import helpers
from helpers.studies.language import words

RULES = [("cat", "dog"), ("hen", "owl"), ("cat", "hen"), ("dog", "fox")]
PROBLEM, OTHER = helpers.Problem(RULES, "cat", "fox"), helpers.Problem(RULES, "cat", "owl")
TEXT = (
    " Every cat is a dog. Every hen is an owl. Every cat is a hen. Every dog is a fox."
    " Goal: fox. Proof: cat,"
)
END = "<|endoftext|>"
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 400,
    "initializer_range": 0.2,  # large enough for attention to matter
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}
WINDOWED = GROUPED | {"sliding_window": 8}
OWN_SETTINGS = {
    **dict.fromkeys(["llama", "qwen2", "qwen3", "gemma", "olmo2", "granite", "cohere"], GROUPED),
    **dict.fromkeys(["gemma2", "gemma3_text", "mistral"], WINDOWED),
    "gpt_oss": WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "gpt_neox": {"intermediate_size": 48},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "bloom": {"max_position_embeddings": None},
    "mpt": {"max_position_embeddings": None, "max_seq_len": 400},
}


@cache
def _trained():
    trainer = ByteLevelBPETokenizer()
    nouns = " " + " ".join(words.nouns("trained")[::2] + words.nouns("unseen")[::2])
    corpus = [nouns, *[TEXT + " done", *(" " + w for w in words.WORDINGS)] * 50]
    trainer.train_from_iterator(corpus, 1200, 1, False, [END])
    return trainer.to_str()


def make_tokenizer():
    """Like GPT-2's, it adds no start token."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained()), bos_token=END, eos_token=END
    )


def make_config(kind, **settings):
    settings = {"vocab_size": 1200} | SIZES | OWN_SETTINGS.get(kind, {}) | settings
    if settings["max_position_embeddings"] is None:
        del settings["max_position_embeddings"]
    return transformers.AutoConfig.for_model(kind, **settings)


def save_model(folder, config, tokenizer=None):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def make_model(folder, kind, **settings):
    """`kind` is a `model_type` of transformers, and `settings` go to its config."""
    return save_model(folder, make_config(kind, **settings))


def plain(folder):
    """The model as transformers alone loads it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return model.eval()


def decisive(planner):
    """A copy with larger logits, so that the finder has an effect to explain."""
    louder = deepcopy(planner)
    louder.weights()["ln_final.weight"].add_(50)
    return louder
