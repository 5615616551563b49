"""Where shipped files are, and how results are written."""

import hashlib
import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

PACKAGE = Path(__file__).resolve().parent
# A wheel carries notebooks/, checkpoints/ and data/ inside the package.
ROOT = PACKAGE if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent
SHIPPED = ("trees", "scc", "graphs", "pruned", "language", "language-chains")
SECOND_SEED = ROOT / "checkpoints" / "language-second"
SUFFIX = ".safetensors"
ADAPTER = "adapter_model.safetensors"  # peft's name for the weights in an adapter's folder
Location = str | os.PathLike[str]
FORMAT_VERSION = 1  # of every stored format; see docs/formats.md


def expand(path: Location) -> Path:
    """A path as the user typed it, in which `~` is the home folder."""
    return Path(os.path.expanduser(path))  # pathlib's raises on a name such as `~draft`


def checkpoint_path(name: Location) -> Path:
    """The file that a shipped model's name, an adapter's folder or a file's own path stands for."""
    path = ROOT / "checkpoints" / name if name in SHIPPED else expand(name)
    if (path / ADAPTER).is_file():
        return path / ADAPTER
    return path.with_suffix(SUFFIX) if name in SHIPPED else path


def beside(checkpoint: Path, ending: str) -> Path:
    """A file that belongs to a checkpoint. Dots in its name, as in `lr0.001`, are kept."""
    return checkpoint.with_name(checkpoint.name.removesuffix(SUFFIX) + ending)


def protect_shipped(path: Path) -> None:
    shipped = *SHIPPED, SECOND_SEED
    if path.resolve() in [checkpoint_path(name).resolve() for name in shipped]:
        raise ValueError(
            f"{path} is a shipped model, which not even overwrite=True replaces. Give another "
            "path, such as 'results/mine.safetensors'."
        )


def example(name: str) -> str:
    """A prompt from data/examples.json."""
    return str(json.loads((ROOT / "data" / "examples.json").read_text(encoding="utf-8"))[name])


def write(path: Location, content: str | bytes) -> None:
    """Replace the file whole or not at all."""
    path = expand(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, busy: str) -> Iterator[None]:
    """Hold a lock file, or refuse with `busy`. The lock goes with the process, however it ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path).acquire(timeout=0)
    except Timeout:
        raise ValueError(busy) from None
    with lock:
        yield


def alone_in(out: Path) -> AbstractContextManager[None]:
    """Hold the folder against other commands."""
    return locked(out / ".lock", f"Another run is writing to {out}. Wait, or give another --out.")


def check_version(path: Path, version: object) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. If the file is newer, upgrade planning-circuits."
        )


def write_record(path: Location, **fields: object) -> None:
    write(path, json.dumps({"format_version": FORMAT_VERSION, **fields}, allow_nan=False) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = dict(json.loads(path.read_text(encoding="utf-8")))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}). Delete it to have it remade.") from None
    check_version(path, record.get("format_version"))
    return record


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def code_commit() -> str:
    """The commit of this checkout, or the one that pip installed from."""
    try:
        if (ROOT / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.check_output(
                command, cwd=ROOT, text=True, stderr=subprocess.PIPE
            ).strip()
        origin = metadata.distribution("planning-circuits").read_text("direct_url.json")
        return str(json.loads(origin or "{}")["vcs_info"]["commit_id"])
    except (OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError, KeyError):
        return "unknown"
