"""What the engine's dispatch modes share. They see each ATen operator of a forward, whatever its code."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class Interceptor(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operation imports torch._dynamo, which takes seconds


def operator_name(func: Any) -> str:
    """The same for an operator and its in-place form."""
    return str(func.overloadpacket.__name__).rstrip("_")


def named_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs


def results_of(result: Any) -> Iterator[Tensor]:
    """An operator returns one tensor or a flat list, and this runs too often for a pytree walk."""
    for item in result if isinstance(result, list | tuple) else (result,):
        if isinstance(item, Tensor) and not item.is_nested:
            yield item


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
