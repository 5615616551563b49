"""A planner from someone else's small model: a state dict, a GPT-2 or a TransformerBridge."""

import pickle
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from helpers.inputs.formats import EDGE_LIST, Format
from helpers.inputs.graphs import MODEL_NODES
from helpers.inputs.vocabularies import usual_vocab
from helpers.interop import gpt2, logit_check, trial
from helpers.interop.reference import Reference
from helpers.interop.trial import ACTIVATIONS, Norm, Reading
from helpers.models.encoders import NumberEncoder, count_nodes
from helpers.models.planner import Planner
from helpers.models.transformer import Config, Transformer, causal
from helpers.storage import sealed
from helpers.tasks.catalogue import find_task
from helpers.tasks.families import FAMILIES

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge

Weights = dict[str, Tensor]
AS_A_BRIDGE = (
    "Load it as a TransformerBridge. For a Hugging Face model, that is "
    "`transformer_lens.model_bridge.sources.build_bridge_from_module(model, type(model).__name__, "
    "hf_config=model.config)`."
)
AS_WORDS = "For a language model, give its name or its folder, and task='language'."


class Claimed(NamedTuple):
    """What a user says of the prompts that someone else's model reads."""

    task: str | None
    vocab: list[str] | None
    edges: int | None
    format: Format | None

    @property
    def task_name(self) -> str:
        return self.task or "trees"


class Parts(NamedTuple):
    """What a user says of the things that a state dict does not record."""

    heads: int | None
    norm: Norm | None
    activation: str | None


def read_pickle(path: Path) -> Mapping[str, Tensor]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, OSError):
        raise ValueError(
            f"{path} is damaged, or holds more than weights, and other objects could run code as "
            "they load. Save the weights alone: `torch.save(model.state_dict(), path)`."
        ) from None


def unwrapped(saved: Mapping[str, object]) -> Weights:
    """The weights, without what training scripts and torch's wrappers put around them."""
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(inner := saved.get(key), Mapping):
            return unwrapped(inner)
    weights = {}
    for name, value in saved.items():
        if not isinstance(value, Tensor):
            raise ValueError(f"{name!r} is no tensor. Give a model's `state_dict()`.")
        if not name.endswith((".mask", ".IGNORE")):
            name = name.removeprefix("module.").removeprefix("_orig_mod.")
            weights[name] = value.detach().to("cpu", torch.float32, copy=True).contiguous()
    return weights


def _encoder(tokens: int, context: int, claimed: Claimed) -> NumberEncoder:
    """For the largest graphs that a model with so many tokens and positions takes."""
    format = claimed.format or EDGE_LIST
    usual = (usual_vocab(format, nodes) for nodes in range(1, MODEL_NODES + 1))
    vocab = claimed.vocab or next((vocab for vocab in usual if len(vocab) >= tokens), None)
    if vocab is None:
        raise ValueError(f"The model has {tokens:,} tokens. List them as `vocab`. {AS_WORDS}")
    nodes, family = count_nodes(vocab, format), FAMILIES[find_task(claimed.task_name).main_family]
    if len(vocab) != tokens:
        raise ValueError(f"The model has {tokens} tokens, and vocab {len(vocab)}. List them all.")
    one, two = (NumberEncoder(format, nodes, edges, vocab).context for edges in (1, 2))
    that_fit = family.edges_within(nodes, 1 + (context - one) // (two - one))
    edges = claimed.edges or max(family.edge_range(nodes)[0], that_fit)
    encoder = NumberEncoder(format, nodes, family.edge_count(nodes, edges), vocab)
    if encoder.context > context:
        raise ValueError(
            f"{claimed.task_name} of {nodes} nodes and {edges} edges need {encoder.context} "
            f"positions, and the model has {context}. Check `task`, `edges` and `format`."
        )
    return encoder


def from_bridge(model: "TransformerBridge", claimed: Claimed) -> Planner:
    from helpers.interop import bridge

    if own := bridge.encoder_of(model):
        task, vocab, edges, format = claimed
        claimed = Claimed(task, vocab or own.vocab, edges or own.edges, format or own.format)
    encoder = _encoder(model.cfg.d_vocab, model.cfg.n_ctx, claimed)
    config = Config(claimed.task_name, 1, 1, 1, encoder.nodes, encoder.edges, encoder.format)
    planner = Planner(Transformer.outline(bridge.resized(config, model)), encoder=encoder)
    planner.model = model
    trial.warn_at_chance(trial.score(planner, Reference(model).forward), planner)
    return planner


def read_gpt2(folder: Path, claimed: Claimed) -> Any:
    """A folder that `export` or `save_pretrained` wrote."""
    from transformers import GPT2Config, GPT2LMHeadModel

    settings, _ = GPT2Config.get_config_dict(folder)
    reads_graphs = gpt2.PROMPTS in settings or claimed.task or claimed.vocab
    if settings.get("model_type") != "gpt2" or not reads_graphs:
        raise ValueError(
            f"{folder} holds a Hugging Face model. {AS_WORDS} For a GPT-2 that reads graphs in "
            "tokens of their own, give its `task` and `vocab`."
        )
    with torch.random.fork_rng([]):
        model, report = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    if missing := report["missing_keys"]:
        raise ValueError(f"The weights in {folder} have no {min(missing)}. Save them again.")
    return model


@torch.no_grad()
def from_gpt2(model: Any, claimed: Claimed) -> Planner:
    """A copy in our own architecture, which is checked to give the same logits."""
    if prompts := getattr(model.config, gpt2.PROMPTS, None):
        claimed = Claimed(
            claimed.task or prompts["task"],
            claimed.vocab or prompts["vocab"],
            claimed.edges or prompts["edges"],
            claimed.format or Format(**prompts["format"]),
        )
    activation = model.config.activation_function.replace("gelu_pytorch_tanh", "gelu_new")
    if activation in ACTIVATIONS:
        parts = Parts(model.config.n_head, True, activation)
        planner = from_weights(unwrapped(model.state_dict()), claimed, parts)
        tokens = logit_check.prompt(len(planner.vocab), planner.config.positions)
        expected = deepcopy(model).to("cpu", torch.float32).eval()(tokens).logits
        if logit_check.agrees(_forward(planner), tokens, expected):
            return planner
    raise ValueError(f"This GPT-2 has hooks, or settings that our models lack. {AS_A_BRIDGE}")


def from_weights(weights: Weights, claimed: Claimed, stated: Parts) -> Planner:
    """Under TransformerLens's old or new names, or GPT-2's."""
    activation = "gelu"
    try:
        if "embed.W_E" in weights:
            stated = stated._replace(heads=stated.heads or len(weights["blocks.0.attn.W_Q"]))
            weights = _with_new_names(weights, stated.heads or 1)
        elif gpt2.has_its_names(weights):
            weights = gpt2.to_ours(weights)
            if torch.equal(weights["embed.weight"], weights["unembed.weight"]):
                activation = "gelu_new"  # both are GPT-2's defaults, and our export has neither
        config = _config(weights, claimed)
    except KeyError as error:
        raise ValueError(
            f"The weights have no {error}, so they are not those of a GPT-2, or of a "
            f"TransformerLens model with learned positions. {AS_A_BRIDGE}"
        ) from None
    encoder = _encoder(config.d_vocab, config.positions, claimed)
    inner = config.d_head
    if stated.heads is not None and (stated.heads < 1 or inner % stated.heads):
        raise ValueError(f"heads is {stated.heads}. Choose a divisor of {inner}.")

    @cache
    def scored(reading: Reading) -> trial.Score:
        return trial.score_as(_planner(weights, config, encoder, reading), reading)

    usual_heads = find_task(claimed.task_name).heads
    readings = []
    for norm in _possible_norms(weights, config, stated.norm):
        reading = Reading(stated.heads or usual_heads, norm, stated.activation or activation)
        readings.append(reading if stated.heads else trial.with_best_heads(scored, reading, inner))
    reading = trial.with_or_without_norm(scored, *readings) if len(readings) > 1 else readings[0]

    rivals = []
    if len(readings) > 1 and reading.norm is True:
        rivals.append(reading._replace(norm="rms"))
    if not (stated.activation or config.attn_only):
        rivals += [reading._replace(activation=other) for other in ("relu", "silu")]
    trial.check_against(scored, reading, rivals)

    planner = _planner(weights, config, encoder, reading)
    if reading.norm == "rms" or not (config.attn_only or reading.activation.startswith("gelu")):
        planner.model = _as_bridge(planner, reading)
    trial.warn_at_chance(scored(reading), planner)
    return planner


def _config(weights: Weights, claimed: Claimed) -> Config:
    """The sizes, as if it had one head."""
    tokens, width = weights["embed.weight"].shape
    context = len(weights["pos_embed.weight"])
    inner = len(weights["blocks.0.attn.q.weight"])
    layers = sum(name.endswith(".attn.q.weight") for name in weights)
    attn_only = not any(".mlp." in name for name in weights)
    d_mlp = 4 * width if attn_only else len(weights["blocks.0.mlp.in.weight"])
    encoder = _encoder(tokens, context, claimed)
    graphs = encoder.nodes, encoder.edges, encoder.format
    config = Config(claimed.task_name, layers, 1, width, *graphs, attn_only=attn_only)
    return config.with_sizes(tokens, context, inner, d_mlp)


def _norm_names(config: Config) -> list[str]:
    in_block = ("ln1",) if config.attn_only else ("ln1", "ln2")
    return ["ln_final", *(f"blocks.{n}.{ln}" for n in range(config.layers) for ln in in_block)]


def _possible_norms(weights: Weights, config: Config, stated: Norm | None) -> list[Norm]:
    scales = [f"{name}.weight" in weights for name in _norm_names(config)]
    biases = [f"{name}.bias" in weights for name in _norm_names(config)]
    if (stated is False and any(scales)) or (stated == "rms" and any(biases)):
        raise ValueError(f"norm is {stated!r}, but the weights have other norms. Leave it out.")
    if stated is not None:
        return [stated]
    if not any(scales + biases):
        return [True, "rms", False]
    if all(scales + biases):
        return [True]
    if all(scales) and not any(biases):
        return ["rms"]
    raise ValueError(
        "Only some of the norms have their weights. If the rest are LayerNorms that were folded "
        f"into other weights, give `norm=True`. If they are of another kind: {AS_A_BRIDGE}"
    )


def _planner(weights: Weights, config: Config, encoder: NumberEncoder, reading: Reading) -> Planner:
    """In our own architecture, which has only GELU and LayerNorm."""
    sizes = config.d_vocab, config.positions, config.d_head // reading.heads, config.d_mlp
    gelu = "tanh" if reading.activation == "gelu_new" else None
    config = replace(config, heads=reading.heads, norm=bool(reading.norm), gelu=gelu)
    neutral = {"unembed.bias": torch.zeros(config.d_vocab)}
    for name in _norm_names(config) if reading.norm else ():
        neutral[f"{name}.weight"] = torch.ones(config.width)
        neutral[f"{name}.bias"] = torch.zeros(config.width)
    try:
        sealed.check_finite(weights)
        net = Transformer.holding(config.with_sizes(*sizes), neutral | weights)
    except ValueError as error:
        raise ValueError(
            f"Cannot use these weights: {error}. Check the file. If it is of another "
            f"architecture: {AS_A_BRIDGE}"
        ) from None
    return Planner(net, encoder=encoder)


def _as_bridge(planner: Planner, reading: Reading) -> "TransformerBridge":
    """TransformerLens has the activations and the norm that we lack."""
    from helpers.interop import bridge

    settings, weights = bridge.settings(planner.config), planner.weights()
    settings.act_fn = reading.activation
    if reading.norm == "rms":
        settings.normalization_type = "RMS"
        for name in _norm_names(planner.config):
            del weights[f"{name}.bias"]
    model: TransformerBridge = bridge.boot(settings)
    model.load_state_dict(weights)
    return model


def _with_new_names(weights: Weights, heads: int) -> Weights:
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.utilities.tl_checkpoint_conversion import convert_tl_checkpoint

    _, width, d_head = weights["blocks.0.attn.W_Q"].shape
    sizes = TransformerBridgeConfig(
        d_model=width, d_head=d_head, n_heads=heads, n_layers=1, n_ctx=1
    )
    return {name: w.contiguous() for name, w in convert_tl_checkpoint(weights, sizes).items()}


def _forward(planner: Planner) -> Callable[..., Tensor]:
    """Without TransformerLens if it can be, since importing that takes seconds."""
    if not planner.is_plain:
        return Reference(planner.model).forward
    net = Transformer.holding(planner.config, planner.weights())
    return lambda tokens, position_ids, readable: net(tokens, position_ids, causal(readable))
