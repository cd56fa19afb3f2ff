"""Our models on disk: safetensors, with a JSON header that names the kind of model and the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from compnets._errors import CompnetsError
from compnets._files import write_atomically
from compnets._tensors import serialise


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], kind: str, version: int, header: Mapping[str, Any]
) -> None:
    write_atomically(
        path, serialise(tensors, {"compnets": json.dumps({"format": version, "kind": kind, **header})})
    )


def read_tensors(path: Path, kind: str, newest: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = json.loads(file.metadata()["compnets"])
            if header["kind"] != kind:
                raise CompnetsError(f"{path} holds a {header['kind']}, not a {kind}")
            if header["format"] > newest:
                raise CompnetsError(
                    f"{path} has format {header['format']}; upgrade compnets, which reads up to {newest}"
                )
            return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise CompnetsError(f"{path} is damaged, or is not a {kind} that compnets saved") from error
