"""Getting an operator's results: from its kernel, or in a dry run, as memory that is never touched.

A rule never looks at a value that is not known, so a dry run proves the same. Its tensors are on the real
device, so that the model and torch choose the same path as in a real call.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from compnets.engine.proof.trusted.concrete.call import Call, out_arguments, tensors_in, written_arguments
from compnets.engine.proof.trusted.concrete.rules import rule_for
from compnets.engine.proof.trusted.concrete.rules.indexing import is_mask
from compnets.engine.proof.trusted.concrete.shadow import with_rank
from compnets.engine.proof.trusted.stops import PAST_THE_TABLE, Unsupported

# Their shapes follow from their arguments, but torch's meta kernels do not take every type that they do.
_STATIC = frozenset({"histc", "_grouped_mm"})
_BATCH_NORMS = ("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training")
_DYNAMIC = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


def run(call: Call, args: Any, kwargs: dict[str, Any], *, dry: bool) -> Any:
    operator = call.operator
    if rule_for(operator) is None and call.name not in _STATIC:
        _require_static_shape(call, args, kwargs)
    if not dry or not call.operands or out_arguments(operator):
        return operator(*args, **kwargs)
    if written_arguments(operator) == ("self",) and isinstance(args[0], Tensor):
        return args[0]
    if call.name == "embedding":
        _require_rows(call)
    device = kwargs.get("device") or call.operands[0].device

    def allocated(meta: Tensor) -> Tensor:
        return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=device)

    return tree_map_only(Tensor, allocated, _on_meta(call, args, kwargs))


def _require_rows(call: Call) -> None:
    """The kernel would refuse a position past the table, and a proof at that length would be of nothing."""
    if (call.of(call["indices"]).least >= len(call["weight"])).any():
        raise Unsupported(PAST_THE_TABLE)


def _require_static_shape(call: Call, args: Any, kwargs: dict[str, Any]) -> None:
    """A meta kernel sees no values, so the shapes that it gives do not depend on any."""
    if any(tag in call.operator.tags for tag in _DYNAMIC):
        raise Unsupported("a shape depends on values")
    try:
        result = _on_meta(call, args, kwargs)
    except Exception:
        raise Unsupported("the operator has no rule, and its shapes may depend on values") from None
    if result is not None and not list(tensors_in(result)):
        raise Unsupported("a value that is not constant reaches Python")


def _on_meta(call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
    def meta(tensor: Tensor) -> Tensor:
        if call.name == "index" and tensor is not call.first and is_mask(tensor):
            return with_rank(~call.of(tensor).zero, tensor.ndim).expand(tensor.shape)
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    if call.name == "histc":
        return torch.empty(call["bins"], dtype=call.first.dtype, device="meta")
    if call.name == "_grouped_mm" and (call["self"].ndim, call["mat2"].ndim) == (2, 3):
        dtype = call["out_dtype"] or call["self"].dtype
        return torch.empty(len(call["self"]), call["mat2"].shape[2], dtype=dtype, device="meta")
    if call.name in _BATCH_NORMS and not call.get("training"):  # on the CPU it saves no statistics
        return meta(call.first), *(torch.empty(0, dtype=call.first.dtype, device="meta") for _ in range(2))
    if call.name == "index" or written_arguments(call.operator):
        args, kwargs = tree_map_only(Tensor, meta, (args, kwargs))
        return call.operator(*args, **kwargs)
    arguments = {**kwargs, "device": torch.device("meta")} if "device" in kwargs else kwargs
    return _meta_result(
        call.operator, _described(args), _described(arguments.items()), torch.get_default_dtype()
    )


class _Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


def _described(values: Iterable[Any]) -> tuple[Any, ...]:
    """Hashable, and with each number's type: 1 and 1.0 are equal, and promote differently."""

    def described(value: Any) -> Any:
        if isinstance(value, Tensor):
            return _Layout(value.shape, value.stride(), value.dtype)
        return (list, _described(value)) if isinstance(value, list | tuple) else (type(value), value)

    return tuple(map(described, values))


def _rebuilt(value: Any) -> Any:
    if isinstance(value, _Layout):
        return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device="meta")
    return [_rebuilt(item) for item in value[1]] if value[0] is list else value[1]


@lru_cache(maxsize=1024)
def _meta_result(operator: OpOverload, args: Any, kwargs: Any, default_dtype: torch.dtype) -> Any:
    """Meta kernels are slow, and each layer of a model asks the same."""
    return operator(*map(_rebuilt, args), **dict(map(_rebuilt, kwargs)))
