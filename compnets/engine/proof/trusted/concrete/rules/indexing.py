"""Gathers and scatters. Each is rewritten as one index for every axis of the tensor that is indexed.

A known index reads or writes one place. Another may read any place within its bounds, and write any place
along its axis, and whatever it touches reads what the index does.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from compnets.engine.proof.trusted.concrete.call import Call, Rule
from compnets.engine.proof.trusted.concrete.rules.movement import spread_out
from compnets.engine.proof.trusted.concrete.rules.pointwise import choice
from compnets.engine.proof.trusted.concrete.rules.reductions import arange_along
from compnets.engine.proof.trusted.concrete.shadow import (
    Field,
    Shadow,
    constant,
    either,
    select,
    union,
    with_rank,
)
from compnets.engine.proof.trusted.stops import Unsupported

# For each axis of the indexed tensor: the shadow of its index, or the axis of the result that runs along it.
Indices = Sequence[Shadow | int]


def _span(index: Shadow, size: int) -> tuple[Tensor, Tensor]:
    """The first and last place that an index may name. A negative one counts from the end."""
    negative = index.most < 0
    first = torch.where(negative, index.least + size, index.least)
    last = torch.where(negative, index.most + size, index.most.where(index.least >= 0, size))
    return first.clamp(0, size - 1).long(), last.clamp(0, size - 1).long()


def _largest_within(field: Field, places: list[Tensor], dim: int, last: Tensor) -> Field:
    """The maximum from `places[dim]` to `last` along `dim`, from two runs whose length is a power of 2."""
    first, runs = places[dim], [field]
    level = torch.frexp((last - first + 1).double()).exponent.long() - 1
    for power in range(int(level.max())):
        runs.append(torch.maximum(runs[-1], runs[-1].roll(-(2**power), dim)))
    table, ending = torch.stack(runs), list(places)
    ending[dim] = last + 1 - 2**level
    return torch.maximum(table[(level, *places)], table[(level, *ending)])


def gathered(source: Shadow, sizes: Sequence[int], indices: Indices, shape: Sequence[int]) -> Shadow:
    """The shadow of `source[indices]`, where the source has `sizes` and the result has `shape`."""

    def largest(field: Field) -> Field:
        places, ranged = [], None
        for dim, index in enumerate(indices):
            first = torch.tensor(0)
            if field.shape[dim] > 1 and isinstance(index, int):
                first = arange_along(index, shape[index], len(shape))
            elif field.shape[dim] > 1 and isinstance(index, Shadow):
                first, last = _span(index, sizes[dim])
                if not (first == last).all():
                    if ranged is None and (first.ndim or last.ndim):
                        ranged = (dim, last)
                    else:
                        field, first = field.amax(dim, keepdim=True), torch.tensor(0)
            places.append(with_rank(first, len(shape)))
        return field[tuple(places)] if ranged is None else _largest_within(field, places, *ranged)

    explicit = [index for index in indices if isinstance(index, Shadow)]
    result = source.chosen(largest).reading(union(*explicit))
    if all(index.known.all() for index in explicit):
        return replace(result, huge=source.huge)
    return result


def scattered(
    base: Shadow,
    sizes: Sequence[int],
    indices: Indices,
    source: Shadow,
    shape: Sequence[int],
    *,
    combine: bool,
) -> Shadow:
    """The shadow after `base[indices] = source`, or with `combine`, after any function of old and new."""
    explicit = [index for index in indices if isinstance(index, Shadow)]
    source = (source.labels() if combine else source).reading(union(*explicit))
    fields = [with_rank(field, len(shape)) for each in (source, *explicit) for field in each.fields]
    address, target, certain = torch.tensor(0), [], True
    for size, index in zip(sizes, indices, strict=True):
        place = None  # None: every place along this axis is treated alike
        if isinstance(index, int):
            if shape[index] != size or any(field.shape[index] > 1 for field in fields):
                place = arange_along(index, shape[index], len(shape))
        elif index.known.all():
            place = _span(index, size)[0]
        else:
            certain = False
        target.append(1 if place is None else size)
        if place is not None:
            address = address * size + place

    def largest(field: Field) -> Field:
        places, values = torch.broadcast_tensors(address, field)
        nothing = field.new_full([math.prod(target)], -math.inf)
        return nothing.scatter_reduce(0, places.flatten(), values.flatten(), "amax").view(target)

    arriving = source.chosen(largest)
    touched = largest(torch.tensor(0.0)) == 0
    if combine:
        return select(touched, union(base, arriving), base)
    return select(touched, arriving if certain else either(base, arriving), base)


def _one_axis(call: Call, index: Shadow) -> list[Shadow | int]:
    rank = call["self"].ndim
    return [index if dim == call["dim"] % rank else dim for dim in range(rank)]


def _listed(call: Call) -> list[Shadow | int]:
    """The indices of an operator that takes a list of places along one axis."""
    rank = call["self"].ndim
    shape = [-1 if dim == call["dim"] % rank else 1 for dim in range(rank)]
    return _one_axis(call, call.of(call["index"]).each(lambda field: field.reshape(shape)))


def _gather(call: Call) -> Shadow | None:
    tensor = call["self"]
    if tensor.ndim == 0 or (call.name == "gather" and call["index"].ndim == 0):
        return None
    indices = _one_axis(call, call.of(call["index"])) if call.name == "gather" else _listed(call)
    return gathered(call.of(tensor), tensor.shape, indices, call.output.shape)


def _embedding(call: Call) -> Shadow:
    table, index = call["weight"], call.of(call["indices"]).each(lambda field: field[..., None])
    return gathered(call.of(table), table.shape, [index, call.output.ndim - 1], call.output.shape)


def _scatter(call: Call) -> Shadow | None:
    tensor, index, source = call["self"], call["index"], call.get("src", call.get("value"))
    if tensor.ndim == 0 or index.ndim != tensor.ndim:
        return None
    corner = tuple(slice(size) for size in index.shape)  # a larger source is read only this far
    values = call.copied(source).each(lambda field: field[corner])
    combine = call.name != "scatter" or "reduce" in call.arguments
    indices = _one_axis(call, call.of(index))
    return scattered(call.of(tensor), tensor.shape, indices, values, index.shape, combine=combine)


def _scatter_listed(call: Call) -> Shadow | None:
    tensor, source = call["self"], call.get("source", call.get("value"))
    if tensor.ndim == 0 or ("source" in call.arguments and source.ndim != tensor.ndim):
        return None
    shape = list(tensor.shape)
    shape[call["dim"]] = call["index"].numel()
    combine = call.name in ("index_add", "index_reduce")
    return scattered(
        call.of(tensor), tensor.shape, _listed(call), call.copied(source), shape, combine=combine
    )


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _advanced(call: Call) -> tuple[list[Shadow | int], list[int]]:
    """NumPy's advanced indexing: the indices, and the shape of what they select."""
    tensor = call["self"]
    given: list[tuple[Shadow, Sequence[int]] | None] = []
    for index in call["indices"]:
        if index is None:
            given.append(None)
        elif not is_mask(index):
            given.append((call.of(index), index.shape))
        elif call.of(index).known.all():
            mask = spread_out(~call.of(index).zero, index.shape, range(index.ndim))
            given += [(constant(places), places.shape) for places in mask.nonzero().unbind(1)]
        else:
            raise Unsupported("a shape depends on values")
    given += [None] * (tensor.ndim - len(given))
    indexed = [dim for dim, each in enumerate(given) if each is not None]
    sliced = [dim for dim, each in enumerate(given) if each is None]
    block = list(torch.broadcast_shapes(*(each[1] for each in given if each is not None)))
    # Adjacent indices put their axes in place of those they index; others put them first.
    start = indexed[0] if indexed[-1] - indexed[0] + 1 == len(indexed) else 0
    shape = [tensor.shape[dim] for dim in sliced]
    shape[start:start] = block
    trailing = (..., *[None] * (len(sliced) - start))
    indices: list[Shadow | int] = []
    for dim, each in enumerate(given):
        if each is None:
            position = sliced.index(dim)
            indices.append(position if position < start else position + len(block))
        else:
            indices.append(each[0].each(lambda field: with_rank(field[trailing], len(shape))))
    return indices, shape


def _index(call: Call) -> Shadow:
    indices, shape = _advanced(call)
    return gathered(call.of(call["self"]), call["self"].shape, indices, shape)


def _index_put(call: Call) -> Shadow | None:
    tensor, values, given = call["self"], call["values"], call["indices"]
    base, source = call.of(tensor), call.copied(values)
    if any(is_mask(index) and not call.of(index).known.all() for index in given):
        *skipped, mask = given
        if values.numel() > 1 or call["accumulate"] or any(index is not None for index in skipped):
            return None
        trailing = (..., *[None] * (tensor.ndim - len(skipped) - mask.ndim))
        return choice(call.of(mask).each(lambda field: field[trailing]), source, base)
    if any(is_mask(index) and call.of(index).zero.all() for index in given):
        return base
    indices, shape = _advanced(call)
    source = source.each(lambda field: field.reshape(field.shape[max(0, field.ndim - len(shape)) :]))
    return scattered(base, tensor.shape, indices, source, shape, combine=call["accumulate"])


RULES: dict[str, Rule] = {
    **dict.fromkeys(["gather", "index_select"], _gather),
    **dict.fromkeys(["scatter", "scatter_add", "scatter_reduce"], _scatter),
    **dict.fromkeys(["index_add", "index_reduce", "index_copy", "index_fill"], _scatter_listed),
    **dict.fromkeys(["index", "_unsafe_index"], _index),
    **dict.fromkeys(["index_put", "_index_put_impl"], _index_put),
    "embedding": _embedding,
}
