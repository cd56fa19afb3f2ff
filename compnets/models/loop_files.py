"""A compiled decoder on disk: safetensors, with its space in a versioned header."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets._support.tensor_files import read_tensors, write_tensors
from compnets.spaces.space import Space
from compnets.spaces.specs import from_table

DECODER_FORMAT = 1
DECODER_FILE = "decoder.safetensors"


def write(folder: Path, space: Space, state: Mapping[str, Tensor]) -> None:
    _require_finite(state, "the decoder was not saved")
    write_tensors(folder / DECODER_FILE, state, "decoder", DECODER_FORMAT, {"spec": space.spec()})


def read(folder: Path) -> tuple[Space, dict[str, Tensor]]:
    path = folder if folder.is_file() else folder / DECODER_FILE
    if not path.is_file():
        raise CompnetsError(
            f"{folder} holds no decoder; make one with `compnets compile SPEC --out {folder}`"
        )
    header, state = read_tensors(path, "decoder", DECODER_FORMAT)
    _require_finite(state, f"{path} is damaged")
    try:
        return from_table(header["spec"], state.get("_space.tracks")), state
    except (CompnetsError, KeyError, AttributeError, IndexError, RuntimeError) as error:
        raise CompnetsError(f"{path} is damaged: {error}") from error


def _require_finite(state: Mapping[str, Tensor], consequence: str) -> None:
    if broken := [name for name, tensor in state.items() if not tensor.isfinite().all()]:
        raise CompnetsError(f"{consequence}: {broken[0]} is NaN or infinite")
