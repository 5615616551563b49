"""Tensors and their metadata in one safetensors file, with digests that show any damage."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from helpers import files
from helpers.inputs.limits import require_memory

FORMAT = "planning-circuits"
FIELDS = ("config", "vocab", "recipe", "seed", "commit", "step", "log", "machine")
HEADER = ("format", "format_version")
# The seal covers the rest of the metadata. It alone is not JSON, so it cannot pass for a user's own
# key if its name is damaged.
SEAL = "metadata_digest"


class Damaged(ValueError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(path, cause)

    def __str__(self) -> str:
        path, cause = self.args
        return (
            f"{path} is damaged ({cause}). Copy it again. To train it again, pass "
            "overwrite=True, or delete it."
        )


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


def checksum(weights: Iterable[Tensor]) -> str:
    """Tells whether weights have changed, quickly enough to be asked at every call."""
    total = xxhash.xxh3_128()
    for weight in weights:
        total.update(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


def write(path: Path, tensors: dict[str, Tensor], fields: Mapping[str, object]) -> None:
    fields = {**fields, "format_version": files.FORMAT_VERSION}
    metadata = {"format": FORMAT} | {key: json.dumps(value) for key, value in fields.items()}
    files.write(path, safetensors.torch.save(tensors, metadata | {SEAL: digest({}, metadata)}))


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """What `write` was given. Someone else's file has no fields."""
    tensors, metadata = read_safetensors(path)
    seal, version = metadata.pop(SEAL, None), metadata.get("format_version", "")
    if seal is not None and seal != digest({}, metadata):
        newer = ". Or it is of a newer format: upgrade" * (version != str(files.FORMAT_VERSION))
        raise Damaged(path, f"its metadata do not match their digest{newer}")
    if metadata.get("format") != FORMAT:
        return tensors, {}
    files.check_version(path, int(version) if version.isdigit() else version)
    if missing := {*FIELDS} - metadata.keys():
        raise Damaged(path, f"its metadata lack {sorted(missing)}")
    with as_damage(path):
        return tensors, {key: json.loads(t) for key, t in metadata.items() if key not in HEADER}


@contextmanager
def as_damage(path: Path) -> Iterator[None]:
    """Any failure to make sense of what was read is the file's."""
    try:
        yield
    except (ArithmeticError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise Damaged(path, error if type(error) is ValueError else repr(error)) from None
