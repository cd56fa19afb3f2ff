"""Loading from transformers: safetensors weights only, and no remote code."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from compnets._support.errors import CompnetsError, describe
from compnets._support.files import protect

# What torch.compile, DataParallel and activation checkpointing put into the names of a state dictionary.
_WRAPPERS = {r"_orig_mod\.": "", r"_checkpoint_wrapped_module\.": "", r"^module\.": ""}
# Parts that a checkpoint for another task lacks, and that neither the logits nor the hidden states read.
_UNUSED = {"pooler", "pooler_activation", "masked_spec_embed", "mask_token", "num_batches_tracked"}
_CONTEXT_KEYS = ("n_positions", "max_position_embeddings", "max_seq_len", "max_target_positions", "n_ctx")
_MODEL_FILES = ("config.", "generation_config.", "model.", "tokenizer", "vocab", "merges", "special_tokens")
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
# A configuration may name the code of its attention and of its experts, and any other name than these is a
# repository on the hub. Flash attention falls back on one too, and cannot run in float32 anyway.
_BACK_END_KEY = re.compile(r"_?(attn|experts)_implementation(_internal)?")
_OWN_BACK_ENDS = ("eager", "sdpa", "flex_attention", "auto", "grouped_mm", "batched_mm")
_FLASH = re.compile(r"flash_attention_[0-9]")
# Before 5.5 a configuration could overrule `trust_remote_code`. Before 5.15 Mamba and its kin fetched kernels
# whenever they were built, if the package `kernels` was installed.
_OLDEST, _OLDEST_WITH_KERNELS = (5, 5), (5, 15)


def library() -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        import transformers
    except ImportError as error:
        raise CompnetsError("this needs the hf extra: run pip install '.[hf]' in the checkout") from error
    return transformers


def configuration(name: str) -> Any:
    with _loading(name) as place:
        return library().AutoConfig.from_pretrained(
            place, trust_remote_code=False, **_back_ends(_settings(place))
        )


def model(name: str, *, head: bool) -> Any:
    return pretrained(library().AutoModelForCausalLM if head else library().AutoModel, name)


def pretrained(loader: Any, name: str) -> Any:
    """The one way to hub weights. transformers would fill with random numbers whatever a checkpoint lacks."""
    with _loading(name) as place:
        settings = _settings(place)
        if settings.get("quantization_config") and library().utils.is_kernels_available():
            raise CompnetsError(
                "it is quantized, and would run kernels from the hub. Load it in a factory of your own"
            )
        module, report = loader.from_pretrained(
            place,
            trust_remote_code=False,
            use_safetensors=True,
            use_kernels=False,  # or, with the package `kernels`, layers are swapped for code from the hub
            dtype=torch.float32,
            key_mapping=_WRAPPERS,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are refused below, by name
            **_back_ends(settings),
        )
    missing = sorted(key for key in report["missing_keys"] if _UNUSED.isdisjoint(key.split(".")))
    reshaped, extra = sorted(key for key, *_ in report["mismatched_keys"]), sorted(report["unexpected_keys"])
    if missing or reshaped:
        faults = {"it lacks": missing, "it has another shape for": reshaped, "the model has no": extra}
        raise CompnetsError(
            f"hf:{name} does not fit {type(module).__name__}, and would leave it partly random: "
            + "; ".join(f"{fault} {_some(keys)}" for fault, keys in faults.items() if keys)
        )
    # Another task's head is expected to be left over. A part of the model's own body is not.
    body = dict(module.base_model.named_children())
    prefix = f"{module.base_model_prefix}."
    dropped = [
        key for key in extra if key.endswith("weight") and key.removeprefix(prefix).split(".")[0] in body
    ]
    if dropped:
        warnings.warn(
            f"hf:{name} has weights that its config.json leaves out: {_some(dropped)}", stacklevel=2
        )
    return module


def longest_context(config: Any) -> int | None:
    """How many tokens a configuration says that its model takes."""
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    stated = (getattr(config, key, None) for key in _CONTEXT_KEYS)
    return next((count for count in stated if isinstance(count, int) and count > 0), None)


def tokenizer(name: str) -> str | None:
    """As the JSON that `tokenizers` reads. None for a folder that was saved without one."""
    folder = Path(name).expanduser()
    if folder.is_dir() and not any((*folder.glob("*tokenizer*"), *folder.glob("vocab*"))):
        return None
    with _loading(name) as place:
        return str(
            library().AutoTokenizer.from_pretrained(place, trust_remote_code=False).backend_tokenizer.to_str()
        )


def _settings(place: str) -> dict[str, Any]:
    """config.json as it is written, before transformers acts on any of it."""
    return dict(library().PreTrainedConfig.get_config_dict(place)[0])


def _back_ends(settings: dict[str, Any]) -> dict[str, None]:
    """Refuse a back end that is remote code. It returns the options that put the default in flash's place."""
    names = list(_named_back_ends(settings, is_named=False))
    if remote := [name for name in names if name not in _OWN_BACK_ENDS and not _FLASH.fullmatch(name)]:
        raise CompnetsError(
            f"its config.json names the kernel {remote[0]!r}, which is not one of transformers' own"
        )
    return {"attn_implementation": None} if any(map(_FLASH.fullmatch, names)) else {}


def _named_back_ends(value: Any, *, is_named: bool) -> Iterator[str]:
    """At any depth, since each part of a model has a configuration of its own."""
    if isinstance(value, str) and is_named:
        yield value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named_back_ends(item, is_named=is_named or bool(_BACK_END_KEY.fullmatch(str(key))))


def _no_kernel(name: str, *args: Any, **kwargs: Any) -> None:
    raise FileNotFoundError(f"the kernel {name} is remote code")  # on which transformers uses torch's


def without_kernels() -> AbstractContextManager[object]:
    """Some models fetch a kernel from the hub whenever they are built."""
    return mock.patch("transformers.integrations.hub_kernels.get_kernel", _no_kernel)


@contextmanager
def _loading(name: str) -> Iterator[str]:
    version = library().__version__
    oldest = _OLDEST_WITH_KERNELS if library().utils.is_kernels_available() else _OLDEST
    if tuple(map(int, version.split(".")[:2])) < oldest:
        raise CompnetsError(
            f"transformers {version} may run remote code unasked: run pip install '.[hf]' in the checkout"
        )
    if name.startswith((".", "/", "~")) and not Path(name).expanduser().is_dir():
        raise CompnetsError(f"no such folder: {name}")
    folder = Path(name).expanduser()
    for file in folder.iterdir() if folder.is_dir() else ():
        if file.suffix == ".safetensors" or file.name.startswith(_MODEL_FILES):
            protect(file)
    # Or transformers would ask the hub's bot to convert a stranger's pickles, and open a pull request there.
    conversion, os.environ[_NO_CONVERSION] = os.environ.get(_NO_CONVERSION), "1"
    logging = library().utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with without_kernels():
            yield str(Path(name).expanduser()) if name.startswith("~") else name
    except Exception as error:
        raise CompnetsError(
            f"cannot load hf:{name} (only safetensors weights are read, and no remote code is run): "
            f"{describe(error)}"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        del os.environ[_NO_CONVERSION]
        if conversion is not None:
            os.environ[_NO_CONVERSION] = conversion


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
