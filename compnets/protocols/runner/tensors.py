"""Weights and checkpoints on disk: safetensors, with everything else as JSON in its header."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets._support.files import write_atomically
from compnets._support.tensors import serialise

CHECKPOINT_FORMAT = 1


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    write_atomically(path, serialise(tensors, metadata))


def save_state(path: Path, state: object) -> None:
    tensors: dict[str, Tensor] = {}
    header = {"format": CHECKPOINT_FORMAT, "state": _pack(state, tensors)}
    save_tensors(path, tensors, {"compnets": json.dumps(header)})


def load_state(path: Path) -> Any:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = json.loads(file.metadata()["compnets"])
            if header["format"] > CHECKPOINT_FORMAT:
                raise CompnetsError(
                    f"{path} has format {header['format']}; upgrade compnets to resume from it"
                )
            return _unpack(header["state"], file)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CompnetsError(f"{path} is damaged; delete it to train that cell from the start") from error


def _pack(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[str(len(tensors))] = torch.view_as_real(value) if value.is_complex() else value
        return {"complex" if value.is_complex() else "tensor": str(len(tensors) - 1)}
    if isinstance(value, Mapping):  # as pairs, since an optimiser's keys are numbers
        return {"pairs": [[key, _pack(item, tensors)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_pack(item, tensors) for item in value]}
    if isinstance(value, list):
        return [_pack(item, tensors) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    raise CompnetsError(
        f"a checkpoint cannot hold a {type(value).__name__}, which the model or optimiser keeps"
    )


def _unpack(value: Any, file: Any) -> Any:
    match value:
        case {"tensor": name}:
            return file.get_tensor(name).clone()
        case {"complex": name}:
            return torch.view_as_complex(file.get_tensor(name).clone())
        case {"pairs": pairs}:
            return {key: _unpack(item, file) for key, item in pairs}
        case {"tuple": items}:
            return tuple(_unpack(item, file) for item in items)
        case list():
            return [_unpack(item, file) for item in value]
    return value
