"""`hf:` targets: the text, image, audio and vision-language models of transformers."""

import copy
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets._support import hub
from compnets._support.errors import USER_FAULTS, CompnetsError
from compnets.laws.shipping.caches import cache_argument
from compnets.subjects.conventions import placeholder_of
from compnets.subjects.inputs import tokens
from compnets.subjects.modules import parameters_of
from compnets.subjects.subject import Subject

ROWS, SOURCE_LENGTH, TARGET_LENGTH = 2, 7, 5  # of an example; all different, so that no axis hides another
IMAGE_SIZE = 64  # for a model that takes any; a ResNet halves it five times
SAMPLES, FRAMES = 1600, 40  # a tenth of a second of audio; of features
TEXT_ALONE = "calls with images; to check those, give a processor's batch as the example of a Subject"
_MAIN_OUTPUTS = ("logits", "last_hidden_state")

Example = dict[str, tuple[Tensor, str]]  # each argument, with its axes


def hf_subject(name: str) -> Subject:
    config = hub.configuration(name)
    saved_class = getattr(hub.library(), next(iter(config.architectures or ()), ""), None)
    takes_text = getattr(saved_class, "main_input_name", "input_ids") == "input_ids"
    if saved_class and (
        config.is_encoder_decoder if takes_text and hasattr(config, "is_encoder_decoder") else not takes_text
    ):
        return subject_of(hub.pretrained(saved_class, name), causal=False)
    sees_images = saved_class and takes_text and hasattr(config, "vision_config")
    if (
        sees_images
        and not has_language_head(config)
        and (token := placeholder_of("pixel_values", config)) is not None
    ):
        return _with_images(hub.pretrained(saved_class, name), token)
    auto = hub.library().models.auto.modeling_auto
    is_encoder = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    is_causal = config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_encoder
    subject = subject_of(hub.model(name, head=has_language_head(config)), causal=is_causal)
    return replace(subject, _left_out=[TEXT_ALONE]) if sees_images else subject


def has_language_head(config: Any) -> bool:
    """The checkpoint says what it is. BERT has a causal-LM class too, but was not saved as one."""
    classes = hub.library().models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return not set(config.architectures or ()).isdisjoint(classes)


def subject_of(module: Any, *, causal: bool) -> Subject:
    """With the laws that its kind of model claims. `causal` says whether one that takes only text is."""
    module.config.use_cache = False
    arguments = parameters_of(module.forward)
    has_decoder = "decoder_input_ids" in arguments
    takes_text = module.main_input_name == "input_ids" or (causal and "input_ids" in arguments)
    causal = has_decoder or (causal and takes_text)
    is_masked = takes_text and "attention_mask" in arguments
    claims = {
        "causal": causal,
        "batch-independent": True,
        "deterministic": True,
        "padding-invariant": is_masked,
        "streaming": causal and cache_argument(module),
    }
    common: dict[str, Any] = {
        "laws": [law for law, claimed in claims.items() if claimed],
        "_rebuild": partial(_rebuilt, module),
    }
    if takes_text and not has_decoder:
        return Subject(
            module, tokens(_vocabulary(module)), call=_call, masked=_call if is_masked else None, **common
        )
    example = _example(module, has_decoder)
    return Subject(
        module,
        example={name: value for name, (value, _) in example.items()},
        axes={name: axes for name, (_, axes) in example.items()},
        output=_main_output,
        **common,
    )


def _with_images(module: Any, token: int) -> Subject:
    """A vision-language model: each row has one image, whose features fill its placeholders."""
    subject, arguments = subject_of(module, causal=True), parameters_of(module.forward)
    try:
        with torch.no_grad():
            images = _images(module.config.vision_config, arguments)
            features = module.get_image_features(**images, return_dict=True).pooler_output
            places = sum(each.shape[:-1].numel() for each in features) // ROWS
            ids = torch.randint(3, 8, (ROWS, places + SOURCE_LENGTH))
            ids[ids == token], ids[:, 2 : 2 + places] = 2, token
            example = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **images}
            if "mm_token_type_ids" in arguments:
                example["mm_token_type_ids"] = (ids == token).long()
            module(**example)
    except USER_FAULTS:
        return replace(subject, _left_out=[TEXT_ALONE])
    return replace(
        subject,
        inputs=None,
        example=example,
        slots={"pixel_values": ("input_ids", token)},
        call=None,
        masked=None,
        output=_main_output,
        laws=[law for law in subject.laws if law != "streaming"],
    )


def _images(config: Any, arguments: Collection[str]) -> dict[str, Tensor]:
    if "image_grid_thw" not in arguments:
        return {"pixel_values": torch.randn(ROWS, config.num_channels, config.image_size, config.image_size)}
    side = 2 * config.spatial_merge_size  # in patches, of which so many merge into one place
    width = config.in_channels * config.temporal_patch_size * config.patch_size**2
    grid = torch.tensor([[1, side, side]] * ROWS)
    return {"pixel_values": torch.randn(ROWS * side**2, width), "image_grid_thw": grid}


def _vocabulary(module: Any) -> int:
    table = module.get_input_embeddings()
    if not isinstance(table, nn.Embedding):
        raise CompnetsError(
            f"{type(module).__name__} does not take tokens; give it an example in a compnets.Subject"
        )
    return int(
        min(
            table.num_embeddings, getattr(module.config.get_text_config(), "vocab_size", table.num_embeddings)
        )
    )


def _rebuilt(module: Any) -> nn.Module:
    with hub.without_kernels():
        fresh: nn.Module = type(module)(copy.deepcopy(module.config))
    return fresh


def _call(module: Any, x: Tensor, mask: Tensor | None = None) -> Any:
    # No mask unless a law needs one: with it, some back ends take a path that hides a dropped causal mask.
    told = {} if mask is None else {"attention_mask": mask.long()}
    return _main_output(module(input_ids=x, return_dict=True, **told))


def _main_output(returned: Any) -> Any:
    return next((returned[key] for key in _MAIN_OUTPUTS if key in returned), returned)


def _example(module: Any, has_decoder: bool) -> Example:
    """The first of the usual forms of input that the model takes."""
    decoder = (
        {"decoder_input_ids": (torch.randint(2, 5, (ROWS, TARGET_LENGTH)), "batch time")}
        if has_decoder
        else {}
    )
    for form in _forms(module, "source" if has_decoder else "time"):
        with suppress(Exception), torch.no_grad():
            module(**{name: value for name, (value, _) in (form | decoder).items()})
            return form | decoder
    raise CompnetsError(
        f"{type(module).__name__} takes none of the usual forms of {module.main_input_name}; "
        "give it an example in a compnets.Subject"
    )


def _forms(module: Any, axis: str) -> Iterator[Example]:
    name, config = module.main_input_name, module.config
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    if name == "input_ids":
        ids = torch.randint(3, 8, (ROWS, SOURCE_LENGTH))  # past the special tokens
        yield {name: (ids, f"batch {axis}"), "attention_mask": (torch.ones_like(ids), f"batch {axis}")}
    elif name.startswith("pixel_values"):
        size = getattr(config, "image_size", None) or IMAGE_SIZE
        image = (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
        if frames := getattr(config, "num_frames", None):
            yield {name: (torch.randn(ROWS, frames, *image), "batch _ _ height width")}
        yield {name: (torch.randn(ROWS, *image), "batch _ height width")}
    else:
        bins = getattr(config, "num_mel_bins", None) or getattr(config, "input_feat_per_channel", None)
        bins = bins or getattr(config, "feature_projection_input_dim", None)
        if bins:
            # Whisper and the spectrogram transformer take one length alone.
            yield {
                name: (
                    torch.randn(ROWS, bins, 2 * getattr(config, "max_source_positions", FRAMES)),
                    "batch _ _",
                )
            }
            yield {name: (torch.randn(ROWS, getattr(config, "max_length", FRAMES), bins), f"batch {axis} _")}
        yield {name: (torch.randn(ROWS, SAMPLES), f"batch {axis}")}
        yield {name: (torch.randn(ROWS, 1, SAMPLES), f"batch _ {axis}")}
