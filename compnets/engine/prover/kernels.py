"""Getting an operator's results: from its kernel, or in a dry run, as memory that is never touched.

A rule never looks at a value that is not known, so a dry run proves the same. Its tensors are on the real
device, so that the model and torch choose the same path as in a real call.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from compnets.engine.prover.call import Call, out_arguments, tensors_in, written_arguments
from compnets.engine.prover.rules import rule_for
from compnets.engine.prover.rules.indexing import is_mask
from compnets.engine.prover.shadow import with_rank
from compnets.engine.prover.stops import Unsupported

# Their shapes follow from their arguments, but torch's meta kernels do not take every type that they do.
_STATIC = frozenset({"histc", "_grouped_mm"})
_DYNAMIC = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


def run(call: Call, args: Any, kwargs: dict[str, Any], *, dry: bool) -> Any:
    operator = call.operator
    if rule_for(operator) is None and call.name not in _STATIC:
        _require_static_shape(call, args, kwargs)
    if not dry or not call.operands or out_arguments(operator):
        return operator(*args, **kwargs)
    if written_arguments(operator) == ("self",) and isinstance(args[0], Tensor):
        return args[0]
    device = kwargs.get("device") or call.operands[0].device

    def allocated(meta: Tensor) -> Tensor:
        return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=device)

    return tree_map_only(Tensor, allocated, _on_meta(call, args, kwargs))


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
    if call.name == "native_batch_norm" and not call["training"]:  # on the CPU it saves no statistics
        return meta(call.first), *(torch.empty(0, dtype=call.first.dtype, device="meta") for _ in range(2))
    args, kwargs = tree_map_only(Tensor, meta, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("meta")
    return call.operator(*args, **kwargs)
