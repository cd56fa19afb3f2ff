"""An experiment's folder: who may use it, and where each cell keeps its files."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from compnets._support.errors import CompnetsError
from compnets._support.files import file_name, read_versioned, require_writable, unprotect, write_json
from compnets.protocols.runner.sources import Code, changed_among

MANIFEST_FORMAT = 1
CELL_FORMAT = 1
STARTED = ".started"  # in a cell's folder, from when a user's loop starts until the cell is settled

Key = tuple[str, int]  # arm and seed


def cell_folder(folder: Path, key: Key) -> Path:
    return folder / "cells" / file_name(key[0]) / f"seed-{key[1]}"


def read_cell(folder: Path, key: Key) -> dict[str, Any] | None:
    path = cell_folder(folder, key) / "cell.json"
    if not path.exists():
        return None
    try:
        return read_versioned(
            path, CELL_FORMAT, ("arm", "seed", "status", "error", "result", "environment", "seconds")
        )
    except CompnetsError as error:
        raise CompnetsError(f"{error}. Delete it to run that cell again") from error


def is_settled(record: Mapping[str, Any] | None) -> bool:
    """A crash may be the machine's fault, so it is tried again. A divergence is a result."""
    return record is not None and record["status"] != "crashed"


@contextmanager
def claim(folder: Path, config: Mapping[str, Any], code: Code) -> Iterator[list[int]]:
    """Hold the folder for one run of this configuration and code. The lock dies with the process.

    More seeds extend a folder. It gives the smaller numbers of seeds that the folder had before.
    """
    manifest = folder / "experiment.json"
    if not manifest.exists():
        require_writable(manifest)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise CompnetsError(
            f"{folder} is in use by another run; wait for it, or choose another folder"
        ) from error
    try:
        earlier: list[int] = []
        if manifest.exists():
            held = read_versioned(manifest, MANIFEST_FORMAT, ["config"])
            earlier, seeds = held.get("extended_from", []), held["config"].get("seeds")
            extends = isinstance(seeds, int) and seeds < config["seeds"] and "max_seeds" not in config
            _require_same(folder, held["config"] | ({"seeds": config["seeds"]} if extends else {}), config)
            _refuse_change(
                folder,
                code.changed(
                    held.get("code", {}), held["config"]["source"].values(), manifest.stat().st_mtime
                ),
            )
            earlier = [*earlier, seeds] if extends else earlier
            unprotect(manifest)
        elif taken := [name for name in ("result.json", "cells") if (folder / name).exists()]:
            raise CompnetsError(
                f"{folder} holds {taken[0]} from an unknown configuration; choose another folder"
            )
        extended = {"extended_from": earlier} if earlier else {}
        write_json(manifest, {"format": MANIFEST_FORMAT, "config": config, "code": code.digests, **extended})
        yield earlier
    finally:
        lock.release()


def require_same_imports(folder: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Of the modules that only the cells themselves were seen to import."""
    for imported in {json.dumps(record.get("imported", {})) for record in records}:
        _refuse_change(folder, changed_among(json.loads(imported)))


def _refuse_change(folder: Path, changed: str | None) -> None:
    if changed:
        raise CompnetsError(
            f"{folder} holds results of other code: {changed} has changed since they were made. "
            "Choose another folder"
        )


def _require_same(folder: Path, held: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for key in (*wanted, *held):
        if held.get(key) != wanted.get(key):
            was, now = (json.dumps(config.get(key))[:200] for config in (held, wanted))
            raise CompnetsError(
                f"{folder} holds another configuration: {key} was {was} and is now {now}. "
                "Choose another folder"
            )
