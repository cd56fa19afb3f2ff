"""Small tensor helpers that laws and protocols share."""

from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor


def serialise(tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> bytes:
    # safetensors refuses tensors that share memory, as tied weights do, so each is copied.
    copies = {
        name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, t in tensors.items()
    }
    return safetensors.torch.save(copies, metadata)


def typical(tensor: Tensor) -> float:
    """The median magnitude, blind to zeros and to the huge constants that mask logits."""
    sample = tensor.detach().flatten()[:: tensor.numel() // 4096 * 2 + 1].double().abs()
    ordinary = sample[(sample > 0) & (sample < 1e8)]
    ordinary = ordinary if len(ordinary) else sample[(sample > 0) & (sample < 1e38)]
    return float(ordinary.median()) if len(ordinary) else 0.0
