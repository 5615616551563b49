"""`load`: a planner from our own checkpoint, or from anyone's weights."""

import os
import pickle
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Union

import torch
from torch import Tensor, nn

from helpers import files
from helpers.arguments import MaybeWhole, checked
from helpers.models import checkpoints, language
from helpers.models.encoders import NumberEncoder, count_nodes, usual_vocab
from helpers.models.formats import EDGE_LIST, Format
from helpers.models.handbuilt import handbuilt
from helpers.models.looped_planner import LoopedPlanner
from helpers.models.planner import Planner
from helpers.models.transformer import Config, Transformer
from helpers.stats import Estimate, proportion
from helpers.tasks.catalogue import find_task
from helpers.tasks.families import FAMILIES

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge

Weights = dict[str, Tensor]
Model = Union[str, os.PathLike[str], Mapping[str, Tensor], "TransformerBridge"]
Vocab = Iterable[str] | Mapping[str, int]


class Claimed(NamedTuple):
    """What a user says of the prompts that someone else's model reads."""

    task: str
    vocab: list[str] | None
    edges: int | None
    format: Format | None


@checked
def load(
    source: Model,
    vocab: Vocab | None = None,
    task: str | None = None,
    *,
    heads: MaybeWhole = None,
    nodes: MaybeWhole = None,
    edges: MaybeWhole = None,
    loops: MaybeWhole = None,
    format: Format | None = None,
) -> Planner:
    """A planner for a shipped model, a checkpoint, or someone else's weights.

    Args:
        source: A shipped model's name, `handbuilt`, or our checkpoint's path. Or, with `vocab`, a
            state dict under TransformerLens's old or new names (in memory, .pt or .safetensors),
            or a TransformerBridge, which becomes `planner.model`.
        vocab: The tokens in the order of their ids, or a mapping from token to id.
        task: What the weights were trained on: `trees` (the default), `scc` or `graphs`. With
            `language`, `source` is the name or folder of any Hugging Face causal model.
        heads: Heads a layer. The new names do not record it, so by default it is found by trial.
        nodes, edges: For the graphs model, the largest graph that `planner.model` is to take. For
            someone else's, `edges` is the length of the lists trained on: by default, as many as
            the context holds.
        loops: How many times the graphs model runs its looped block.
        format: How its problems are written, if not as in the paper or in our English.

    It warns if imported weights choose their first step no better than chance.

    >>> ours = load("trees")
    >>> load(ours.model.state_dict(), vocab=ours.vocab, task="trees")
    Planner(task='trees', layers=6, heads=1, width=128, nodes=16, edges=15)
    """
    if format is not None and not isinstance(format, Format):
        raise ValueError(f"format is {format!r}. Give a `helpers.Format(edge, query, step)`.")
    tokens = None if vocab is None else _read_vocab(vocab)
    stated = {"vocab": tokens, "task": task, "heads": heads, "edges": edges, "format": format}
    stated |= {"nodes": nodes, "loops": loops}
    in_words = bool(task and find_task(task).in_words)
    if source == "handbuilt":
        return _as_stated(handbuilt(), stated)
    if isinstance(source, str | os.PathLike):
        path = files.checkpoint_path(source)
        if in_words and not path.is_file():
            return _as_stated(language.load_pretrained(os.fspath(source), format), stated)
        if tokens and path.suffix != files.SUFFIX and path.is_file():
            source = _read_pickle(path)
        elif (stored := checkpoints.read_stored(path, foreign=in_words or bool(tokens))).is_adapter:
            return _as_stated(language.load_adapter(stored, path, format), stated)
        elif stored.is_looped:
            size = stored.info["config"]["nodes"], stored.info["config"]["edges"]
            as_stored = LoopedPlanner(stored.looped(), *size, stored.info, path)
            return _as_stated(as_stored.resized(loops, nodes, edges), stated | {"loops": None})
        elif stored.info:
            return _as_stated(Planner(stored.model(), stored.info, path), stated)
        elif in_words and path.name == files.ADAPTER:  # someone else's
            return _as_stated(language.load_pretrained(os.fspath(source), format), stated)
        else:
            source = stored.weights
    if in_words:
        raise ValueError("For the task 'language', give a Hugging Face model's name or folder.")
    claimed = Claimed(task or "trees", tokens, edges, format)
    if isinstance(source, nn.Module) and hasattr(source, "hook_dict"):
        planner = _from_bridge(source, claimed)
    elif isinstance(source, Mapping):
        planner = _from_weights(_unwrapped(source), claimed, heads)
    else:
        raise ValueError(
            f"Cannot load a {type(source).__name__}. Give a shipped model's name, a path, a state "
            "dict or a TransformerBridge."
        )
    _warn_at_chance(_as_stated(planner, {"nodes": nodes, "loops": loops}))
    return planner


def _read_vocab(vocab: Vocab) -> list[str]:
    if isinstance(vocab, set | frozenset):
        raise ValueError("vocab is a set, which has no order. List the tokens by their ids.")
    ordered = sorted(vocab, key=vocab.__getitem__) if isinstance(vocab, Mapping) else vocab
    return [str(token) for token in ordered]


def _as_stated(planner: Planner, stated: Mapping[str, object]) -> Planner:
    path = planner.path or "The model"
    recorded = vars(planner.config) | {"vocab": planner.vocab, "format": planner.format}
    if stated.get("loops") is not None:
        raise ValueError(f"{path} has no looped block, as 'graphs' has. Leave `loops` out.")
    for name, value in stated.items():
        if value is not None and value != recorded[name]:
            raise ValueError(f"{path} records that {name} is {recorded[name]}. Leave `{name}` out.")
    return planner


def _read_pickle(path: Path) -> Mapping[str, Tensor]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, OSError):
        raise ValueError(
            f"{path} is damaged, or holds more than weights, and other objects could run code as "
            "they load. Save the weights alone: `torch.save(model.state_dict(), path)`."
        ) from None


def _unwrapped(saved: Mapping[str, object]) -> Weights:
    """The weights, without what training scripts and torch's wrappers put around them."""
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(inner := saved.get(key), Mapping):
            return _unwrapped(inner)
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


def _from_bridge(model: "TransformerBridge", claimed: Claimed) -> Planner:
    from helpers.models import bridge

    if own := bridge.encoder_of(model):
        task, vocab, edges, format = claimed
        claimed = Claimed(task, vocab or own.vocab, edges or own.edges, format or own.format)
    encoder = _encoder(model.cfg.d_vocab, model.cfg.n_ctx, claimed)
    config = Config(claimed.task, 1, 1, 1, encoder.nodes, encoder.edges, encoder.format)
    planner = Planner(Transformer.outline(bridge.resized(config, model)), encoder=encoder)
    planner.model = model
    return planner


def _from_weights(weights: Weights, claimed: Claimed, heads: int | None) -> Planner:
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
            checkpoints.check_finite(weights)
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


def _warn_at_chance(planner: Planner) -> None:
    right, chance = _first_steps(planner)
    if right.low <= chance:
        warnings.warn(
            f"This model is no better than chance: its first step is right in {right.value:.0%} "
            f"of {right.n} {planner.task.families[0]} graphs, and a guess in {chance:.0%}. Check "
            "the order of `vocab`, and `format`, `task`, `heads` and `edges`. A state dict is "
            "taken to have GELU and LayerNorm; for anything else, load its TransformerBridge.",
            stacklevel=4,
        )
