"""Checkpoints and training state, both as safetensors with JSON in the metadata."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from helpers import files
from helpers.models.transformer import Config, Transformer
from helpers.training.recipes import Recipe

FORMAT = "planning-circuits"
FIELDS = ("config", "vocab", "recipe", "seed", "commit", "step", "log", "machine")
OPTIMISER = "optimiser."  # prefix of the tensors that make a checkpoint a training state


def save(
    path: Path,
    net: Transformer,
    recipe: Recipe,
    notes: dict[str, Any],
    optimiser: dict[str, Tensor] | None = None,
) -> None:
    """Write a checkpoint, or with the optimiser's tensors a state that training can resume."""
    tensors = net.weights() if optimiser is None else net.state_dict()
    tensors |= {OPTIMISER + name: tensor for name, tensor in (optimiser or {}).items()}
    fields = {
        "format_version": files.FORMAT_VERSION,
        "config": asdict(net.config),
        "vocab": net.config.layout.vocab,
        "recipe": asdict(recipe),
        "seed": recipe.seed,
        "commit": files.code_commit(),
        **notes,
    }
    metadata = {"format": FORMAT} | {key: json.dumps(value) for key, value in fields.items()}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    files.write(path, safetensors.torch.save(tensors, metadata))


def read(path: Path) -> tuple[Transformer, dict[str, Any], dict[str, Tensor]]:
    """The model, the metadata, and the optimiser's tensors if there are any."""
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no checkpoint at {path}. Give 'trees', 'scc' or a .safetensors file."
        )
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = dict(file.metadata() or {})
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or not a safetensors file ({error}). Copy or train it again."
        ) from None
    if metadata.pop("format", None) != FORMAT:
        raise ValueError(
            f"{path} is not a {FORMAT} checkpoint. Give a file written by `helpers.train`."
        )
    version = metadata.get("format_version", "")
    files.check_version(path, int(version) if version.isdigit() else version)
    names = [name for name in tensors if name.startswith(OPTIMISER)]
    optimiser = {name.removeprefix(OPTIMISER): tensors.pop(name) for name in names}
    try:
        info = {key: json.loads(metadata[key]) for key in FIELDS}
        net = Transformer(Config(**info["config"]))
        net.load_state_dict(tensors)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Copy or train it again.") from None
    return net, info, optimiser
