"""Counterexample files: safetensors, with a versioned JSON header. Nothing in them is pickled."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors

from compnets._support.errors import CompnetsError
from compnets._support.files import home, write_atomically
from compnets._support.tensors import serialise
from compnets.engine.law import Evidence, Search
from compnets.subjects.inputs import Inputs

COUNTEREXAMPLE_FORMAT = 1


@dataclass(frozen=True)
class Saved:
    subject: str
    target: str | None
    inputs: Inputs
    law: str
    law_reference: str | None
    law_options: dict[str, Any]
    search: Search
    evidence: Evidence
    channels: dict[str, str] | list[str]
    pad: int | None
    weights: str | None


def save(saved: Saved) -> Path:
    header = vars(saved) | {
        "inputs": vars(saved.inputs),
        "search": vars(saved.search),
        "evidence": saved.evidence.details,
    }
    text = json.dumps({"format": COUNTEREXAMPLE_FORMAT, **header})
    content = serialise(saved.evidence.tensors, {"compnets": text})
    # Named by content: the same failure is stored once, and no failure replaces another.
    stem = re.sub(r"[^A-Za-z0-9]+", "-", f"{Path(saved.subject).name[-60:]}-{saved.law[:40]}").strip("-")
    path = home() / "counterexamples" / f"{stem}-{hashlib.sha256(content).hexdigest()[:8]}.safetensors"
    write_atomically(path, content)
    return path


def read(path: Path) -> Saved:
    if not path.is_file():
        raise CompnetsError(
            f"{path} is a folder, not a counterexample" if path.is_dir() else f"no such file: {path}"
        )
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = json.loads(file.metadata()["compnets"])
            if header["format"] != COUNTEREXAMPLE_FORMAT:
                raise CompnetsError(
                    f"{path} has format {header['format']}; this compnets reads format "
                    f"{COUNTEREXAMPLE_FORMAT}"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        return Saved(
            str(header["subject"]),
            header["target"] and str(header["target"]),
            Inputs(**header["inputs"]),
            str(header["law"]),
            header["law_reference"] and str(header["law_reference"]),
            dict(header["law_options"]),
            Search(int(header["search"]["seed"]), float(header["search"]["effort"])),
            Evidence(tensors, dict(header["evidence"])),
            header.get("channels", []),
            header.get("pad"),
            header.get("weights"),
        )
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise CompnetsError(
            f"{path} is damaged or is not a counterexample. Give the .safetensors file "
            "that `compnets check` named"
        ) from error
