"""`hf:` targets: causal language models and encoders from transformers."""

import inspect
from typing import Any

from torch import Tensor, nn

from compnets._support import hub
from compnets._support.errors import CompnetsError
from compnets.engine.law import Law
from compnets.laws import Streaming
from compnets.subjects.inputs import tokens
from compnets.subjects.subject import Subject

_CACHES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


def hf_subject(name: str) -> Subject:
    config = hub.configuration(name)
    if getattr(config, "is_encoder_decoder", False):
        raise CompnetsError(f"hf:{name} is an encoder-decoder; wrap the half to check in a compnets.Subject")
    module = hub.model(name, head=has_language_head(config))
    if not isinstance(module.get_input_embeddings(), nn.Embedding):
        raise CompnetsError(f"hf:{name} does not take tokens; wrap it in a compnets.Subject")
    auto = hub.library().models.auto.modeling_auto
    encoder = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    return subject_of(
        module, causal=config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not encoder
    )


def has_language_head(config: Any) -> bool:
    """The checkpoint says what it is. BERT has a causal-LM class too, but was not saved as one."""
    classes = hub.library().models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return not set(config.architectures or ()).isdisjoint(classes)


def subject_of(module: Any, *, causal: bool) -> Subject:
    module.config.use_cache = False
    rows = module.get_input_embeddings().num_embeddings
    vocab = min(rows, getattr(module.config.get_text_config(), "vocab_size", rows))
    arguments = inspect.signature(module.forward).parameters
    masks, caches = "attention_mask" in arguments, causal and any(name in arguments for name in _CACHES)
    laws: list[Law | str] = [
        *["causal"] * causal,
        "batch-independent",
        "deterministic",
        *["padding-invariant"] * masks,
    ]
    # A cache's layout depends on how it was filled, and it is not made to carry gradients.
    laws += [Streaming(state=False, gradients=False)] * caches
    return Subject(
        module,
        tokens(vocab),
        call=_call,
        masked=_call if masks else None,
        stream=_stream if caches else None,
        laws=laws,
    )


def _call(module: Any, x: Tensor, mask: Tensor | None = None) -> Any:
    # No mask unless a law needs one: with it, some back ends take a path that hides a dropped causal mask.
    told = {} if mask is None else {"attention_mask": mask.long()}
    return _output(module(input_ids=x, return_dict=True, **told))


def _stream(module: Any, x: Tensor, cache: Any) -> tuple[Tensor, Any]:
    name = next(name for name in _CACHES if name in inspect.signature(module.forward).parameters)
    returned = module(input_ids=x, use_cache=True, return_dict=True, **{name: cache})
    cache = next((returned[key] for key in _CACHES if returned.get(key) is not None), None)
    if cache is None:
        raise CompnetsError("the model returns no cache, so it has no cached decoding to check")
    return _output(returned), cache


def _output(returned: Any) -> Any:
    return returned["logits"] if "logits" in returned else returned["last_hidden_state"]
