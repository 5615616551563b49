"""Checkpoints and training state, both as safetensors with JSON in the metadata."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from helpers import files
from helpers.limits import require_memory
from helpers.models.encoders import count_nodes
from helpers.models.transformer import Config, Transformer
from helpers.tasks.catalogue import find_task

FORMAT = "planning-circuits"
FIELDS = ("config", "vocab", "recipe", "seed", "commit", "step", "log", "machine")
LATER_FIELDS = ("digest", "init_digest")  # a file may predate these
UNTRAINED: dict[str, object] = {"recipe": None, "seed": None, "step": 0, "log": [], "machine": ""}
OPTIMISER = "optimiser."  # prefix of the tensors that make a checkpoint a training state
Info = dict[str, Any]  # the metadata, as docs/formats.md describes it


class Checkpoint(NamedTuple):
    net: Transformer
    info: Info
    optimiser: dict[str, Tensor]  # empty unless it is an unfinished run


class Stored(NamedTuple):
    """What a file holds, whether that is a whole model or a language model's adapter."""

    weights: dict[str, Tensor]
    info: Info
    optimiser: dict[str, Tensor]


def digest(tensors: Mapping[str, Tensor], about: object = None) -> str:
    """A SHA-256 of the tensors' names, shapes and bytes, and of what says how to read them."""
    total = hashlib.sha256(json.dumps(about, sort_keys=True).encode())
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu()
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        total.update(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return total.hexdigest()


def check_finite(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinite values")


def save(
    path: Path,
    net: Transformer,
    notes: Info,
    optimiser: Mapping[str, Tensor] | None = None,
    vocab: Sequence[str] | None = None,
) -> None:
    """Write a checkpoint, or with the optimiser's tensors a state that training can resume."""
    weights = net.weights() if optimiser is None else net.state_dict()
    config = {name: value for name, value in asdict(net.config).items() if value is not None}
    about = {"config": config, "vocab": list(vocab or net.config.layout.vocab)}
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
    fields = {"format_version": files.FORMAT_VERSION, **UNTRAINED, **notes, **about}
    fields |= {
        "commit": notes.get("commit") or files.code_commit(),
        "digest": digest(tensors, about),
    }
    metadata = {"format": FORMAT} | {key: json.dumps(value) for key, value in fields.items()}
    files.write(path, safetensors.torch.save(tensors, metadata))


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    if not path.is_file():
        shipped = ", ".join(map(repr, files.SHIPPED))
        raise FileNotFoundError(
            f"There is no checkpoint at {path}. Give {shipped} or a .safetensors file. For a "
            "Hugging Face model, also give task='language'."
        )
    require_memory(2 * path.stat().st_size, f"Reading {path}", "Use a larger machine.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
            return tensors, dict(file.metadata() or {})
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or not a safetensors file ({error}). Copy or train it again. "
            "For someone else's weights, also give `vocab`."
        ) from None


def _build(info: Info, weights: dict[str, Tensor]) -> Transformer:
    config = Config(**info["config"])
    # Each of these would be slow to outline if it were huge.
    if config.layers > len(weights) or config.nodes != count_nodes(info["vocab"]):
        raise ValueError(f"its tensors and vocabulary do not have the shapes of {config}")
    return Transformer.holding(config, weights)


def read_stored(path: Path) -> Stored:
    """A file's contents, checked."""
    tensors, metadata = read_safetensors(path)
    if metadata.get("format") != FORMAT:
        raise ValueError(
            f"{path} is not a {FORMAT} checkpoint. Give a file written by `helpers.train` or "
            "`planner.save`; or for someone else's weights, also give `vocab`."
        )
    version = metadata.get("format_version", "")
    files.check_version(path, int(version) if version.isdigit() else version)
    try:
        info = {key: json.loads(metadata[key]) for key in FIELDS}
        info |= {key: json.loads(metadata[key]) for key in LATER_FIELDS if key in metadata}
        weights = {name: t.float() for name, t in tensors.items() if not name.startswith(OPTIMISER)}
        if not find_task(info["config"]["task"]).in_words:
            _build(info, weights)
        check_finite(tensors)
        about = {key: info[key] for key in ("config", "vocab")}
        if "digest" in info and info["digest"] != digest(tensors, about):
            raise ValueError("its tensors do not match their digest")
    except (ArithmeticError, KeyError, TypeError, ValueError, RuntimeError) as error:
        reason = error if type(error) is ValueError else repr(error)
        raise ValueError(f"{path} is damaged ({reason}). Copy or train it again.") from None
    names = [name for name in tensors if name.startswith(OPTIMISER)]
    return Stored(weights, info, {name.removeprefix(OPTIMISER): tensors[name] for name in names})


def is_adapter(path: Path) -> bool:
    """Whether this is a file of ours that tunes a language model."""
    if not path.is_file() or read_safetensors(path)[1].get("format") != FORMAT:
        return False
    return "lora" in read_stored(path).info["config"]


def read(path: Path) -> Checkpoint:
    weights, info, optimiser = read_stored(path)
    if "lora" in info["config"]:
        raise ValueError(f"{path} tunes a language model. Use it with the task 'language'.")
    return Checkpoint(_build(info, weights), info, optimiser)


def read_model(path: Path) -> tuple[Transformer, Info]:
    """The model in a file. That of an unfinished run has only the layers then switched on."""
    net, info, optimiser = read(path)
    if optimiser:
        left = info["step"]
        for steps, layers, *_ in info["recipe"]["stages"]:
            net.in_use, left = tuple(layers), left - steps
            if left <= 0:
                break
        net = Transformer.holding(net.config, net.weights())
    return net, info
