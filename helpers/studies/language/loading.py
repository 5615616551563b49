"""A language model, or one of our adapters, as a planner."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from helpers.inputs.formats import ENGLISH, Format
from helpers.interop import gpt2, logit_check
from helpers.models.encoders import Ids, Mask
from helpers.models.transformer import Config, Logits, Transformer, causal
from helpers.storage.checkpoints import Info, Stored
from helpers.studies.language import pretrained
from helpers.studies.language.planner import LanguagePlanner
from helpers.studies.language.task import LANGUAGE
from helpers.studies.language.text_encoder import TextEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedModel


FAST_ROUNDING = 1e-5  # strict, since a GPT-2 that is further off still runs in TransformerLens


def check(stored: Stored) -> None:
    """An adapter's shapes can be checked only against its model, which `load` does."""


@torch.inference_mode(False)
def load(stored: Stored, path: Path, stated: Mapping[str, Any]) -> LanguagePlanner:
    """Our adapter, merged into the model that it tunes. An edited folder is left to peft."""
    config = stored.info["config"]
    is_edited = pretrained.has_other_settings(path, config)
    if not is_edited:
        base = config["lora"]["base_model_name_or_path"]
        model, encoder = pretrained.fetch(base, added=config.get("added", ()))
        is_edited = pretrained.has_other_tokenizer(path, encoder.tokenizer)
    if is_edited:
        model, encoder = pretrained.fetch(str(path.parent))
    else:
        model = pretrained.merged(pretrained.adapted(model, config["lora"], stored.weights))
    own = pretrained.trained_format(config, encoder)
    planner = _planner(model, encoder.formatted(stated["format"] or own), stored.info, path)
    if is_edited or planner.format != own:
        planner._as_loaded = None  # so that its scores are never stored as the adapter's own
    return planner


@torch.inference_mode(False)
def load_pretrained(name: str, format: Format | None) -> LanguagePlanner:
    """A causal model, or someone else's peft adapter, by its name or its folder."""
    return _planner(*pretrained.fetch(name, format or ENGLISH), {}, None)


@torch.no_grad()
def _planner(
    model: "PreTrainedModel", encoder: TextEncoder, info: Info, path: Path | None
) -> LanguagePlanner:
    """In our own architecture, with its fast paths, if that gives the model's logits."""
    size = info.get("config") or {"nodes": LANGUAGE.nodes, "edges": LANGUAGE.edges}
    config = Config(LANGUAGE.name, 1, 1, 1, size["nodes"], size["edges"], tokens=len(encoder.vocab))
    tokens = logit_check.prompt(len(encoder.vocab), encoder.context)
    expected = model(tokens).logits
    if model.config.model_type == "gpt2":
        net = _as_ours(model, config)

        def run(tokens: Ids, position_ids: Ids, readable: Mask) -> Logits:
            return net(tokens, position_ids, causal(readable))

        if logit_check.agrees(run, tokens, expected, FAST_ROUNDING):
            return LanguagePlanner(net, info, path, encoder)

    from helpers.interop import bridge

    planner = LanguagePlanner(Transformer.outline(config), info, path, encoder)
    planner.model = bridge.around(model.requires_grad_(), encoder.tokenizer, expected)
    return planner


def _as_ours(model: "PreTrainedModel", config: Config) -> Transformer:
    weights = gpt2.to_ours(model.state_dict())
    for layer, block in enumerate(model.transformer.h):
        scale = block.attn.scaling * block.attn.head_dim**0.5  # 1, unless its config says not
        for kind in ("weight", "bias"):
            weights[f"blocks.{layer}.attn.q.{kind}"] *= scale
    sizes = model.config
    config = replace(config, layers=sizes.n_layer, heads=sizes.n_head, width=sizes.n_embd)
    config = replace(config, context=sizes.n_positions, mlp_width=sizes.n_inner, gelu="tanh")
    return Transformer.holding(config, weights)
