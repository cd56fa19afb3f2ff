"""Convolutions and pooling: each result reads a window of its input."""

import math
from collections.abc import Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from compnets.engine.proof.trusted.concrete.call import Call, Rule
from compnets.engine.proof.trusted.concrete.shadow import Field, Shadow, union, with_rank
from compnets.engine.proof.trusted.stops import FINITE

_OUTSIDE = -1  # a tap that falls on padding


def _taps(size: int, results: int, kernel: int, stride: int, padding: int, dilation: int) -> Tensor:
    """[results, kernel]: the place that each tap of each window reads."""
    places = torch.arange(results)[:, None] * stride - padding + torch.arange(kernel) * dilation
    return places.where((places >= 0) & (places < size), _OUTSIDE)


def _transposed_taps(
    size: int, results: int, kernel: int, stride: int, padding: int, dilation: int
) -> Tensor:
    scaled = torch.arange(results)[:, None] + padding - torch.arange(kernel) * dilation
    return (scaled // stride).where(
        (scaled >= 0) & (scaled < size * stride) & (scaled % stride == 0), _OUTSIDE
    )


def _over_windows(field: Field, taps: Sequence[Tensor]) -> Field:
    """The maximum over a box is taken one axis at a time. The taps are for the last axes."""
    for dim, places in enumerate(taps, field.ndim - len(taps)):
        if field.shape[dim] > 1:
            line = field.movedim(dim, -1)
            padded = torch.cat([line, torch.full_like(line[..., :1], -math.inf)], -1)
            field = padded[..., places].amax(-1).movedim(-1, dim)
    return field


def _each_axis(setting: Sequence[int] | int, rank: int) -> list[int]:
    listed = [setting] if isinstance(setting, int) else list(setting)
    return listed * rank if len(listed) == 1 else listed


def _all_taps(call: Call, kernel: Sequence[int], stride: Sequence[int]) -> list[Tensor]:
    rank = len(kernel)
    settings = (_each_axis(each, rank) for each in (stride, call["padding"], call.get("dilation", 1)))
    axes = zip(call.first.shape[-rank:], call.output.shape[-rank:], kernel, *settings, strict=True)
    return [(_transposed_taps if call.get("transposed") else _taps)(*axis) for axis in axes]


def _convolution(call: Call) -> Shadow | None:
    tensor, weight, groups = call["input"], call["weight"], call["groups"]
    if tensor.ndim != weight.ndim:
        return None

    def by_group(field: Field) -> Field:
        if field.shape[1] == 1:
            return field
        grouped: Field = field.unflatten(1, (groups, -1)).amax(2)
        return grouped.repeat_interleave(call.output.shape[1] // groups, 1)

    channels, taps = call.of(tensor).mixed(by_group), _all_taps(call, weight.shape[2:], call["stride"])
    # A masked convolution multiplies its weights by a known mask, and reads only the taps that are left.
    live = (~with_rank(call.of(weight).zero, weight.ndim)).any(0).any(0).expand(weight.shape[2:])
    boxes = [taps]
    if not live.all() and live.any() and not channels.huge:
        call.assume(FINITE)
        boxes = [
            [axis[:, [at]] for axis, at in zip(taps, tap, strict=True)] for tap in live.nonzero().tolist()
        ]
    read = channels.mixed(lambda field: reduce(torch.maximum, [_over_windows(field, box) for box in boxes]))
    return union(read, call.others(tensor))


def _pooling(rank: int, call: Call) -> Shadow:
    kernel = _each_axis(call["kernel_size"], rank)
    return call.of(call.first).mixed(
        partial(_over_windows, taps=_all_taps(call, kernel, call["stride"] or kernel))
    )


def _spatial(rank: int, call: Call) -> Shadow:
    """Resampling, taken to mix all positions and to keep rows and channels apart."""
    return call.of(call.first).along(range(-rank, 0))


def _patches(call: Call) -> Shadow:
    """`unfold` and `fold`, taken to keep only rows apart."""
    batched = max(call.first.ndim, call.output.ndim) == 4
    rows = call.of(call.first).along(range(batched, call.first.ndim))
    return rows.each(lambda field: field.reshape([-1] + [1] * (call.output.ndim - 1)))


_RESAMPLING = {
    1: "upsample_linear1d",
    2: "_adaptive_avg_pool2d adaptive_max_pool2d upsample_bilinear2d upsample_bicubic2d",
    3: "_adaptive_avg_pool3d adaptive_max_pool3d upsample_trilinear3d",
}
RULES: dict[str, Rule] = {
    **{f"max_pool{rank}d_with_indices": partial(_pooling, rank) for rank in (2, 3)},
    **{f"avg_pool{rank}d": partial(_pooling, rank) for rank in (2, 3)},
    **{name: partial(_spatial, rank) for rank, names in _RESAMPLING.items() for name in names.split()},
    **dict.fromkeys(["convolution", "_convolution"], _convolution),
    **dict.fromkeys(["im2col", "col2im"], _patches),
}
