"""`load`: a planner from our own checkpoint, or from anyone's weights."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import Tensor, nn

from helpers import files, registry
from helpers.inputs.arguments import OR_NONE, Flag, MaybeWhole, checked, choose
from helpers.inputs.formats import Format
from helpers.inputs.vocabularies import read_vocab
from helpers.interop.importing import (
    AS_A_BRIDGE,
    Claimed,
    Parts,
    from_bridge,
    from_gpt2,
    from_weights,
    read_gpt2,
    read_pickle,
    unwrapped,
)
from helpers.interop.model import Model
from helpers.interop.trial import ACTIVATIONS
from helpers.models.planner import Planner
from helpers.storage import checkpoints
from helpers.storage.checkpoints import Stored
from helpers.tasks.catalogue import find_task

Source = str | os.PathLike[str] | Mapping[str, Tensor] | nn.Module
Vocab = Iterable[str] | Mapping[str, int]
MaybeNorm = Annotated[
    Literal["rms"] | Flag | None, OR_NONE, Field(description="true for LayerNorm, false, or 'rms'")
]


@checked
def load(
    source: Source,
    vocab: Vocab | None = None,
    task: str | None = None,
    *,
    heads: MaybeWhole = None,
    nodes: MaybeWhole = None,
    edges: MaybeWhole = None,
    loops: MaybeWhole = None,
    format: Format | None = None,
    norm: MaybeNorm = None,
    activation: str | None = None,
) -> Planner:
    """A planner for a shipped model, a checkpoint, or someone else's weights.

    Args:
        source: A shipped model's name, `handbuilt`, our checkpoint's path, or a folder that
            `export` wrote. Or, with `vocab`: a state dict under TransformerLens's old or new names
            or GPT-2's (in memory, .pt or .safetensors); a GPT2LMHeadModel or its folder; or a
            TransformerBridge, which becomes `planner.model`.
        vocab: The tokens in the order of their ids, or a mapping from token to id.
        task: What the weights were trained on: `trees` (the default), `scc` or `graphs`. With
            `language`, `source` is the name or folder of any Hugging Face causal model.
        heads: Heads a layer. The new names do not record it, so by default it is found by trial.
        nodes, edges: For the graphs model, the largest graph that `planner.model` is to take. For
            someone else's, `edges` is the length of the lists trained on: by default, as many as
            the context holds.
        loops: How many times the graphs model runs its looped block.
        format: How its problems are written, if not as in the paper or in our English.
        norm: For a state dict: True for LayerNorm, False for none, or `rms`. If it has no norm
            keys, this is found by trial, and must be given where that is not clear.
        activation: For a state dict: `gelu`, `gelu_new`, `relu` or `silu`. By default it is GELU,
            and weights that do better with another are refused.

    It warns if imported weights choose their first step no better than chance.

    >>> ours = load("trees")
    >>> load(ours.model.state_dict(), vocab=ours.vocab, task="trees")
    Planner(task='trees', layers=6, heads=1, width=128, nodes=16, edges=15)
    """
    if format is not None and not isinstance(format, Format):
        raise ValueError(f"format is {format!r}. Give a `helpers.Format(edge, query, step)`.")
    tokens = None if vocab is None else read_vocab(vocab)
    stated = {"vocab": tokens, "task": task, "heads": heads, "edges": edges, "format": format}
    stated |= {"nodes": nodes, "loops": loops, "norm": norm, "activation": activation}
    claimed = Claimed(task, tokens, edges, format)
    if activation is not None:
        choose("activation", activation, ACTIVATIONS)
    if task is not None:
        find_task(task)
    pretrained = task in registry.PRETRAINED and registry.find(
        registry.PRETRAINED, task, "load_pretrained"
    )
    if source == "handbuilt":
        return _as_stated(registry.find(registry.PUBLIC, source)(), stated)
    if isinstance(source, str | os.PathLike):
        path = files.checkpoint_path(source)
        if pretrained and not path.is_file():
            return _as_stated(pretrained(os.fspath(source), format), stated)
        if (path / "config.json").is_file():
            source = read_gpt2(path, claimed)
        elif tokens and path.suffix != files.SUFFIX and path.is_file():
            source = read_pickle(path)
        elif (stored := checkpoints.read_stored(path, foreign=bool(pretrained or tokens))).info:
            return _as_stated(_from_checkpoint(stored, path, stated), stated)
        elif pretrained and path.name == files.ADAPTER:  # someone else's
            return _as_stated(pretrained(os.fspath(source), format), stated)
        else:
            source = stored.weights
    if pretrained:
        raise ValueError(
            f"For the task {task!r}, give a Hugging Face model's name or folder. To make a folder, "
            "call `save_pretrained(folder)` on the model and on its tokenizer."
        )
    checked_after = ["nodes", "loops", "heads", "norm", "activation"]
    if isinstance(source, Mapping):
        planner = from_weights(unwrapped(source), claimed, Parts(heads, norm, activation))
        checked_after = ["nodes", "loops"]
    elif isinstance(source, nn.Module) and hasattr(source, "hook_dict"):
        planner = from_bridge(source, claimed)
    elif _is_gpt2(source):
        planner = from_gpt2(source, claimed)
    else:
        advice = (
            "Give a shipped model's name, a path, a state dict, a GPT-2 or a TransformerBridge."
        )
        advice = AS_A_BRIDGE if isinstance(source, nn.Module) else advice
        raise ValueError(f"Cannot load a {type(source).__name__}. {advice}")
    return _as_stated(planner, {name: stated[name] for name in checked_after})


def _is_gpt2(source: object) -> bool:
    from transformers import GPT2LMHeadModel

    return isinstance(source, GPT2LMHeadModel)


def _from_checkpoint(stored: Stored, path: Path, stated: Mapping[str, object]) -> Any:
    if stored.kind:
        return registry.find(registry.KINDS, stored.kind, "load")(stored, path, stated)
    kind = Model if stored.info["config"]["task"] == checkpoints.OWN_TASK else Planner
    return kind(stored.model(), stored.info, path)


def _as_stated(planner: Planner, stated: Mapping[str, object]) -> Planner:
    path = planner.path or "The model"
    recorded = vars(planner.config) | {"vocab": planner.vocab}
    recorded["format"] = getattr(planner, "format", None)
    recorded["loops"] = getattr(planner, "loops", None)
    recorded["activation"] = planner.config.activation
    if planner.is_foreign:
        recorded["activation"] = planner.model.cfg.act_fn
    if stated.get("loops") is not None and recorded["loops"] is None:
        raise ValueError(f"{path} has no looped block, as 'graphs' has. Leave `loops` out.")
    for name, value in stated.items():
        if value is not None and value != recorded[name]:
            raise ValueError(f"{path} records that {name} is {recorded[name]}. Leave `{name}` out.")
    return planner
