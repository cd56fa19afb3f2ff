"""Our models on disk: safetensors, with a JSON header that names the kind of model and the format."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError
from compnets._support.files import write_atomically
from compnets._support.tensors import serialise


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


def read_weights(path: Path) -> dict[str, Tensor]:
    """Anyone's state dictionary."""
    try:
        return safetensors.torch.load_file(path)
    except FileNotFoundError as error:
        raise CompnetsError(f"no such file: {path}") from error
    except (safetensors.SafetensorError, OSError) as error:
        raise CompnetsError(
            f"{path} is not a safetensors file, and pickles are never opened. "
            "Save it with safetensors.torch.save_model(model, file), or load it in a factory of your own"
        ) from error


def load_weights(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    own = model.state_dict(keep_vars=True)
    # DataParallel and torch.compile put their own names in front.
    state = {
        name if name in own else re.sub(r"^(module\.|_orig_mod\.)+", "", name): t for name, t in state.items()
    }
    given = {id(own[name]) for name in state if name in own}  # a tied tensor is stored once
    misfits = [f"the model has no {name}" for name in state if name not in own]
    misfits += [f"it lacks {name}" for name, tensor in own.items() if id(tensor) not in given]
    misfits += [f"{n} has another shape" for n, t in state.items() if n in own and t.shape != own[n].shape]
    if misfits:
        raise CompnetsError(f"{path} does not fit the model: {'; '.join(misfits[:3])}")
    model.load_state_dict(state, strict=False)
