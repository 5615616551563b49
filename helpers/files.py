"""Where shipped files are, and how results are written."""

import hashlib
import json
import os
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parent
# A wheel carries notebooks/, checkpoints/ and data/ inside the package.
ROOT = PACKAGE if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent
SHIPPED = ("trees", "scc")
FORMAT_VERSION = 1  # of every stored format; see docs/formats.md


def checkpoint_path(name: str | os.PathLike[str]) -> Path:
    return ROOT / "checkpoints" / f"{name}.safetensors" if name in SHIPPED else Path(name)


def example(name: str) -> str:
    """A prompt from data/examples.json."""
    return str(json.loads((ROOT / "data" / "examples.json").read_text(encoding="utf-8"))[name])


def write(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replace the file whole or not at all."""
    path = Path(path)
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


def check_version(path: Path, version: object) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. If the file is newer, upgrade planning-circuits."
        )


def write_record(path: str | os.PathLike[str], **fields: Any) -> None:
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
