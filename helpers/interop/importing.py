"""A planner from someone else's small model: a state dict, or a TransformerBridge."""

import pickle
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from helpers.inputs.formats import EDGE_LIST, Format
from helpers.inputs.vocabularies import usual_vocab
from helpers.models.encoders import NumberEncoder, count_nodes
from helpers.models.planner import Planner
from helpers.models.transformer import Config, Transformer
from helpers.stats import Estimate, proportion
from helpers.storage import sealed
from helpers.tasks.catalogue import find_task
from helpers.tasks.families import FAMILIES

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge

Weights = dict[str, Tensor]


class Claimed(NamedTuple):
    """What a user says of the prompts that someone else's model reads."""

    task: str
    vocab: list[str] | None
    edges: int | None
    format: Format | None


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
    usual = (usual_vocab(format, nodes) for nodes in count(1))
    vocab = claimed.vocab or next(vocab for vocab in usual if len(vocab) >= tokens)
    nodes, family = count_nodes(vocab, format), FAMILIES[find_task(claimed.task).main_family]
    if len(vocab) != tokens:
        raise ValueError(f"The model has {tokens} tokens, and vocab {len(vocab)}. List them all.")
    one, two = (NumberEncoder(format, nodes, edges, vocab).context for edges in (1, 2))
    that_fit = family.edges_within(nodes, 1 + (context - one) // (two - one))
    edges = claimed.edges or max(family.edge_range(nodes)[0], that_fit)
    encoder = NumberEncoder(format, nodes, family.edge_count(nodes, edges), vocab)
    if encoder.context > context:
        raise ValueError(
            f"{claimed.task} of {nodes} nodes and {edges} edges need {encoder.context} positions, "
            f"and the model has {context}. Check `task`, `edges` and `format`."
        )
    return encoder


def from_bridge(model: "TransformerBridge", claimed: Claimed) -> Planner:
    from helpers.interop import bridge

    if own := bridge.encoder_of(model):
        task, vocab, edges, format = claimed
        claimed = Claimed(task, vocab or own.vocab, edges or own.edges, format or own.format)
    encoder = _encoder(model.cfg.d_vocab, model.cfg.n_ctx, claimed)
    config = Config(claimed.task, 1, 1, 1, encoder.nodes, encoder.edges, encoder.format)
    planner = Planner(Transformer.outline(bridge.resized(config, model)), encoder=encoder)
    planner.model = model
    return planner


def from_weights(weights: Weights, claimed: Claimed, heads: int | None) -> Planner:
    try:
        if "embed.W_E" in weights:
            heads = heads or weights["blocks.0.attn.W_Q"].shape[0]
            weights = _with_new_names(weights, heads)
        (tokens, width), context = weights["embed.weight"].shape, len(weights["pos_embed.weight"])
        inner, d_mlp = (len(weights[f"blocks.0.{part}.weight"]) for part in ("attn.q", "mlp.in"))
    except KeyError as error:
        raise ValueError(
            f"The weights have no {error}. Give the state dict of a TransformerLens model with "
            "learned positions and MLPs; for any other architecture, give its TransformerBridge."
        ) from None
    if heads is not None and (heads < 1 or inner % heads):
        raise ValueError(f"heads is {heads}. Choose a divisor of {inner}.")
    encoder = _encoder(tokens, context, claimed)
    layers = sum(name.endswith(".attn.q.weight") for name in weights)
    # Norms whose scales were folded into the next weights have none of their own.
    for norm in ("ln_final", *(f"blocks.{n}.ln{k}" for n in range(layers) for k in (1, 2))):
        weights.setdefault(f"{norm}.weight", torch.ones(width))
        weights.setdefault(f"{norm}.bias", torch.zeros(width))
    weights.setdefault("unembed.bias", torch.zeros(tokens))
    config = Config(claimed.task, layers, 1, width, encoder.nodes, encoder.edges, encoder.format)

    def with_heads(number: int) -> Planner:
        sized = replace(config, heads=number).with_sizes(tokens, context, inner // number, d_mlp)
        try:
            sealed.check_finite(weights)
            return Planner(Transformer.holding(sized, weights), encoder=encoder)
        except ValueError as error:
            raise ValueError(f"Cannot use these weights: {error}. Check the file.") from None

    return with_heads(heads or _count_heads(with_heads, inner, find_task(claimed.task).heads))


def _with_new_names(weights: Weights, heads: int) -> Weights:
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.utilities.tl_checkpoint_conversion import convert_tl_checkpoint

    _, width, d_head = weights["blocks.0.attn.W_Q"].shape
    sizes = TransformerBridgeConfig(
        d_model=width, d_head=d_head, n_heads=heads, n_layers=1, n_ctx=1
    )
    return {name: w.contiguous() for name, w in convert_tl_checkpoint(weights, sizes).items()}


def _count_heads(with_heads: Callable[[int], Planner], inner: int, usual: int) -> int:
    """Any divisor fits the shapes. Take the task's usual one, unless another does better."""
    scores = {
        k: _first_steps(with_heads(k))[0] for k in range(1, min(inner, 32) + 1) if inner % k == 0
    }
    best = max(scores, key=lambda k: scores[k].value)
    return usual if usual in scores and scores[usual].high >= scores[best].low else best


@torch.no_grad()
def _first_steps(planner: Planner) -> tuple[Estimate, float]:
    """How often the first step is right where there is a wrong one, and how often a guess is."""
    problems = planner.sample(planner.task.families[0], 200)
    steps = [(problem, problem.right_steps(problem.start)) for problem in problems]
    steps = [(p, right) for p, right in steps if len(right) < len(p.children[p.start])] or steps
    batch = planner.encode_prompts(problem for problem, _ in steps)
    guesses = planner.reader(len(batch)).generate(batch, 1)[:, 0].tolist()
    hits = chance = 0.0
    for (problem, right), guess in zip(steps, guesses, strict=True):
        hits += guess in [planner.encoder.step_ids(problem)[node] for node in right]
        chance += len(right) / len(problem.children[problem.start])
    return proportion(int(hits), len(steps)), chance / len(steps)


def warn_at_chance(planner: Planner) -> None:
    right, chance = _first_steps(planner)
    if right.low <= chance:
        warnings.warn(
            f"This model is no better than chance: its first step is right in {right.value:.0%} "
            f"of {right.n} {planner.task.families[0]} graphs, and a guess in {chance:.0%}. Check "
            "the order of `vocab`, and `format`, `task`, `heads` and `edges`. A state dict is "
            "taken to have GELU and LayerNorm; for anything else, load its TransformerBridge.",
            stacklevel=4,
        )
