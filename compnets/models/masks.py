"""Padding masks, as every layer takes them: [B, T], and false or 0 at padding, which may be anywhere."""

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError


def real_positions(hidden: Tensor, mask: Tensor | None) -> Tensor:
    """[B, T] booleans for [B, T, width] states."""
    if hidden.ndim != 3:
        raise CompnetsError(f"hidden states are [batch, time, width], not {list(hidden.shape)}")
    if mask is None:
        return torch.ones_like(hidden[..., 0], dtype=torch.bool)
    if mask.shape != hidden.shape[:2]:
        raise CompnetsError(
            f"the mask must be [batch, time] = {list(hidden.shape[:2])}, not {list(mask.shape)}"
        )
    return mask != 0


def blanked(values: Tensor, real: Tensor) -> Tensor:
    """[B, T, C] with zeros at padding. A product with the mask would let NaN through."""
    return torch.where(real[..., None], values, 0)
