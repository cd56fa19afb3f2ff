"""Measuring how far apart the two sides of an equation are. No verdict is made here."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from compnets._support.tensors import typical


@dataclass(frozen=True)
class Comparison:
    left: Tensor
    right: Tensor
    calls: list[tuple[Tensor, Tensor]]  # each input that the law gave the model, and its output
    drew_noise: bool = False
    noise_aligned: bool = True
    coarsest_eps: float = 0.0  # of any float that a rewritten forward computed
    used_quantile: bool = False  # it drew something other than a dropout mask

    @property
    def same_shape(self) -> bool:
        return self.left.shape == self.right.shape

    @cached_property
    def identical(self) -> bool:
        return self.same_shape and torch.equal(self.left, self.right.to(self.left.device))

    @cached_property
    def finite(self) -> bool:
        return all(is_finite(tensor) for tensor in (self.left, self.right, *(y for _, y in self.calls)))

    @cached_property
    def gap(self) -> Tensor:
        """left - right. A masked logit of -inf is a value like any other."""
        dtype = torch.promote_types(self.left.dtype, self.right.dtype)
        dtype = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.float64
        gap = self.left.to(dtype) - self.right.to(self.left.device, dtype)
        return gap.nan_to_num_(nan=0.0, posinf=1e30, neginf=-1e30)

    @cached_property
    def error(self) -> float:
        return 0.0 if self.identical else float(self.gap.abs().max())

    @cached_property
    def scale(self) -> float:
        return max(typical(tensor) for tensor in (self.left, *(y for _, y in self.calls[:1])))

    def beyond(self, tolerance: float) -> Tensor:
        """Where the sides differ by more than this share of their size."""
        if not self.left.is_floating_point():
            return self.gap != 0
        size = self.left.abs().to(self.gap.dtype).nan_to_num_(posinf=0.0)
        return self.gap.abs() > size.add_(self.scale).mul_(tolerance)

    def exceeds(self, tolerance: float) -> bool:
        if self.identical or (self.left.is_floating_point() and self.error <= tolerance * self.scale):
            return False
        return bool(self.beyond(tolerance).any())


def is_finite(tensor: Tensor) -> bool:
    """No NaN and no overflow. Minus infinity is allowed: it is how logits are masked."""
    return not tensor.numel() or not tensor.is_floating_point() or bool(tensor.max() < torch.inf)
