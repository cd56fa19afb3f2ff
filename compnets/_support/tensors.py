"""Small tensor helpers that laws and protocols share."""

from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor

# safetensors has no complex128, so such a tensor is stored as pairs of float64, with this after its name.
COMPLEX128 = "::complex128"


def serialise(tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> bytes:
    return safetensors.torch.save(storable(tensors), metadata)


def storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as safetensors takes them. Only those that it would refuse are copied."""
    stored, seen = {}, set()
    for name, given in tensors.items():
        tensor = given.detach().resolve_conj().resolve_neg().cpu().contiguous()
        if tensor.untyped_storage().data_ptr() in seen:  # as tied weights are
            tensor = tensor.clone()
        seen.add(tensor.untyped_storage().data_ptr())
        if tensor.dtype == torch.complex128:
            stored[name + COMPLEX128] = torch.view_as_real(tensor)
        else:
            stored[name] = tensor
    return stored


def typical(tensor: Tensor) -> float:
    """The median magnitude, blind to zeros and to the huge constants that mask logits."""
    sample = tensor.detach().flatten()[:: tensor.numel() // 4096 * 2 + 1].cpu().double().abs()
    ordinary = sample[(sample > 0) & (sample < 1e8)]
    ordinary = ordinary if len(ordinary) else sample[(sample > 0) & (sample < 1e38)]
    return float(ordinary.median()) if len(ordinary) else 0.0


def is_finite(tensor: Tensor) -> bool:
    """No NaN and no overflow. Minus infinity is allowed: it is how logits are masked."""
    return not tensor.numel() or not tensor.is_floating_point() or bool(tensor.max() < torch.inf)


def all_finite(values: Mapping[str, Tensor]) -> bool:
    return all(map(is_finite, values.values()))
