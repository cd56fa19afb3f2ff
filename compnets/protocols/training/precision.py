"""Mixed precision, without the two places where torch's autocast does harm on a card."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

# cuDNN runs recurrent layers in float16 whatever autocast was asked for, and without loss scaling most of
# their gradient underflows. Autocast refuses binary cross-entropy outright.
_IN_FLOAT32 = {"gru", "lstm", "rnn_tanh", "rnn_relu", "binary_cross_entropy"}


def has_bfloat16(device: torch.device) -> bool:
    """bfloat16 has float32's range, so it needs no loss scaling. Cards that only emulate it gain nothing."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


@contextmanager
def in_bfloat16(device: torch.device) -> Iterator[None]:
    with torch.autocast(device.type, torch.bfloat16), _Exempting(device.type):
        yield


def widened(data: Any) -> Any:
    """With float32 in the place of half precision."""
    return tree_map_only(
        Tensor, lambda t: t.float() if t.dtype in (torch.bfloat16, torch.float16) else t, data
    )


class _Exempting(TorchFunctionMode):
    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _IN_FLOAT32:
            return func(*args, **(kwargs or {}))
        with torch.autocast(self._device_type, enabled=False):
            return func(*widened(args), **widened(kwargs or {}))
