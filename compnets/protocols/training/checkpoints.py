"""A training state on disk: its tensors as safetensors, with everything else as JSON in the header."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets._support.tensor_files import read_tensors, write_tensors

CHECKPOINT_FORMAT = 2
_ADVICE = "; delete it to train that cell from the start"


def save_state(path: Path, state: object) -> None:
    found: dict[int, tuple[str, Tensor]] = {}
    header = {"state": _pack(state, found)}
    tensors = {name: torch.view_as_real(t) if t.is_complex() else t for name, t in found.values()}
    write_tensors(path, tensors, "checkpoint", CHECKPOINT_FORMAT, header)


def load_state(path: Path) -> Any:
    header, tensors = read_tensors(path, "checkpoint", CHECKPOINT_FORMAT, _ADVICE)
    try:
        return _unpack(header["state"], tensors)
    except (KeyError, TypeError, ValueError) as error:
        raise CompnetsError(f"{path} is damaged{_ADVICE}") from error


def _pack(value: Any, tensors: dict[int, tuple[str, Tensor]]) -> Any:
    """The state's own JSON form. A pytree's description cannot be stored, and would import what it names."""
    if isinstance(value, Tensor):
        name, _ = tensors.setdefault(id(value), (str(len(tensors)), value))  # each is stored once
        return {"complex" if value.is_complex() else "tensor": name}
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


def _unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"complex": name}:
            return torch.view_as_complex(tensors[name])
        case {"pairs": pairs}:
            return {key: _unpack(item, tensors) for key, item in pairs}
        case {"tuple": items}:
            return tuple(_unpack(item, tensors) for item in items)
        case list():
            return [_unpack(item, tensors) for item in value]
    return value
