"""Writing files so that a crash or a full disk leaves the old file whole."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from compnets._support.errors import CompnetsError


def home() -> Path:
    """Where counterexamples and caches go."""
    return Path(os.environ.get("COMPNETS_HOME") or ".compnets")


def write_atomically(path: Path, content: bytes) -> None:
    try:
        if _is_stream(path):
            path.write_bytes(content)
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            with suppress(OSError):
                draft.unlink()
    except OSError as error:
        raise CompnetsError(f"cannot write {path}: {error.strerror or error}") from error


def write_json(path: Path, data: object) -> None:
    write_atomically(path, (json.dumps(data, indent=2, allow_nan=False) + "\n").encode())


def read_versioned(path: Path, newest: int, keys: Iterable[str]) -> dict[str, Any]:
    """One of our JSON files, refused if it is damaged or comes from a later release."""
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise CompnetsError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CompnetsError(f"{path} is damaged: it is not JSON ({error})") from error
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise CompnetsError(f"{path} was not written by compnets")
    if data["format"] > newest:
        raise CompnetsError(
            f"{path} has format {data['format']}; upgrade compnets, which reads up to {newest}"
        )
    if missing := [key for key in keys if key not in data]:
        raise CompnetsError(f"{path} is damaged or is another kind of file: it has no {missing[0]!r}")
    return data


def require_writable(path: Path) -> None:
    """Refuse an output file before the work that would fill it."""
    if path.is_dir():
        raise CompnetsError(f"cannot write {path}: it is a folder")
    if _is_stream(path):
        return
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir():
        raise CompnetsError(f"cannot write {path}: {folder} is not a folder")
    if not os.access(folder, os.W_OK):
        raise CompnetsError(f"cannot write {path}: no permission to write in {folder}")


def file_name(name: str) -> str:
    """A safe file name that no other name shares, even on a disk that ignores case."""
    plain = re.sub(r"[^a-z0-9_-]+", "-", name.lower()).strip("-")[:60]
    return (
        plain
        if name and plain == name
        else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}".lstrip("-")
    )


def _is_stream(path: Path) -> bool:
    """Pipes and devices such as /dev/stdout are written to, never replaced."""
    return path.is_fifo() or path.is_char_device()
