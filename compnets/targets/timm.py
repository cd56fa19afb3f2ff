"""`timm:` targets: image models. A name with a tag, such as resnet18.a1_in1k, has its released weights."""

from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from compnets._support.errors import CompnetsError, describe, unknown
from compnets._support.tensor_files import load_weights, read_weights
from compnets.subjects.subject import Subject

ROWS = 2
WEIGHTS_FILE = "model.safetensors"


def timm_subject(name: str) -> Subject:
    try:
        timm: Any = import_module("timm")
    except (
        ImportError,
        RuntimeError,
    ) as error:  # the latter from a torchvision that was built for another torch
        raise CompnetsError(
            f"timm: targets need timm, which pip install timm adds: {describe(error)}"
        ) from error
    name = name.removeprefix("timm/")
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise unknown("timm model", architecture, timm.list_models(f"{architecture[:4]}*")[:40])
    make = partial(timm.create_model, name)
    module = make()
    if tag:  # timm's own loader would fall back on a pickle
        try:
            file = import_module("huggingface_hub").hf_hub_download(
                module.pretrained_cfg["hf_hub_id"], WEIGHTS_FILE
            )
        except Exception as error:
            raise CompnetsError(
                f"cannot fetch the safetensors weights of timm:{name}: {describe(error)}"
            ) from error
        load_weights(module, read_weights(Path(file)), Path(file))
    return Subject(
        module.eval(),
        example=torch.randn(ROWS, *module.pretrained_cfg["input_size"]),
        axes={"0": "batch _ height width"},
        laws=["batch-independent", "deterministic"],
        _rebuild=make,
    )
