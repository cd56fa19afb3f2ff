"""Writing files so that a crash or a full disk leaves the old file whole, and no input is written over."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compnets._support.errors import CompnetsError


@dataclass
class _Command:
    """The files of the command that is running."""

    inputs: set[Path] = field(default_factory=set)
    outputs: set[Path] = field(default_factory=set)
    on_reading: Callable[[Path], None] | None = None


_command: ContextVar[_Command | None] = ContextVar("command", default=None)


def home() -> Path:
    """Where counterexamples and caches go."""
    return Path(os.environ.get("COMPNETS_HOME") or ".compnets")


@contextmanager
def guarding_inputs(on_reading: Callable[[Path], None] | None = None) -> Iterator[None]:
    """Within this, a file that was read cannot be written. Every command runs in it.

    A worker gives `on_reading`, to tell the command that started it.
    """
    token = _command.set(_Command(on_reading=on_reading))
    try:
        yield
    finally:
        _command.reset(token)


def protect(path: Path) -> None:
    """Note that the command reads this file. Every reader of a user's file calls this."""
    if command := _command.get():
        command.inputs.add(path.absolute())
        if command.on_reading:
            command.on_reading(path.absolute())
        for output in command.outputs:
            _refuse_overwriting(output, [path])


def unprotect(path: Path) -> None:
    """Allow the command to replace a file of our own that it read in order to update it."""
    if command := _command.get():
        command.inputs.discard(path.absolute())


def write_atomically(path: Path, content: bytes) -> None:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
            return  # as when a replay finds its own counterexample again
    with replacing(path) as draft:
        draft.write_bytes(content)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only once it is whole."""
    _require_no_input(path)
    try:
        if _is_stream(path):
            yield path
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            yield draft
            with draft.open("r+b") as file:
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
    protect(path)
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
    _require_no_input(path)
    if command := _command.get():
        command.outputs.add(path)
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


def _require_no_input(path: Path) -> None:
    if (command := _command.get()) is None:
        return
    _refuse_overwriting(path, command.inputs)
    if path.resolve().suffix == ".py" and path.exists():  # a model may import it at any time
        raise CompnetsError(f"writing {path} would overwrite a file of Python code; choose another place")


def _refuse_overwriting(output: Path, inputs: Iterable[Path]) -> None:
    """Files are compared, not names: there are links, and disks that ignore case."""
    if not output.is_file():
        return
    for each in inputs:
        with suppress(OSError):
            if output.samefile(each):
                raise CompnetsError(
                    f"writing {output} would overwrite a file that this command reads; choose another place"
                )


def _is_stream(path: Path) -> bool:
    """Pipes and devices such as /dev/stdout are written to, never replaced."""
    return path.is_fifo() or path.is_char_device()
