"""The nested tensors that nn.TransformerEncoder makes of a padded batch. Each row has one shadow."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from compnets.engine.proof.trusted.concrete.call import Call
from compnets.engine.proof.trusted.concrete.shadow import Shadow, union, with_rank
from compnets.engine.proof.trusted.stops import Unsupported

OPERATORS = frozenset({"_nested_tensor_from_mask", "_nested_tensor_from_mask_left_aligned"})


class Nested:
    def __init__(self) -> None:
        self._rows: dict[int, tuple[Tensor, Shadow, int]] = {}  # by id: the tensor, its shadow, its history

    def recall(self, tensor: Tensor) -> tuple[Shadow, int]:
        if id(tensor) not in self._rows:
            raise Unsupported("a nested tensor has no shadow")
        return self._rows[id(tensor)][1:]

    def follow(self, call: Call, run: Callable[[], Any], history: int) -> tuple[Any, Shadow | None]:
        """The result, and its shadow if it is a plain tensor."""
        if call.name in OPERATORS:
            mask = call.of(call["mask"])
            if not mask.known.all():
                raise Unsupported("a shape depends on values")
            if call.name.endswith("left_aligned"):
                return run(), None
            # The kernel keeps each row up to its first padding.
            kept = with_rank(~mask.zero, 2).cummin(1).values
            rows = call.of(call.first).without(~kept[..., None]).along([1, 2])
        elif call.name == "_transformer_encoder_layer_fwd" and call["mask"] is None:
            rows = union(call.of(call.first), call.others(call.first))
        elif call.name == "to_padded_tensor":
            return run(), call.of(call.first)
        else:
            raise Unsupported("a nested tensor has no shadow")
        result = run()
        self._rows[id(result)] = (result, rows, history)
        return result, None
