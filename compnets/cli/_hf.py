"""`hf:` targets: causal language models and encoders from transformers."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compnets._errors import CompnetsError, describe
from compnets.laws._engine.inputs import tokens
from compnets.laws._engine.subject import Subject


def hf_subject(name: str) -> Subject:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        import transformers
    except ImportError as error:
        raise CompnetsError(
            "hf: targets need the hf extra: run pip install '.[hf]' in the checkout"
        ) from error
    if name.startswith((".", "/", "~")) and not Path(name).expanduser().is_dir():
        raise CompnetsError(f"no such folder: {name}")
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        module, causal = _load(transformers, str(Path(name).expanduser()) if name.startswith("~") else name)
    except CompnetsError:
        raise
    except Exception as error:
        raise CompnetsError(
            f"cannot load hf:{name} (only safetensors weights are read, and no remote code "
            f"is run): {describe(error)}"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
    embedding = module.get_input_embeddings()
    if not isinstance(embedding, nn.Embedding):
        raise CompnetsError(f"hf:{name} does not take tokens; wrap it in a compnets.Subject")
    vocab = min(embedding.num_embeddings, getattr(module.config, "vocab_size", embedding.num_embeddings))
    laws = ("causal", "batch-independent") if causal else ("batch-independent",)
    return Subject(module, tokens(vocab), call=_call, laws=laws)


def _load(transformers: Any, name: str) -> tuple[Any, bool]:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if getattr(config, "is_encoder_decoder", False):
        raise CompnetsError(f"hf:{name} is an encoder-decoder; wrap the half to check in a compnets.Subject")
    # The checkpoint says what it is. BERT has a causal-LM class too, but was not saved as one.
    auto = transformers.models.auto.modeling_auto
    saved_as = set(config.architectures or ())
    causal_classes = set(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    has_head = bool(saved_as & causal_classes)
    encoder = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    loader = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    module = loader.from_pretrained(name, trust_remote_code=False, use_safetensors=True, dtype=torch.float32)
    module.config.use_cache = False
    return module, config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not encoder


def _call(module: Any, x: Tensor) -> Any:
    # No attention mask: with one, some back ends take a path that hides a dropped causal mask.
    returned = module(input_ids=x, return_dict=True)
    return returned["logits"] if "logits" in returned else returned["last_hidden_state"]
