"""Operators that copy elements to places fixed by shapes. Most are run on the shadows themselves."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch.nn import functional as F

from compnets.engine.proof.trusted.concrete.call import Call, Rule, dims_of
from compnets.engine.proof.trusted.concrete.shadow import Field, Shadow, select, with_rank


def spread_out(field: Field, shape: Sequence[int], dims: Iterable[int]) -> Field:
    """The field at its full size along `dims`."""
    field, full = with_rank(field, len(shape)), set(dims)
    return field.expand([shape[dim] if dim in full else size for dim, size in enumerate(field.shape)])


def _joined(call: Call) -> Shadow:
    rank = call.output.ndim
    dim = call["dim"] % rank
    parts = [tensor for tensor in call["tensors"] if tensor.numel()]
    shadows = [call.copied(tensor) for tensor in parts]
    lengths = [1 if call.name == "stack" else tensor.shape[dim] for tensor in parts]
    if call.name == "stack":
        shadows = [shadow.each(lambda field: field.unsqueeze(dim)) for shadow in shadows]

    def join(fields: Sequence[Field]) -> Field:
        first = fields[0]
        if (first.ndim == 0 or first.shape[dim] == 1) and all(torch.equal(first, each) for each in fields):
            return first
        fields = [with_rank(field, rank) for field in fields]
        shape = [max(sizes) for sizes in zip(*(field.shape for field in fields), strict=True)]
        pieces = [
            field.expand([*shape[:dim], length, *shape[dim + 1 :]])
            for field, length in zip(fields, lengths, strict=True)
        ]
        return torch.cat(pieces, dim)

    low, high, least, most = map(join, zip(*(shadow.fields for shadow in shadows), strict=True))
    return Shadow(low, high, least, most, any(shadow.huge for shadow in shadows))


def _padded(call: Call) -> Shadow:
    tensor, pad = call["self"], call["pad"]
    shadow, filler = call.of(tensor), call.copied(call["value"])
    dims = [tensor.ndim - 1 - index // 2 for index, amount in enumerate(pad) if amount]

    def padded(field: Field, value: Field) -> Field:
        if field.ndim == 0 and field.item() == value.item():
            return field
        return F.pad(spread_out(field, tensor.shape, dims), pad, value=value.item())

    low, high, least, most = map(padded, shadow.fields, filler.fields)
    return Shadow(low, high, least, most, shadow.huge or filler.huge)


def _triangle(call: Call) -> Shadow:
    keep = getattr(torch, call.name)(torch.ones(call.output.shape[-2:], dtype=torch.bool), call["diagonal"])
    shadow = call.of(call["self"]).each(lambda field: with_rank(field, call.output.ndim))
    return select(keep, shadow, call.copied(0))


def _repeated(call: Call) -> Shadow:
    repeats = call["repeats"]

    def repeated(field: Field) -> Field:
        field = with_rank(field, len(repeats))
        return field.repeat(
            [count if size > 1 else 1 for count, size in zip(repeats, field.shape, strict=True)]
        )

    return call.of(call["self"]).each(repeated)


def _moved(call: Call, shadow: Shadow, dims: Iterable[int]) -> Shadow:
    """The operator itself moves each field, which needs its full size only along the axes it touches."""
    names = [each.name for each in call.operator._schema.arguments if not each.is_out]
    settings, touched = [call[name] for name in names[1:]], list(dims)
    kernel = getattr(torch.ops.aten, call.name)
    return shadow.each(lambda field: kernel(spread_out(field, call.first.shape, touched), *settings))


def _rerun(touched: Callable[[Call], Iterable[int]]) -> Rule:
    return lambda call: _moved(call, call.of(call.first), touched(call))


def _named_dims(call: Call) -> list[int]:
    return dims_of(call["dims"], call.first.ndim)


def _last(count: int) -> Callable[[Call], Iterable[int]]:
    return lambda call: range(call.first.ndim - count, call.first.ndim)


def _nearest(call: Call) -> Shadow:
    """The kernel rounds positions in the tensor's precision, and labels are in float32."""
    labels, spatial = call.of(call.first).labels(), range(2, call.first.ndim)
    if call.first.dtype != torch.float32:
        return labels.along(spatial)
    return _moved(call, labels, spatial)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["cat", "stack"], _joined),
    **dict.fromkeys(["tril", "triu"], _triangle),
    **dict.fromkeys(["flip", "roll"], _rerun(_named_dims)),
    **dict.fromkeys(["pixel_shuffle", "pixel_unshuffle"], _rerun(_last(3))),
    **{
        f"{kind}_pad{rank}d": _rerun(_last(rank))
        for kind in ("reflection", "replication")
        for rank in (1, 2, 3)
    },
    **{
        f"{kind}{rank}d": _nearest
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in (1, 2, 3)
    },
    "constant_pad_nd": _padded,
    "repeat": _repeated,
}
