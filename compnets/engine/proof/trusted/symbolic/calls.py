"""Calls of torch: their names, and the record by which a trace is held against a real forward."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compnets.engine.proof.trusted.symbolic.graph import Shape
from compnets.engine.proof.trusted.symbolic.rules import pointwise

ABOUT_SIZES = frozenset({"shape", "size", "numel", "nelement"})
ABOUT_PLACE = frozenset({"device", "is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu", "get_device"})
# A blank has the right type and rank, so it can answer these itself.
ABOUT_FORM = frozenset(
    {
        "dtype",
        "ndim",
        "dim",
        "ndimension",
        "is_floating_point",
        "is_complex",
        "element_size",
        "itemsize",
        "layout",
    }
    | {"is_nested", "is_sparse", "is_quantized", "result_type", "is_inference", "names", "is_mkldnn"}
)
QUESTIONS = ABOUT_SIZES | ABOUT_PLACE | ABOUT_FORM | {"requires_grad", "len", "contents_of"}
_IN_PLACE = {
    f"__i{name}__": name for name in ("add", "sub", "mul", "div", "and", "or", "xor", "truediv", "pow")
}


@cache
def name_of(function: Any) -> str:
    """The same for a method, an attribute and an operator: `add`, `shape`, `getitem`."""
    name = str(getattr(function, "__name__", function))
    if name == "__get__":
        name = str(getattr(function.__self__, "__name__", None) or function.__self__.fget.__name__)
    if name in ("__bool__", "__int__", "__float__", "__index__"):
        return f"as {name.strip('_')}"
    name = _IN_PLACE.get(name, name.strip("_"))
    return pointwise.SPELLINGS.get(name, name)


def is_recorded(name: str) -> bool:
    """Whether a real call and its trace must both make this call."""
    return name not in QUESTIONS


class Made(NamedTuple):
    """One call of torch, as far as a trace and a real forward can be compared."""

    name: str
    flags: tuple[bool, ...]  # among its arguments, such as `is_causal`
    results: tuple[tuple[Shape, torch.dtype], ...]

    def __str__(self) -> str:
        return f"{self.name} for " + (
            ", ".join(f"{list(shape)} {dtype}" for shape, dtype in self.results) or "no tensor"
        )


def made(
    name: str, args: Any, kwargs: dict[str, Any], result: Any, shape_of: Callable[[Tensor], Shape]
) -> Made:
    flags = [each for each in (*args, *kwargs.values()) if type(each) is bool]
    results = [(shape_of(each), each.dtype) for each in leaves_of(result) if isinstance(each, Tensor)]
    return Made(name, tuple(flags), tuple(results))


def is_in_place(func: Any, kwargs: dict[str, Any]) -> bool:
    name = str(getattr(func, "__name__", ""))
    return (
        name in (*_IN_PLACE, "__setitem__", "__set__")
        or (name.endswith("_") and not name.endswith("__"))
        or kwargs.get("out") is not None
    )


def leaves_of(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from leaves_of(each)
    elif type(value) is slice:
        yield from (value.start, value.stop, value.step)
    else:
        yield value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [mapped(function, each) for each in value]
        return tuple(items) if type(value) is torch.Size else type(value)(items)
    if type(value) is slice:
        return slice(*map(function, (value.start, value.stop, value.step)))
    return function(value)
