"""Watching and rewriting the tensor operations of a forward, without touching the model's code."""

import math
from collections.abc import Callable, Iterator
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

FLOAT32_EPS = torch.finfo(torch.float32).eps


def is_real_or_complex(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def widened(dtype: torch.dtype, to: torch.dtype | None) -> torch.dtype:
    if to is None or not is_real_or_complex(dtype) or torch.finfo(dtype).eps <= torch.finfo(to).eps:
        return dtype
    return to.to_complex() if dtype.is_complex else to


class _Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operation imports torch._dynamo, which takes seconds


class Census(_Mode):
    """Counts a forward's work, and collects the length of every axis that it computes with."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = 0
        self.elements = 0
        self.axes: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operations += 1
        for tensor in _tensors(result):
            self.axes.update(tensor.shape)
            self.elements += 0 if func.is_view else tensor.numel()
        return result


class Rewriter(_Mode):
    """Overrides casts to narrow floats, and freezes random draws, so that two forwards are comparable.

    Seeding aligns dropout only while both forwards draw tensors of the same shapes. Frozen, each draw
    is one value throughout, the `quantile` of its distribution, and dropout keeps everything. That is
    a possible outcome of the draw, and the same outcome at every shape.
    """

    def __init__(self, widen_to: torch.dtype | None, quantile: float | None) -> None:
        super().__init__()
        self._widen_to = widen_to
        self._quantile = quantile
        self.coarsest_eps = 0.0
        self.frozen: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._widen_to and not func.is_view and "out" not in kwargs:
            written = 1 if func._schema.is_mutable else 0
            args = (*args[:written], *map(self._widen, args[written:]))
            kwargs = {key: self._widen(value) for key, value in kwargs.items()}
        name = func.overloadpacket.__name__.rstrip("_")
        if self._quantile and (freeze := _FROZEN.get(name)):
            self.frozen.add(name)
            with torch.random.fork_rng([]):  # the real draw only supplies the shape and type
                drawn = func(*args, **kwargs)
            named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
            return freeze(drawn, self._quantile, named | kwargs)
        result = (_grouped_product if self._widen_to and name == "_grouped_mm" else func)(*args, **kwargs)
        for tensor in _tensors(result):
            if is_real_or_complex(tensor.dtype):
                self.coarsest_eps = max(self.coarsest_eps, torch.finfo(tensor.dtype).eps)
        return result

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(widened(value.dtype, self._widen_to))
        if isinstance(value, torch.dtype):
            return widened(value, self._widen_to)
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            return [self._widen(item) for item in value]
        return value


def _tensors(result: Any) -> Iterator[Tensor]:
    for item in result if isinstance(result, list | tuple) else (result,):
        if isinstance(item, Tensor) and not item.is_nested:
            yield item


def _grouped_product(
    rows: Tensor, experts: Tensor, offs: Tensor, bias: None = None, out_dtype: Any = None
) -> Tensor:
    """The kernel of expert layers, which torch lacks for float64. `offs` ends each expert's rows."""
    *groups, unrouted = rows.tensor_split(offs.tolist())
    products = [group @ expert for group, expert in zip(groups, experts, strict=True)]
    return torch.cat([*products, unrouted.new_zeros(len(unrouted), experts.shape[-1])])


def _fill(drawn: Tensor, value: Tensor | float) -> Tensor:
    return drawn.copy_(value) if isinstance(value, Tensor) else drawn.fill_(value)


def _uniform(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    low, high = args.get("from", 0.0), args.get("to", 1.0)
    return _fill(drawn, low + q * (high - low))


def _normal(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    return _fill(drawn, args.get("mean", 0.0) + NormalDist().inv_cdf(q) * args.get("std", 1.0))


def _integer(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    low = args.get("low", 0)
    return _fill(drawn, low + int(q * (args["high"] - low)))


def _bernoulli(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    if drawn is args["self"] or "p" in args:  # a mask with a given rate
        return _fill(drawn, args.get("p", 0.5) > 0)
    return _fill(drawn, args["self"] > q)  # a sample from the model's own probabilities


def _dropout(drawn: Any, q: float, args: dict[str, Any]) -> Any:
    if args.get("train") is False or args["p"] >= 1:
        return drawn
    return args["input"] / (1 - args["p"]), torch.ones_like(drawn[1])


def _categorical(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    if args["num_samples"] > 1 and not args.get("replacement"):
        return _fill(drawn, args["self"].topk(args["num_samples"]).indices)
    cumulative = args["self"].cumsum(-1)
    return _fill(drawn, (cumulative < q * cumulative[..., -1:]).sum(-1, keepdim=True))


def _leaky(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    if not args.get("training"):
        return drawn
    low, high = args.get("lower", 1 / 8), args.get("upper", 1 / 3)
    return _fill(drawn, torch.nn.functional.leaky_relu(drawn / args["noise"], low + q * (high - low)))


_FROZEN: dict[str, Callable[[Any, float, dict[str, Any]], Any]] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal"), _normal),
    **dict.fromkeys(("randint", "randint_like"), _integer),
    "bernoulli": _bernoulli,
    "native_dropout": _dropout,
    "multinomial": _categorical,
    "rrelu_with_noise": _leaky,
    "exponential": lambda drawn, q, args: _fill(drawn, -math.log1p(-q) / args.get("lambd", 1.0)),
}
