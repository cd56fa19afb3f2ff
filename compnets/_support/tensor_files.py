"""Tensors on disk: safetensors, never pickles. Our own files have a JSON header with their format."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError
from compnets._support.files import protect, replacing
from compnets._support.tensors import COMPLEX128, storable


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Straight from the tensors' own memory, since a checkpoint may be as large as all the rest."""
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            safetensors.torch.save_file(storable(tensors), draft, metadata)
        except safetensors.SafetensorError as error:  # such as a full disk
            raise OSError(str(error)) from error
        draft.chmod(mode)  # safetensors makes files that only their owner may read


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], kind: str, version: int, header: Mapping[str, Any]
) -> None:
    save_tensors(path, tensors, {"compnets": json.dumps({"format": version, "kind": kind, **header})})


def read_tensors(
    path: Path, kind: str, newest: int, advice: str = ""
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header and the tensors of one of our files. `advice` ends the message for a damaged one.

    The first counterexamples and checkpoints name no kind, so a header without one is taken on trust.
    """
    try:
        metadata, tensors = _read(path)
        header = json.loads(metadata["compnets"])
        if header.get("kind", kind) != kind:
            raise CompnetsError(f"{path} holds a {header['kind']}, not a {kind}")
        if header["format"] > newest:
            raise CompnetsError(
                f"{path} has format {header['format']}; upgrade compnets, which reads up to {newest}"
            )
    except (safetensors.SafetensorError, OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise CompnetsError(f"{path} is damaged or is not a {kind} that compnets saved{advice}") from error
    return header, tensors


def read_weights(path: Path) -> dict[str, Tensor]:
    """Anyone's state dictionary."""
    try:
        return _read(path)[1]
    except (safetensors.SafetensorError, OSError) as error:
        raise CompnetsError(
            f"{path} is not a safetensors file, and pickles are never opened. "
            "Save it with safetensors.torch.save_model(model, file), or load it in a factory of your own"
        ) from error


def _read(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    if not path.exists():
        raise CompnetsError(f"no such file: {path}")
    protect(path)
    tensors = {}
    # Read, not mapped: a mapped tensor would keep the whole file in memory, and open, while it lives.
    with safetensors.safe_open(path, framework="pt", backend="pread") as file:
        for name in file.keys():  # noqa: SIM118 (not a dict)
            tensor = file.get_tensor(name)
            if name.endswith(COMPLEX128) and tensor.dtype == torch.float64 and tensor.shape[-1:] == (2,):
                name, tensor = name.removesuffix(COMPLEX128), torch.view_as_complex(tensor)
            tensors[name] = tensor
        return file.metadata() or {}, tensors


def load_weights(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    own = model.state_dict(keep_vars=True)
    # DataParallel and torch.compile put their own names in front.
    state = {
        name if name in own else re.sub(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.", "", name): t
        for name, t in state.items()
    }
    given = {id(own[name]) for name in state if name in own}  # a tied tensor is stored once
    misfits = [f"the model has no {name}" for name in state if name not in own]
    misfits += [f"it lacks {name}" for name, tensor in own.items() if id(tensor) not in given]
    misfits += [f"{n} has another shape" for n, t in state.items() if n in own and t.shape != own[n].shape]
    if misfits:
        raise CompnetsError(f"{path} does not fit the model: {'; '.join(misfits[:3])}")
    model.load_state_dict(state, strict=False)
