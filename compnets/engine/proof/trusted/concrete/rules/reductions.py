"""Operators that mix along some axes and leave the others apart: sums, scans, sorts and transforms."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from compnets.engine.proof.trusted.concrete.call import Call, Rule, dims_of
from compnets.engine.proof.trusted.concrete.shadow import (
    Field,
    Shadow,
    converted,
    select,
    union,
    with_rank,
)
from compnets.engine.proof.trusted.stops import ACTIVATION_BOUND, BOUNDED


def _dims(call: Call) -> list[int]:
    return dims_of(call.get("dim"), call.first.ndim)


def _shaped(call: Call, shadow: Shadow) -> Shadow:
    """Drop the reduced axes, unless the call keeps them."""
    if call.output.ndim == call.first.ndim:
        return shadow
    return shadow.each(lambda field: field.squeeze(_dims(call)))


def _largest(field: Field, dims: list[int]) -> Field:
    return field.amax(dims, keepdim=True) if field.ndim else field


def _reduction(call: Call) -> Shadow:
    return _shaped(call, call.of(call.first).along(_dims(call)))


def _sum(call: Call) -> Shadow:
    shadow, dims = call.of(call.first), _dims(call)
    return _shaped(call, shadow.along(dims).fixed(~_largest(~shadow.zero, dims), 0))


def _truth(call: Call) -> Shadow | None:
    """One known element can settle `any` or `all`."""
    if call.get("dim") == []:  # here that means no axis
        return None
    shadow, dims = converted(call.of(call.first), torch.bool), _dims(call)
    deciding = float(call.name == "any")
    result = shadow.along(dims).fixed(~_largest(~shadow.known, dims), 1 - deciding)
    return _shaped(call, result.fixed(_largest(shadow.known & (shadow.least == deciding), dims), deciding))


def _positions(shadow: Shadow, count: int) -> Shadow:
    return shadow.between(0, count - 1)


def _extremum(call: Call) -> list[Shadow]:
    """A maximum over a row with a mask is of an ordinary size, if the row has an ordinary element."""
    shadow, dims = call.of(call.first), _dims(call)
    losing = shadow.most < -ACTIVATION_BOUND if "max" in call.name else shadow.least > ACTIVATION_BOUND
    huge = shadow.huge or bool((shadow.extreme & ~losing).any() or (~_largest(~losing, dims)).any())
    values = _shaped(call, replace(shadow.along(dims), huge=huge))
    indices = _positions(values, math.prod(call.first.shape[dim] for dim in dims))
    if call.name.startswith("arg"):
        return [indices]
    return [values, indices][: len(call.outputs)]


def running(shadow: Shadow, dim: int, *, reverse: bool = False) -> Shadow:
    """Each result is a function of the elements up to its own along `dim`, or from its own on."""
    if reverse:
        return shadow.mixed(lambda field: field.flip(dim).cummax(dim).values.flip(dim))
    return shadow.mixed(lambda field: field.cummax(dim).values)


def _scan(call: Call) -> Shadow:
    shadow = call.of(call.first)
    result = running(shadow, call["dim"])
    if call.name == "cumsum" and shadow.bounded:
        zero = shadow.zero
        return result.fixed(zero.cummin(call["dim"]).values if zero.ndim else zero, 0)
    return result


def _along_axis(call: Call) -> Shadow:
    """The result keeps the axes that were mixed, perhaps at another size."""
    return call.of(call.first).along(_dims(call))


def _cross_product(call: Call) -> Shadow:
    both = union(call.of(call["self"]), call.of(call["other"])).each(lambda f: with_rank(f, call.output.ndim))
    return both.along([call["dim"]])


def _search(call: Call) -> Shadow | None:
    """Each value is looked up in its own row of the sorted sequence, or in the only one."""
    if not isinstance(call["self"], Tensor) or call["sorter"] is not None:
        return None
    sequence = call["sorted_sequence"]
    found = union(
        call.of(sequence).along([-1]) if sequence.ndim > 1 else call.of(sequence).whole(),
        call.of(call["self"]),
    )
    return _positions(found, sequence.shape[-1] + 1)


def _gated(call: Call) -> Shadow:
    half, dim = call.output.shape[call["dim"]], call["dim"]

    def halves(field: Field) -> Field:
        return field if field.shape[dim] == 1 else torch.maximum(*field.split(half, dim))

    return call.of(call.first).mixed(halves)


def _ranking(call: Call) -> list[Shadow]:
    """Sorting and top-k. Elements that a mask sends to the end are never among the first."""
    tensor, shadow = call.first, call.of(call.first)
    values = shadow.along(_dims(call))
    if tensor.ndim == 0:
        return [values, _positions(values, 1)]
    dim = call["dim"] % tensor.ndim
    indices = _positions(values, tensor.shape[dim])
    largest_first = call.get("largest", call.get("descending"))
    last = shadow.most < -ACTIVATION_BOUND if largest_first else shadow.least > ACTIVATION_BOUND
    if shadow.huge or not last.any() or not call.get("sorted", True):
        return [values, indices]
    call.assume(BOUNDED)
    last = with_rank(last, tensor.ndim)
    last = last.expand([tensor.shape[dim] if d == dim else size for d, size in enumerate(last.shape)])
    places = arange_along(dim, tensor.shape[dim], tensor.ndim).double()
    ahead = arange_along(dim, call.output.shape[dim], tensor.ndim) < (~last).sum(dim, keepdim=True)

    def over(members: Tensor, least: Field, most: Field) -> Shadow:
        lowest = least.where(members, math.inf).amin(dim, keepdim=True)
        return values.between(lowest, most.where(members, -math.inf).amax(dim, keepdim=True))

    ranked = select(ahead, values, over(last, shadow.least, shadow.most))
    huge = bool((shadow.extreme & ~last).any())
    return [replace(ranked, huge=huge), select(ahead, over(~last, places, places), indices)]


def arange_along(dim: int, size: int, rank: int) -> Tensor:
    return torch.arange(size).view([size if each == dim else 1 for each in range(rank)])


_REDUCTIONS = "prod var std var_mean std_mean logsumexp linalg_vector_norm count_nonzero aminmax median"
RULES: dict[str, Rule] = {
    **dict.fromkeys([*_REDUCTIONS.split(), "kthvalue", "mode"], _reduction),
    **dict.fromkeys(["sum", "mean"], _sum),
    **dict.fromkeys(["any", "all"], _truth),
    **dict.fromkeys(["amax", "amin", "max", "min", "argmax", "argmin"], _extremum),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"], _scan),
    **dict.fromkeys(["_fft_r2c", "_fft_c2r", "_fft_c2c"], _along_axis),
    **dict.fromkeys(["sort", "topk"], _ranking),
    "glu": _gated,
    "searchsorted": _search,
    "linalg_cross": _cross_product,
}
