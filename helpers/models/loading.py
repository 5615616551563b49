"""`load`: a planner from our own checkpoint, or from anyone's weights."""

import os
import pickle
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Union

import torch
from torch import Tensor, nn

from helpers import files
from helpers.arguments import MaybeWhole, checked
from helpers.models import checkpoints, language
from helpers.models.encoders import Layout, count_nodes, edges_that_fit, usual_vocab
from helpers.models.handbuilt import handbuilt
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


@checked
def load(
    source: Model | None = None,
    vocab: Vocab | None = None,
    task: str | None = None,
    *,
    heads: MaybeWhole = None,
    edges: MaybeWhole = None,
    checkpoint: files.Location | None = None,
) -> Planner:
    """A planner for a shipped model, a checkpoint, or someone else's weights.

    Args:
        source: A shipped model's name, `handbuilt`, or our checkpoint's path. Or, with `vocab`, a
            state dict under TransformerLens's old or new names (in memory, .pt or .safetensors),
            or a TransformerBridge, which becomes `planner.model`. `checkpoint` is another name
            for it.
        vocab: The tokens in the order of their ids, or a mapping from token to id.
        task: What the weights were trained on: `trees` (the default), `scc` or `graphs`. With
            `language`, `source` is the name or folder of any Hugging Face causal model.
        heads: Heads a layer. The new names do not record it, so by default it is found by trial.
        edges: The length of the edge lists trained on. By default, as many as the context holds.

    It warns if imported weights choose their first step no better than chance.

    >>> ours = load("trees")
    >>> load(ours.model.state_dict(), vocab=ours.vocab, task="trees")
    Planner(task='trees', layers=6, heads=1, width=128, nodes=16, edges=15)
    """
    source = checkpoint if source is None else source
    tokens = None if vocab is None else _read_vocab(vocab)
    stated = {"vocab": tokens, "task": task, "heads": heads, "edges": edges}
    if source == "handbuilt":
        return _as_stated(handbuilt(), stated)
    if isinstance(source, str | os.PathLike):
        path = files.checkpoint_path(source)
        if path.suffix == files.SUFFIX and checkpoints.is_adapter(path):
            return _as_stated(language.load_adapter(path), stated)
        if task and find_task(task).in_words and (path.name == files.ADAPTER or not path.is_file()):
            return _as_stated(language.load_pretrained(os.fspath(source)), stated)
        if tokens is None or _is_ours(path):
            return _as_stated(Planner(*checkpoints.read_model(path), path), stated)
        source = _read_foreign(path)
    if task and find_task(task).in_words:
        raise ValueError("For the task 'language', give a Hugging Face model's name or folder.")
    if isinstance(source, nn.Module) and hasattr(source, "hook_dict"):
        planner = _from_bridge(source, tokens, task or "trees", edges)
    elif isinstance(source, Mapping):
        planner = _from_weights(_unwrapped(source), tokens, task or "trees", heads, edges)
    else:
        raise ValueError(
            f"Cannot load a {type(source).__name__}. Give a shipped model's name, a path, a state "
            "dict or a TransformerBridge."
        )
    _warn_at_chance(planner)
    return planner


def _read_vocab(vocab: Vocab) -> list[str]:
    if isinstance(vocab, set | frozenset):
        raise ValueError("vocab is a set, which has no order. List the tokens by their ids.")
    ordered = sorted(vocab, key=vocab.__getitem__) if isinstance(vocab, Mapping) else vocab
    tokens = [str(token) for token in ordered]
    count_nodes(tokens)
    return tokens


def _is_ours(path: Path) -> bool:
    if path.suffix != files.SUFFIX:
        return False
    return checkpoints.read_safetensors(path)[1].get("format") == checkpoints.FORMAT


def _as_stated(planner: Planner, stated: Mapping[str, object]) -> Planner:
    path = planner.path or "The model"
    recorded = vars(planner.config) | {"vocab": planner.vocab}
    for name, value in stated.items():
        if value is not None and value != recorded[name]:
            raise ValueError(f"{path} records that {name} is {recorded[name]}. Leave `{name}` out.")
    return planner


def _read_foreign(path: Path) -> Mapping[str, Tensor]:
    if path.suffix == files.SUFFIX or not path.is_file():
        return checkpoints.read_safetensors(path)[0]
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


def _size(
    tokens: int, context: int, vocab: list[str] | None, task: str, edges: int | None
) -> Layout:
    """The graphs that a model with so many tokens and positions takes."""
    vocab = vocab or usual_vocab((tokens - 3) // 2)
    if len(vocab) != tokens:
        raise ValueError(f"The model has {tokens} tokens, and vocab {len(vocab)}. List them all.")
    nodes, family = count_nodes(vocab), FAMILIES[find_task(task).main_family]
    fewest = family.edge_range(nodes)[0]
    edges = edges or max(fewest, family.edges_within(nodes, edges_that_fit(nodes, context)))
    layout = Layout(nodes, family.edge_count(nodes, edges), vocab)
    if layout.context > context:
        raise ValueError(
            f"{task} of {nodes} nodes and {edges} edges need {layout.context} positions, and the "
            f"model has {context}. Check `task` and `edges`."
        )
    return layout


def _from_bridge(
    model: "TransformerBridge", vocab: list[str] | None, task: str, edges: int | None
) -> Planner:
    from helpers.models import bridge

    if built_for := bridge.layout_of(model):
        vocab, edges = vocab or built_for.vocab, edges or built_for.edges
    layout = _size(model.cfg.d_vocab, model.cfg.n_ctx, vocab, task, edges)
    config = bridge.resized(Config(task, 1, 1, 1, layout.nodes, layout.edges), model)
    planner = Planner(Transformer.outline(config), encoder=layout)
    planner.model = model.eval()
    return planner


def _from_weights(
    weights: Weights, vocab: list[str] | None, task: str, heads: int | None, edges: int | None
) -> Planner:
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
    layout = _size(tokens, context, vocab, task, edges)
    layers = sum(name.endswith(".attn.q.weight") for name in weights)
    # Norms whose scales were folded into the next weights have none of their own.
    for norm in ("ln_final", *(f"blocks.{n}.ln{k}" for n in range(layers) for k in (1, 2))):
        weights.setdefault(f"{norm}.weight", torch.ones(width))
        weights.setdefault(f"{norm}.bias", torch.zeros(width))
    weights.setdefault("unembed.bias", torch.zeros(tokens))
    config = Config(task, layers, 1, width, layout.nodes, layout.edges)

    def with_heads(count: int) -> Planner:
        sized = replace(config, heads=count).with_sizes(context, inner // count, d_mlp)
        try:
            checkpoints.check_finite(weights)
            return Planner(Transformer.holding(sized, weights), encoder=layout)
        except ValueError as error:
            raise ValueError(f"Cannot use these weights: {error}. Check the file.") from None

    return with_heads(heads or _count_heads(with_heads, inner, find_task(task).heads))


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


def _first_steps(planner: Planner) -> tuple[Estimate, float]:
    """How often the first step is right where there is a wrong one, and how often a guess is."""
    problems = planner.sample(planner.task.families[0], 200)
    steps = [(problem, problem.right_steps(problem.start)) for problem in problems]
    steps = [(p, right) for p, right in steps if len(right) < len(p.children[p.start])] or steps
    guesses = planner.last_logits(planner.encode_prompts(p for p, _ in steps)).argmax(-1).tolist()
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
            "the order of `vocab`, and `task`, `heads` and `edges`. A state dict is taken to have "
            "GELU and LayerNorm; for anything else, load its TransformerBridge.",
            stacklevel=4,
        )
