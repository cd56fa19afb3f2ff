"""What the names of arguments settle, by the conventions of torch, transformers and graph libraries.

docs/subjects.md lists the same names. A convention about a role exempts an input from part of a law, so add
one only for a name that means the same everywhere.
"""

import re

from torch import Tensor

from compnets.subjects.axes import BATCH, EDGE, GRAPH, NODE, SOURCE, TIME, UNNAMED, XYZ, Axes, unnamed
from compnets.subjects.leaves import Tensors

_SEQUENCES = ("input_ids", "inputs_embeds", "input_values")
_BESIDE_SEQUENCES = ("attention_mask", "token_type_ids", "position_ids", "seq_idx", "labels")
_DECODER_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds", "decoder_attention_mask")
_ENDS = re.compile(r"(edge_)?(src|dst|senders|receivers|row|col)$")
_BATCH_VECTOR = re.compile(r"(^|_)(batch|graph)(_?(idx|index|ids?|vector))?$")
COORDINATES = re.compile(r"pos|coord|xyz|points")
SPACE = 3

_WHOSE = r"((src|tgt|source|target|memory|encoder|decoder|input|text|audio|node)_)?"
PADDING_MASKS = re.compile(rf"{_WHOSE}(mask|padding_mask|pad_mask)|keep")  # the example shows their sense
LENGTHS = re.compile(r"(\w+_)?(lens?|lengths?|seqlens?)")
POSITIONS = re.compile(r"position_ids|pos_ids|positions|pos|input_pos|cache_position")
SEGMENT_IDS = re.compile(r"seq_idx|seq_ids?|sequence_ids?|segment_ids|doc(ument)?s?(_ids?|_idx)?")
OFFSETS = re.compile(r"ptr|offsets|cu_seq_?lens(_[qk])?")
LOOKS_LIKE_A_MASK = re.compile(r"mask|pad|keep|valid|real")  # no convention, but a reason to ask
MARKS = re.compile(r"(mm_)?token_type_ids")  # of placeholders, if the example bears that out
GRID = "grid_thw"
# The inputs of transformers that fill placeholders: the settings that name their token, and the inputs that
# tell their items' sizes.
_SLOTS = {
    "pixel_values": (("image_token_id", "image_token_index"), ("image_grid_thw", "image_sizes")),
    "pixel_values_videos": (("video_token_id", "video_token_index"), ("video_grid_thw",)),
    "input_features": (
        ("audio_token_id", "audio_token_index"),
        ("feature_attention_mask", "input_features_mask"),
    ),
}
DECODERS = re.compile(r"dec|tgt|target|trg|label")


def sense_of(name: str) -> str | None:
    """The role of a mask whose name alone gives its sense."""
    if name.endswith("attention_mask"):
        return "keep"
    return "pad" if name.endswith("key_padding_mask") else None


def slots_in(example: Tensors, config: object) -> dict[str, tuple[str, int]]:
    by_name = {last_name(name): name for name in example}
    host, found = by_name.get("input_ids"), {}
    for short in _SLOTS:
        token = placeholder_of(short, config)
        if host and short in by_name and token is not None and bool((example[host] == token).any()):
            found[by_name[short]] = host, token
    return found


def placeholder_of(name: str, config: object) -> int | None:
    """The token whose places an input fills, by a configuration of transformers."""
    return next(
        (token for each in _SLOTS[name][0] if type(token := getattr(config, each, None)) is int), None
    )


def sizes_of_items(name: str, example: Tensors) -> list[str]:
    """The inputs that tell how large each image or clip in this one is."""
    _, companions = _SLOTS.get(last_name(name), ((), ()))
    return [each for each in example if last_name(each) in companions]


def conventional_axes(example: Tensors, *, has_encoder: bool = False) -> dict[str, Axes]:
    """With `has_encoder`, the labels are the decoder's, however long they are."""
    found = _graph_axes(example) or _sequence_axes(example, has_encoder) or _packed_axes(example)
    return found | offset_axes(example) if found else found


def offset_axes(example: Tensors) -> dict[str, Axes]:
    """Offsets are as many as the segments and one more, which no axis counts."""
    return {
        name: unnamed(value.ndim) for name, value in example.items() if OFFSETS.fullmatch(last_name(name))
    }


def last_name(name: str) -> str:
    return name.rpartition(".")[2]


def _sequence_axes(example: Tensors, has_encoder: bool) -> dict[str, Axes]:
    by_name = {last_name(name): name for name, value in example.items() if value.ndim > 1}
    decoder = [by_name[name] for name in _DECODER_INPUTS if name in by_name]
    found = {name: unnamed(example[name].ndim, (BATCH, TIME)) for name in decoder}
    if has_encoder and not decoder and "labels" in by_name:
        decoder, found = (
            [by_name["labels"]],
            {by_name["labels"]: unnamed(example[by_name["labels"]].ndim, (BATCH, TIME))},
        )
    first = next((example[by_name[name]] for name in _SEQUENCES if name in by_name), None)
    if first is None:
        return found
    labels = example[by_name["labels"]] if "labels" in by_name else None
    has_decoder = bool(decoder) or (
        labels is not None and labels.ndim == 2 and labels.shape != first.shape[:2]
    )
    if has_decoder and labels is not None and not decoder:
        return {}  # a target, or several labels a row: running the model must tell
    for short, name in by_name.items():
        value, axis = example[name], SOURCE if has_decoder else TIME
        if short == "labels" and decoder:
            if value.shape == example[decoder[0]].shape[:2]:
                found[name] = Axes((BATCH, TIME))
        elif short in _SEQUENCES or (short in _BESIDE_SEQUENCES and value.shape == first.shape[:2]):
            found[name] = unnamed(value.ndim, (BATCH, axis))
    return found


def _packed_axes(example: Tensors) -> dict[str, Axes]:
    """Of the inputs that offsets divide: [total, ...], or rows that are laid end to end."""
    ends = {
        name: x[-1]
        for name, x in example.items()
        if OFFSETS.fullmatch(last_name(name)) and x.ndim == 1 and len(x) > 1
    }
    found = {}
    for name, value in example.items():
        for total in () if name in ends or not value.ndim else ends.values():
            if len(value) == total:
                found[name] = unnamed(value.ndim, (TIME,))
            elif value.shape[:2].numel() == total:
                found[name] = unnamed(value.ndim, (BATCH, TIME))
    return found


def _graph_axes(example: Tensors) -> dict[str, Axes]:
    found = {name: Axes((UNNAMED, EDGE), NODE) for name in example if _is_edge_list(name, example)}
    whole = {
        name: value for name, value in example.items() if value.ndim == 1 and not value.is_floating_point()
    }
    ends = [name for name in whole if _ENDS.match(last_name(name))]
    if len(ends) == 2:
        found |= dict.fromkeys(ends, Axes((EDGE,), NODE))
    if len({example[name].shape[-1] for name in found}) > 1:  # several kinds of edge
        return {}
    sizes = {EDGE: example[next(iter(found))].shape[-1]} if found else {}
    highest = max((int(example[name].max()) for name in found if example[name].numel()), default=0)
    for name, value in whole.items():
        if _BATCH_VECTOR.search(last_name(name)) and len(value) and bool((value.diff() >= 0).all()):
            found[name] = Axes((NODE,), GRAPH)
            sizes = {NODE: len(value), **sizes, GRAPH: int(value.max()) + 1}
    if not found:
        return {}
    rest = {name: value for name, value in example.items() if name not in found and value.ndim}
    nodes = [len(value) for name, value in rest.items() if EDGE not in name and len(value) > highest]
    sizes = {NODE: nodes[0], **sizes} if nodes else sizes
    for name, value in rest.items():
        fitting = [axis for axis, size in sizes.items() if size == len(value)]
        if fitting:
            axis = EDGE if EDGE in name and EDGE in fitting else fitting[0]
            found[name] = _features_of(axis, name, value)
    return found


def _features_of(axis: str, name: str, value: Tensor) -> Axes:
    if value.shape[1:] == (SPACE,) and COORDINATES.search(name):
        return Axes((axis, XYZ))
    return unnamed(value.ndim, (axis,))


def _is_edge_list(name: str, example: Tensors) -> bool:
    value = example[name]
    if value.ndim != 2 or len(value) != 2 or value.is_floating_point():
        return False
    others = [each for each in example.values() if each is not value and each.ndim]
    # Two rows of token ids would have their batch in common with the other inputs.
    stands_alone = bool(others) and all(len(each) != 2 for each in others)
    points_at_rows = stands_alone and others[0].is_floating_point() and bool((value < len(others[0])).all())
    return bool(re.search("edge|adj", name)) or points_at_rows
