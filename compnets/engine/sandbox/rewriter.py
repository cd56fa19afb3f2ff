"""Rewriting the operations of a forward, without touching the model's code, so that two are comparable."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from compnets.engine.sandbox.dispatch import (
    Interceptor,
    in_backward,
    named_arguments,
    operator_name,
    results_of,
)
from compnets.engine.sandbox.frozen_draws import (
    DROPOUTS,
    FREEZERS,
    RATES,
    is_fused,
    is_random,
    without_dropout,
)
from compnets.engine.sandbox.weights import normal_like

FLOAT32_EPS = torch.finfo(torch.float32).eps


def is_real_or_complex(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


@cache
def widened(dtype: torch.dtype, to: torch.dtype | None) -> torch.dtype:
    if to is None or not is_real_or_complex(dtype) or torch.finfo(dtype).eps <= torch.finfo(to).eps:
        return dtype
    return to.to_complex() if dtype.is_complex else to


@dataclass(frozen=True)
class Spared:
    """The draws that stay random while the others are frozen."""

    first: int = 0  # so many in each call of the model
    indices: bool = False  # and all that draw places, as a sample of keys does


NONE_SPARED = Spared()
INDEX_DRAWS = frozenset({"randint", "randint_like", "random", "randperm", "multinomial"})


class Rewriter(Interceptor):
    """Overrides casts to floats narrower than `widen_to`, and freezes random draws at a `quantile`.

    Seeding aligns dropout only while both forwards draw tensors of the same shapes. Frozen, each draw
    is one value throughout, and dropout keeps everything. That is a possible outcome of the draw, and the
    same outcome at every shape. With `no_dropout`, what dropout keeps is not scaled up either.
    """

    def __init__(
        self,
        widen_to: torch.dtype | None,
        quantile: float | None = None,
        no_dropout: bool = False,
        spared: Spared = NONE_SPARED,
    ) -> None:
        super().__init__()
        self._widen_to, self._quantile, self._no_dropout = widen_to, quantile, no_dropout
        self._spared, self._draws = spared, 0
        self.coarsest_eps = 0.0
        self.frozen: set[str] = set()
        self.drew_in_backward = False
        self.froze_all = True  # false after a random operator that has no known quantiles

    def __enter__(self) -> Any:
        self._draws = 0
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        if self._widen_to and not func.is_view and "out" not in kwargs:
            written = int(func._schema.is_mutable)
            args = (*args[:written], *map(self._widened, args[written:]))
            kwargs = {key: self._widened(value) for key, value in kwargs.items()}
        if self._quantile and is_fused(func):
            args, kwargs = self._without_fused_dropout(func, args, kwargs)
        elif self._quantile and is_random(func):
            if name not in FREEZERS:
                self.froze_all = False
            elif not self._spares(name):
                return self._frozen(func, name, self._quantile, args, kwargs)
        kernel = _grouped_product if self._widen_to and name == "_grouped_mm" else func
        result = kernel(*args, **kwargs)
        for tensor in results_of(result):
            if is_real_or_complex(tensor.dtype):
                self.coarsest_eps = max(self.coarsest_eps, torch.finfo(tensor.dtype).eps)
        return result

    def _spares(self, name: str) -> bool:
        self._draws += 1
        return self._draws <= self._spared.first or (self._spared.indices and name in INDEX_DRAWS)

    def _frozen(self, func: Any, name: str, quantile: float, args: Any, kwargs: dict[str, Any]) -> Any:
        self.frozen.add(name)
        self.drew_in_backward |= in_backward()
        named = named_arguments(func, args, kwargs)
        devices = [each.device for each in named.values() if isinstance(each, Tensor)]
        device = torch.device(named.get("device") or next(iter(devices), "cpu"))
        # The real draw only supplies the shape and type, and must leave its device's generator where it was.
        with _generator_kept(device):
            drawn = func(*args, **kwargs)
        if (
            self._no_dropout
            and name in DROPOUTS
            and (kept := without_dropout(name, drawn, named)) is not None
        ):
            return kept
        return FREEZERS[name](drawn, quantile, named)

    def _without_fused_dropout(
        self, func: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """Fused attention and cuDNN draw their masks inside the kernel, so there the rate is set to zero."""
        named = named_arguments(func, args, kwargs)
        rates = {key: 0.0 for key in RATES if named.get(key)}
        if rates:
            self.frozen.add("fused dropout")
        named |= rates
        return tuple(named.values())[: len(args)], {key: named[key] for key in kwargs}

    def _widened(self, value: Any) -> Any:
        """An operator's arguments nest in lists alone, and a pytree walk would cost more than its kernel."""
        if isinstance(value, Tensor):
            wide = widened(value.dtype, self._widen_to)
            return value if wide == value.dtype else value.to(wide)
        if isinstance(value, list | tuple):
            return [self._widened(item) for item in value]
        return widened(value, self._widen_to) if isinstance(value, torch.dtype) else value


class Shaker(Rewriter):
    """Moves the result of each operator by a rounding error. Whatever amplifies rounding amplifies this.

    Moving the weights would not do: a term that a far larger one has absorbed is lost alike every time.
    """

    def __init__(self, seed: int, quantile: float | None, no_dropout: bool) -> None:
        super().__init__(None, quantile, no_dropout)
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.is_view or not any(each.is_floating_point() for each in results_of(args)):  # it is exact
            return result
        shaken = tree_map_only(Tensor, self._shaken, result)
        if not func._schema.is_mutable:
            return shaken
        for written, value in zip(results_of(result), results_of(shaken), strict=True):
            written.copy_(value)
        return result

    def _shaken(self, value: Tensor) -> Tensor:
        if not value.is_floating_point() or value.layout != torch.strided or value.is_nested:
            return value
        return value.clone().mul_(1 + torch.finfo(value.dtype).eps * normal_like(value, self._generator))


def _generator_kept(device: torch.device) -> AbstractContextManager[None]:
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


def _grouped_product(
    rows: Tensor, experts: Tensor, offs: Tensor, bias: None = None, out_dtype: Any = None
) -> Tensor:
    """The kernel of expert layers, which torch lacks for float64. `offs` ends each expert's rows."""
    *groups, unrouted = rows.tensor_split(offs.tolist())
    if experts.ndim == 2:  # the gradient of the experts: the groups lie along the inner dimension
        pairs = zip(rows.tensor_split(offs.tolist(), dim=1), experts.tensor_split(offs.tolist()), strict=True)
        return torch.stack([left @ right for left, right in pairs][:-1])
    products = [group @ expert for group, expert in zip(groups, experts, strict=True)]
    return torch.cat([*products, unrouted.new_zeros(len(unrouted), experts.shape[-1])])
