"""How a run's files are written: with a version, and atomically, so that a kill leaves the old file or the new one."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from spec_exec.errors import StorageError

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"

_NOTES_KEY = "spec_exec"  # in a safetensors file's metadata


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Has `write` fill a file beside `path`, which then takes its place."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        partial.touch()
        usual_mode = partial.stat().st_mode
        write(partial)
        partial.chmod(usual_mode)  # safetensors would let only the owner read it
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"Cannot write {path}: {error}. Free some disk, and run the same command again.") from None
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda partial: partial.write_text(text, "utf-8"))


def write_json(path: Path, content: dict[str, Any], indent: int | None = None) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION} | content, indent=indent) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return _check_version(json.loads(path.read_bytes()), path)
    except (OSError, ValueError) as error:
        raise _damaged(path, error) from None


def write_tensors(path: Path, tensors: dict[str, Tensor], notes: dict[str, Any] | None = None) -> None:
    """Writes a safetensors file. `notes` go into its metadata, and so can never be out of step with the tensors."""
    metadata = {"format": "pt", _NOTES_KEY: json.dumps({"format_version": FORMAT_VERSION} | (notes or {}))}
    write_atomically(path, lambda partial: save_file(tensors, partial, metadata))


def read_notes(path: Path) -> dict[str, Any]:
    """Returns the `notes` with which a safetensors file was written."""
    try:
        with safe_open(path, "pt") as file:
            return _check_version(json.loads((file.metadata() or {})[_NOTES_KEY]), path)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise _damaged(path, error) from None


def _check_version(content: Any, path: Path) -> dict[str, Any]:
    """Returns a file's content without its version, which must be the one that this release reads."""
    if not isinstance(content, dict) or "format_version" not in content:
        raise ValueError("it has no format_version")
    version = content.pop("format_version")
    if version != FORMAT_VERSION:
        raise StorageError(f"{path} has format version {version!r:.20}, which this release cannot read. Upgrade it.")
    return content


def _damaged(path: Path, error: Exception) -> StorageError:
    return StorageError(f"{path} is damaged ({error}). Restore it, or start anew with another --out.")
