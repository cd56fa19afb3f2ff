"""Loading from transformers: safetensors weights only, and no remote code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from compnets._support.errors import CompnetsError, describe


def library() -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        import transformers
    except ImportError as error:
        raise CompnetsError("this needs the hf extra: run pip install '.[hf]' in the checkout") from error
    return transformers


def configuration(name: str) -> Any:
    with _loading(name) as place:
        return library().AutoConfig.from_pretrained(place, trust_remote_code=False)


def model(name: str, *, head: bool) -> Any:
    loader = library().AutoModelForCausalLM if head else library().AutoModel
    with _loading(name) as place:
        return loader.from_pretrained(
            place, trust_remote_code=False, use_safetensors=True, dtype=torch.float32
        )


def tokenizer(name: str) -> str | None:
    """As the JSON that `tokenizers` reads. None for a folder that was saved without one."""
    folder = Path(name).expanduser()
    if folder.is_dir() and not any((*folder.glob("*tokenizer*"), *folder.glob("vocab*"))):
        return None
    with _loading(name) as place:
        return str(
            library().AutoTokenizer.from_pretrained(place, trust_remote_code=False).backend_tokenizer.to_str()
        )


@contextmanager
def _loading(name: str) -> Iterator[str]:
    if name.startswith((".", "/", "~")) and not Path(name).expanduser().is_dir():
        raise CompnetsError(f"no such folder: {name}")
    logging = library().utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield str(Path(name).expanduser()) if name.startswith("~") else name
    except Exception as error:
        raise CompnetsError(
            f"cannot load hf:{name} (only safetensors weights are read, and no remote code is run): "
            f"{describe(error)}"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
