"""Counterexample files: safetensors, with a versioned JSON header. Nothing in them is pickled."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compnets._support.errors import CompnetsError
from compnets._support.files import home, write_atomically
from compnets._support.tensor_files import read_tensors
from compnets._support.tensors import serialise
from compnets.engine.results.verdict import Witness
from compnets.engine.sandbox.options import Options
from compnets.subjects.inputs import INPUT, Inputs

FORMAT = 3
NAME_PARTS = 60, 40  # letters of the subject and of the law that a file's name keeps
_ADVICE = ". Give the .safetensors file that `compnets check` named"


@dataclass(frozen=True)
class Saved:
    subject: str
    target: str | None
    inputs: Inputs | None
    law: str
    law_reference: str | None
    law_options: dict[str, Any]
    search: Options
    evidence: Witness
    channels: dict[str, str] | list[str]
    pad: int | None
    weights: str | None
    limits: dict[str, int]
    roles: dict[str, str]
    ranges: dict[str, Any]
    slots: dict[str, Any]
    axes: dict[str, str]
    model: str | None  # which of a script's models


def save(saved: Saved) -> Path:
    header = vars(saved) | {
        "inputs": saved.inputs and vars(saved.inputs),
        "search": {"seed": saved.search.seed, "effort": saved.search.effort},
        "evidence": saved.evidence.details,
    }
    text = json.dumps({"format": FORMAT, **header})
    content = serialise(saved.evidence.tensors, {"compnets": text})
    # Named by content: the same failure is stored once, and no failure replaces another.
    title = f"{Path(saved.subject).name[-NAME_PARTS[0] :]}-{saved.law[: NAME_PARTS[1]]}"
    stem = re.sub(r"[^A-Za-z0-9]+", "-", title).strip("-")
    path = home() / "counterexamples" / f"{stem}-{hashlib.sha256(content).hexdigest()[:8]}.safetensors"
    write_atomically(path, content)
    return path


def read(path: Path) -> Saved:
    if path.is_dir():
        raise CompnetsError(f"{path} is a folder, not a counterexample")
    header, tensors = read_tensors(path, "counterexample", FORMAT, _ADVICE)
    # Version 1 has one input, without its name.
    tensors = {f"{key}/{INPUT}" if key in ("x", "other") else key: value for key, value in tensors.items()}
    try:
        return Saved(
            str(header["subject"]),
            header["target"] and str(header["target"]),
            header["inputs"] and Inputs(**header["inputs"]),
            str(header["law"]),
            header["law_reference"] and str(header["law_reference"]),
            dict(header["law_options"]),
            Options(int(header["search"]["seed"]), float(header["search"]["effort"])),
            Witness(tensors, dict(header["evidence"])),
            header.get("channels", []),
            header.get("pad"),
            header.get("weights"),
            dict(header.get("limits", {})),
            dict(header.get("roles", {})),
            dict(header.get("ranges", {})),
            dict(header.get("slots", {})),
            dict(header.get("axes", {})),
            header.get("model") and str(header["model"]),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise CompnetsError(f"{path} is damaged or is not a counterexample{_ADVICE}") from error
