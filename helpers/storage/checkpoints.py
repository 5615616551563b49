"""Checkpoints and training state, both as safetensors with JSON in the metadata."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from helpers import files, registry
from helpers.models.encoders import count_nodes
from helpers.models.transformer import Config, Transformer
from helpers.storage import sealed
from helpers.storage.sealed import (
    FORMAT,
    check_finite,
    digest,
)
from helpers.tasks.catalogue import find_task

UNTRAINED: dict[str, object] = {"recipe": None, "seed": None, "step": 0, "log": [], "machine": ""}
OPTIMISER = "optimiser."  # prefix of the tensors that make a checkpoint a training state
OWN_TASK = "own"  # that of a model which was trained on a user's own rows
Info = dict[str, Any]  # the metadata, as docs/formats.md describes it


class Stored(NamedTuple):
    """What a file holds."""

    weights: dict[str, Tensor]
    info: Info
    optimiser: dict[str, Tensor]  # empty unless it is an unfinished run

    @property
    def kind(self) -> str | None:
        """The study whose model it is, by `registry.KINDS`. `None` is a `Transformer`."""
        return next((kind for kind in registry.KINDS if kind in self.info.get("config", ())), None)

    def model(self) -> Transformer:
        """That of an unfinished run has only the layers then switched on."""
        if self.kind:
            task = self.info["config"]["task"]
            raise ValueError(f"That file holds a model for the task {task!r}, and for no other.")
        net = _build(self.info, self.weights)
        if not self.optimiser:
            return net
        left = self.info["step"]
        for steps, layers, *_ in self.info["recipe"]["stages"]:
            net.in_use, left = tuple(layers), left - steps
            if left <= 0:
                break
        return Transformer.holding(net.config, net.weights())


def save(
    path: Path,
    net: Transformer,
    notes: Info,
    optimiser: Mapping[str, Tensor] | None = None,
    vocab: Sequence[str] | None = None,
) -> None:
    """Write a checkpoint, or with the optimiser's tensors a state that training can resume."""
    weights = net.weights() if optimiser is None else net.state_dict()
    config = net.config.stored()
    about = {"config": config, "vocab": list(vocab or net.config.encoder.vocab)}
    write(path, weights, about, notes, optimiser)


def write(
    path: Path,
    weights: Mapping[str, Tensor],
    about: Info,
    notes: Info,
    optimiser: Mapping[str, Tensor] | None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """`about` has the `config` and the `vocab`, which the digest covers too."""
    tensors = {**weights, **{OPTIMISER + name: t for name, t in (optimiser or {}).items()}}
    tensors = {name: t.detach().to("cpu", dtype).contiguous() for name, t in tensors.items()}
    fields = {**UNTRAINED, **notes, **about, "digest": digest(tensors, about)}
    sealed.write(path, tensors, fields | {"commit": notes.get("commit") or files.code_commit()})


def _build(info: Info, weights: dict[str, Tensor]) -> Transformer:
    config = Config.from_stored(info["config"])
    # Each of these would be slow to outline if it were huge.
    nodes = config.nodes and count_nodes(info["vocab"], config.format)  # a user's task has none
    if config.layers > len(weights) or config.nodes != nodes:
        raise ValueError(f"its tensors and vocabulary do not have the shapes of {config}")
    if config.edges > len(weights["pos_embed.weight"]):
        raise ValueError(f"the shape of pos_embed.weight is too small for {config}")
    return Transformer.holding(config, weights)


def read_stored(path: Path, foreign: bool = False) -> Stored:
    """A checkpoint or training state of ours, checked.

    With `foreign`, someone else's file is not refused: it gives its tensors, and no `info`.
    """
    tensors, info = sealed.read(path)
    if not info:
        if foreign:
            return Stored(tensors, {}, {})
        raise ValueError(
            f"{path} is not a {FORMAT} checkpoint. Give a file written by `helpers.train` or "
            "`planner.save`; or for someone else's weights, also give `vocab`."
        )
    with sealed.as_damage(path):
        return _checked(tensors, info)


def _checked(tensors: dict[str, Tensor], info: Info) -> Stored:
    state = {name for name in tensors if name.startswith(OPTIMISER)}
    weights = {name: tensor.float() for name, tensor in tensors.items() if name not in state}
    stored = Stored(weights, info, {name.removeprefix(OPTIMISER): tensors[name] for name in state})
    if info["config"]["task"] != OWN_TASK:
        find_task(info["config"]["task"])
    if stored.kind:
        registry.find(registry.KINDS, stored.kind, "check")(stored)
    else:
        _build(info, weights)
    check_finite(tensors)
    about = {key: info[key] for key in ("config", "vocab")}
    if "digest" in info and info["digest"] != digest(tensors, about):
        raise ValueError("its tensors do not match their digest")
    return stored
