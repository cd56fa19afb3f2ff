"""CCT's checkpoints, and its pretrained backbone."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from compnets._support import hub
from compnets._support.errors import CompnetsError, describe
from compnets._support.randomness import seeded
from compnets._support.tensor_files import read_tensors, write_tensors
from compnets.models.cct.backbone import SmallGPT

CCT_FILE = "cct.safetensors"
CCT_FORMAT = 1

Model = TypeVar("Model", bound=nn.Module)


def pretrained_gpt2(name: str) -> tuple[nn.Module, str | None]:
    if (kind := hub.configuration(name).model_type) != "gpt2":
        raise CompnetsError(f"CCT wraps GPT-2, and {name} is {kind}")
    return hub.model(name, head=True), hub.tokenizer(name)


def save(model: Any, folder: str | os.PathLike[str]) -> None:
    backbone = model.backbone
    if isinstance(backbone, SmallGPT):
        header: dict[str, Any] = {"small": backbone.settings}
    else:
        header = {"gpt2": json.loads(backbone.config.to_json_string(use_diff=False))}
    header |= {name: getattr(model, name) for name in ("causal", "window", "tokenizer")}
    tensors = dict(model.named_parameters())  # a tied head comes once
    write_tensors(
        Path(folder) / CCT_FILE, tensors, "CCT", CCT_FORMAT, header | {"active": sorted(model.active)}
    )


def checkpoint_in(path: Path) -> Path | None:
    """The file itself, or the one in a folder, which may be a whole run's."""
    if not path.is_dir():
        return path if path.is_file() else None
    found = [path / CCT_FILE] if (path / CCT_FILE).is_file() else sorted(path.glob(f"cells/*/*/{CCT_FILE}"))
    if len(found) > 1:
        raise CompnetsError(f"{path} holds {len(found)} checkpoints; name one, such as {found[0]}")
    return found[0] if found else None


def load(build: Callable[..., Model], source: str | os.PathLike[str]) -> Model:
    if (path := checkpoint_in(Path(source))) is None:
        raise CompnetsError(f"{source} is no checkpoint, and no folder with a {CCT_FILE}")
    header, tensors = read_tensors(path, "CCT", CCT_FORMAT)
    try:
        with torch.device("meta"):  # a damaged header must not allocate a model larger than the file
            shapes = {name: p.shape for name, p in _built(build, header).named_parameters()}
        if shapes != {name: tensor.shape for name, tensor in tensors.items()}:
            raise ValueError("its tensors do not fit its settings")
        with seeded(0):
            model: Any = _built(build, header).to(next(iter(tensors.values())).dtype)
        model.load_state_dict(tensors, strict=False)
        model.activate(header["active"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise CompnetsError(f"{path} is damaged: {describe(error)}") from error
    return model.eval()  # type: ignore[no-any-return]


def _built(build: Callable[..., Model], header: dict[str, Any]) -> Model:
    if "small" in header:
        backbone: nn.Module = SmallGPT(**header["small"])
    else:
        library = hub.library()
        # An attention setting can name a kernel on the hub, which is remote code.
        plain = {
            key: value
            for key, value in header["gpt2"].items()
            if "implementation" not in key and key[0] != "_"
        }
        backbone = library.GPT2LMHeadModel(library.GPT2Config(**plain))
    return build(backbone, **{name: header[name] for name in ("causal", "window", "tokenizer")})
