"""`hf:` targets from their `config.json` alone, with every weight on the meta device."""

from dataclasses import replace
from functools import wraps
from typing import Any
from unittest import mock

import torch

from compnets._support import hub
from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets.subjects.subject import Subject
from compnets.targets.hf import has_language_head, subject_of
from compnets.targets.resolver import with_longest

_PROVABLE = ("causal", "batch-independent", "padding-invariant")  # of the laws that such a model claims


def without_weights(target: str, longest: int | None = None) -> Subject:
    """Where a law cannot be proved at every size, `longest` is as far as it is tried."""
    if not target.startswith("hf:"):
        raise CompnetsError(
            f"--no-weights takes hf:ID or hf:FOLDER, not {target}. For a model of your own, build it under "
            'torch.device("meta") and check it as usual'
        )
    config = hub.configuration(target.removeprefix("hf:"))
    try:
        module, causal = _built(config)
    except USER_FAULTS as error:
        raise CompnetsError(f"cannot build {target} from its configuration: {describe(error)}") from error
    # `subject_of` tries forms of input until one runs, and none can without weights, so it gets the first.
    with mock.patch.object(module, "forward", wraps(module.forward)(lambda **_: None)):
        subject = subject_of(module, causal=causal)
    limit = hub.longest_context(config)
    if longest and limit and longest > limit:
        raise CompnetsError(f"{target} takes at most {limit} positions, not {longest}")
    subject = replace(subject, name=target, laws=[law for law in subject.laws if law in _PROVABLE])
    return with_longest(subject, longest) if longest else subject


def _built(config: Any) -> tuple[Any, bool]:
    """The model, and whether it claims to be causal."""
    library = hub.library()
    names = library.models.auto.modeling_auto
    is_encoder = config.model_type in names.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    causal = config.model_type in names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_encoder
    saved_class = getattr(library, next(iter(config.architectures or ()), ""), None)
    with torch.device("meta"):
        if saved_class and getattr(config, "is_encoder_decoder", False):
            module = saved_class._from_config(config, dtype=torch.float32)
        else:
            has_head = has_language_head(config) or (causal and not config.architectures)
            auto = library.AutoModelForCausalLM if has_head else library.AutoModel
            module = auto.from_config(config, trust_remote_code=False, dtype=torch.float32)
    # Masks and position tables are computed for real, by the model's own initialisation. One that it leaves
    # at zero is the same throughout, so the prover takes it to have any value.
    for part in module.modules():
        part._is_hf_initialized = False
        for name, buffer in part.named_buffers(recurse=False):
            setattr(part, name, torch.zeros_like(buffer, device="cpu"))
    module.initialize_weights()
    return module.eval(), causal
