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
from helpers.models.encoders import count_nodes, usual_vocab
from helpers.models.formats import EDGE_LIST
from helpers.models.looped import Design, Looped
from helpers.models.transformer import Config, Transformer
from helpers.tasks.catalogue import GRAPHS, find_task

FORMAT = "planning-circuits"
FIELDS = ("config", "vocab", "recipe", "seed", "commit", "step", "log", "machine")
HEADER = ("format", "format_version")
# The seal covers the rest of the metadata. It alone is not JSON, so it cannot pass for a user's own
# key if its name is damaged.
SEAL = "metadata_digest"
UNTRAINED: dict[str, object] = {"recipe": None, "seed": None, "step": 0, "log": [], "machine": ""}
OPTIMISER = "optimiser."  # prefix of the tensors that make a checkpoint a training state
Info = dict[str, Any]  # the metadata, as docs/formats.md describes it


class Damaged(ValueError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(path, cause)

    def __str__(self) -> str:
        path, cause = self.args
        return (
            f"{path} is damaged ({cause}). Copy it again. To train it again, pass "
            "overwrite=True, or delete it."
        )


class Stored(NamedTuple):
    """What a file holds: an ordinary transformer, a looped one, or a language model's adapter."""

    weights: dict[str, Tensor]
    info: Info
    optimiser: dict[str, Tensor]  # empty unless it is an unfinished run

    @property
    def is_adapter(self) -> bool:
        return "lora" in self.info.get("config", ())

    @property
    def is_looped(self) -> bool:
        return "looped" in self.info.get("config", ())

    @property
    def is_ordinary(self) -> bool:
        return not (self.is_adapter or self.is_looped)

    def looped(self) -> Looped:
        with torch.device("meta"):
            net = Looped(Design(**self.info["config"]["looped"]))
        net.load_state_dict(self.weights, assign=True)
        return net

    def model(self) -> Transformer:
        """That of an unfinished run has only the layers then switched on."""
        net = _build(self.info, self.weights)
        if not self.optimiser:
            return net
        left = self.info["step"]
        for steps, layers, *_ in self.info["recipe"]["stages"]:
            net.in_use, left = tuple(layers), left - steps
            if left <= 0:
                break
        return Transformer.holding(net.config, net.weights())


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
    config = net.config.stored()
    about = {"config": config, "vocab": list(vocab or net.config.encoder.vocab)}
    write(path, weights, about, notes, optimiser)


def save_looped(
    path: Path,
    net: Looped,
    nodes: int,
    edges: int,
    notes: Info,
    optimiser: Mapping[str, Tensor] | None = None,
) -> None:
    """The same for a looped model, with the size of graph that it is expanded for by default."""
    config = {"task": GRAPHS.name, "nodes": nodes, "edges": edges, "looped": asdict(net.design)}
    about = {"config": config, "vocab": usual_vocab(EDGE_LIST, nodes)}
    write(path, net.state_dict(), about, notes, optimiser)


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
    files.write(path, safetensors.torch.save(tensors, metadata | {SEAL: digest({}, metadata)}))


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        path.open("rb").close()  # safetensors calls a file that it may not read "not found"
    except (FileNotFoundError, IsADirectoryError):
        shipped = ", ".join(map(repr, files.SHIPPED))
        raise FileNotFoundError(
            f"There is no checkpoint at {path}. Give {shipped} or a .safetensors file. For a "
            "Hugging Face model, also give task='language'."
        ) from None
    require_memory(2 * path.stat().st_size, f"Reading {path}", "Use a larger machine.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
            return tensors, dict(file.metadata() or {})
    except safetensors.SafetensorError as error:
        raise Damaged(
            path,
            f"it is truncated or not a safetensors file: {error}. For someone else's weights, "
            "also give `vocab`",
        ) from None


def _build(info: Info, weights: dict[str, Tensor]) -> Transformer:
    if "lora" in info["config"]:
        raise ValueError("That file tunes a language model. Use it with the task 'language'.")
    config = Config.from_stored(info["config"])
    # Each of these would be slow to outline if it were huge.
    if config.layers > len(weights) or config.nodes != count_nodes(info["vocab"], config.format):
        raise ValueError(f"its tensors and vocabulary do not have the shapes of {config}")
    if config.edges > len(weights["pos_embed.weight"]):
        raise ValueError(f"the shape of pos_embed.weight is too small for {config}")
    return Transformer.holding(config, weights)


def read_stored(path: Path, foreign: bool = False) -> Stored:
    """A checkpoint, training state or adapter of ours, checked.

    With `foreign`, someone else's file is not refused: it gives its tensors, and no `info`.
    """
    tensors, metadata = read_safetensors(path)
    seal, version = metadata.pop(SEAL, None), metadata.get("format_version", "")
    if seal is not None and seal != digest({}, metadata):
        newer = ". Or it is of a newer format: upgrade" * (version != str(files.FORMAT_VERSION))
        raise Damaged(path, f"its metadata do not match their digest{newer}")
    if metadata.get("format") != FORMAT:
        if foreign:
            return Stored(tensors, {}, {})
        raise ValueError(
            f"{path} is not a {FORMAT} checkpoint. Give a file written by `helpers.train` or "
            "`planner.save`; or for someone else's weights, also give `vocab`."
        )
    files.check_version(path, int(version) if version.isdigit() else version)
    if missing := {*FIELDS} - metadata.keys():
        raise Damaged(path, f"its metadata lack {sorted(missing)}")
    try:
        info = {key: json.loads(text) for key, text in metadata.items() if key not in HEADER}
        return _checked(tensors, info)
    except (ArithmeticError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise Damaged(path, error if type(error) is ValueError else repr(error)) from None


def _checked(tensors: dict[str, Tensor], info: Info) -> Stored:
    state = {name for name in tensors if name.startswith(OPTIMISER)}
    weights = {name: tensor.float() for name, tensor in tensors.items() if name not in state}
    stored = Stored(weights, info, {name.removeprefix(OPTIMISER): tensors[name] for name in state})
    find_task(info["config"]["task"])
    if stored.is_looped:
        stored.looped()
    elif stored.is_ordinary:
        _build(info, weights)
    check_finite(tensors)
    about = {key: info[key] for key in ("config", "vocab")}
    if "digest" in info and info["digest"] != digest(tensors, about):
        raise ValueError("its tensors do not match their digest")
    return stored
