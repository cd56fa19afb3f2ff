"""Evaluating a `mask_mod` or a `score_mod` for every row, head, query and key at once.

Such a function is written for single numbers, and torch maps it with `vmap`, which no proof for every size
can follow. So it is given index tensors that broadcast against each other instead. That computes the same as
long as it only does arithmetic and looks up single entries. A mode watches over that, and leaves anything
else to `vmap`.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

ROW, HEAD, QUERY, KEY = AXES = range(4)

_OPERATORS = "add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift"
_ELEMENTWISE = re.compile(
    rf"[ri]?({_OPERATORS})|(logical|bitwise)_(and|or|xor|not)|eq|ne|lt|le|gt|ge|invert|neg|abs|sign"
    "|floor|ceil|round|trunc|floor_divide|remainder|fmod|where|clip|clamp(_min|_max)?|minimum|maximum"
    "|exp2?|log(2|1p)?|r?sqrt|square|reciprocal|tanh|sigmoid|relu|sin|cos|erf|isfinite"
    "|(zeros|ones|full)_like|clone|detach|contiguous|to|type_as|bool|int|long|float|double|half|bfloat16"
)
_IN_PLACE = re.compile(rf"__i({_OPERATORS})__|__setitem__|.*[^_]_")
_OF_TWO = frozenset({"min", "max"})  # of one, they reduce
_ABOUT_THE_TYPE = frozenset({"dtype", "device", "new_zeros", "new_ones", "new_full", "new_tensor"})
_SETTINGS = (int, float, str, type(None), type(...), torch.dtype, torch.device)


@dataclass
class Evaluation:
    values: Tensor  # [rows, heads, queries, keys], or 1 along an axis that they do not depend on
    axes: frozenset[int] = frozenset(AXES)  # whose index was used
    # Every call of torch, with its operands. Equal steps give equal values. None where they were not seen.
    steps: list[Any] | None = None
    held: list[Tensor] = field(default_factory=list)  # that the steps name by their ids, which stay their own
    tables: list[Tensor] = field(default_factory=list)  # those of them that may be about rows or positions


def evaluate(
    function: Callable[..., Tensor], sizes: Sequence[int], device: Any, scores: Tensor | None = None
) -> Evaluation:
    """`function(b, h, q, k)`, or with `scores` `function(score, b, h, q, k)`."""
    ranges = [torch.arange(size, device=device) for size in sizes]
    indices = [each.view([-1 if axis == own else 1 for axis in AXES]) for own, each in enumerate(ranges)]
    given = [(each, frozenset({axis})) for axis, each in enumerate(indices)]
    given = given if scores is None else [(scores, frozenset(AXES)), *given]
    broadcast = _Broadcast(given)
    try:
        with broadcast:
            result = function(*[each for each, _ in given])
        return broadcast.evaluation(result)
    except _NotElementwise:
        return Evaluation(_mapped(function, ranges, scores))


def contents_of(tensor: Tensor) -> object:
    """Equal for a tensor until it is written to. The prover for every size gives an answer of its own."""
    if has_torch_function((tensor,)):
        return handle_torch_function(contents_of, (tensor,), tensor)
    return object() if tensor.is_inference() else (id(tensor), tensor.data_ptr(), tensor._version)


def _mapped(function: Callable[..., Tensor], ranges: list[Tensor], scores: Tensor | None) -> Tensor:
    """As torch's eager kernel does it."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    for each in ranges:
        len(each)  # ends a proof for every size here, and not inside vmap
    first = () if scores is None else (scores,)
    for axis in reversed(AXES):
        function = torch.vmap(function, (*[0] * len(first), *[0 if each == axis else None for each in AXES]))
    with TransformGetItemToIndex():
        return function(*first, *ranges)


class _NotElementwise(BaseException):
    """It must pass the function's own handlers."""


@dataclass
class _Value:
    """A tensor that the function has made."""

    tensor: Tensor
    number: int
    axes: frozenset[int] | None  # None if it is the same for all pairs, and has no dimensions for them
    # For `table[b]`, so that `table[b][q]` can be looked up as `table[b, q]`.
    lookup: tuple[Tensor, tuple[Any, ...]] | None = None


class _Broadcast(TorchFunctionMode):
    def __init__(self, given: list[tuple[Tensor, frozenset[int]]]) -> None:
        super().__init__()
        self._numbers = count()
        self._made = {id(each): _Value(each, next(self._numbers), axes) for each, axes in given}
        self._held: list[Tensor] = []
        self._steps: list[Any] = []
        self._tables: list[Tensor] = []

    def evaluation(self, result: Any) -> Evaluation:
        axes = self._axes(result)
        if not isinstance(result, Tensor) or result.ndim != (0 if axes is None else len(AXES)):
            raise _NotElementwise
        steps = [*self._steps, self._described(result)]
        values = result[None, None, None, None] if axes is None else result
        return Evaluation(values, axes or frozenset(), steps, self._held, self._tables)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        tensors = [each for each in _operands([args, list(kwargs.values())]) if isinstance(each, Tensor)]
        used = [own for each in tensors if (own := self._axes(each)) is not None]
        axes, lookup = frozenset().union(*used) if used else None, None
        if "rand" in name or (_IN_PLACE.fullmatch(func.__name__) and not self._is_computed(args[0])):
            raise _NotElementwise
        self._steps.append((func, self._described(args), self._described(sorted(kwargs.items()))))
        if not (name == "getitem" and axes == frozenset({HEAD})):
            self._tables += [each for each in tensors if id(each) not in self._made and each.ndim]
        if axes is None or (name in _ABOUT_THE_TYPE and len(tensors) == 1):
            result, axes = func(*args, **kwargs), None
        elif name == "getitem":
            lookup = self._lookup(*args)
            result = lookup[0][lookup[1]]
        elif _ELEMENTWISE.fullmatch(name) or (name in _OF_TWO and len(tensors) == 2):
            result = func(
                *map(self._number, args), **{key: self._number(each) for key, each in kwargs.items()}
            )
        else:
            raise _NotElementwise
        for each in _operands(result):
            if isinstance(each, Tensor) and (axes is not None or not any(each is own for own in tensors)):
                self._made[id(each)] = _Value(each, next(self._numbers), axes, lookup)
        return result

    def _axes(self, value: Any) -> frozenset[int] | None:
        return self._made[id(value)].axes if id(value) in self._made else None

    def _is_computed(self, value: Any) -> bool:
        """For each pair, and so shares its memory with nothing that is looked up again."""
        return self._axes(value) is not None and self._made[id(value)].tensor.ndim == len(AXES)

    def _number(self, value: Any) -> Any:
        """One number for each pair. A lone one gets dimensions too, or its type would not count."""
        if not isinstance(value, Tensor):
            return value
        is_lone = self._axes(value) is None
        if value.ndim != (0 if is_lone else len(AXES)):
            raise _NotElementwise
        device = next(iter(self._made.values())).tensor.device
        return value.to(device)[None, None, None, None] if is_lone else value

    def _lookup(self, table: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...]]:
        parts = index if type(index) is tuple else (index,)
        for each in parts:
            is_whole = isinstance(each, Tensor) and each.dtype in (torch.int64, torch.int32)
            if not (
                type(each) is int or (is_whole and each.ndim == len(AXES) * (self._axes(each) is not None))
            ):
                raise _NotElementwise
        if self._axes(table) is None:
            return table, parts
        if (earlier := self._made[id(table)].lookup) is None:
            raise _NotElementwise
        return earlier[0], (*earlier[1], *parts)

    def _described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) in self._made:
                return ("made", self._made[id(value)].number)
            self._held.append(value)
            return ("held", contents_of(value))
        if isinstance(value, slice):
            return ("slice", self._described((value.start, value.stop, value.step)))
        if isinstance(value, list | tuple):
            return [self._described(each) for each in value]
        return (value.__class__, value) if isinstance(value, _SETTINGS) else object()


def _name_of(function: Any) -> str:
    name = str(getattr(function, "__name__", ""))
    return (str(getattr(function.__self__, "__name__", "")) if name == "__get__" else name).strip("_")


def _operands(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _operands(each)
    elif isinstance(value, slice):
        yield from (value.start, value.stop, value.step)
    else:
        yield value
