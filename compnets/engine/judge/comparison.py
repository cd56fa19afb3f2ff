"""Measuring how far apart the two sides of an equation are. No verdict is made here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from compnets._support.tensors import is_finite, typical
from compnets.subjects.leaves import Tensors

HUGE = 1e30  # stands for an infinite gap, and is still a float32


@dataclass(frozen=True)
class Pair:
    """The two sides at one leaf of the output."""

    left: Tensor
    right: Tensor
    whole: Tensor | None = None  # the output that the sides were cut from, for its size
    time_dim: int | None = None  # along which chaos may grow

    @property
    def same_shape(self) -> bool:
        return self.left.shape == self.right.shape

    @cached_property
    def identical(self) -> bool:
        return self.same_shape and torch.equal(self.left, self.right.to(self.left.device))

    @cached_property
    def gap(self) -> Tensor:
        """left - right. A masked logit of -inf is a value like any other."""
        dtype = torch.promote_types(self.left.dtype, self.right.dtype)
        if not dtype.is_floating_point:
            return self.left.cpu().double() - self.right.cpu().double()
        dtype = torch.promote_types(dtype, torch.float32)
        gap = self.left.to(dtype) - self.right.to(self.left.device, dtype)
        return gap.nan_to_num_(nan=0.0, posinf=HUGE, neginf=-HUGE)

    @cached_property
    def error(self) -> float:
        return 0.0 if self.identical else float(self.gap.abs().max())

    @cached_property
    def scale(self) -> float:
        return max(typical(tensor) for tensor in (self.left, self.whole) if tensor is not None)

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

    def pooled(self, noise: Tensor) -> Tensor:
        """The most noise at or before each position, so that late chaos hides no early fault."""
        if self.time_dim is None:
            return noise.max().expand_as(noise)
        others = [dim for dim in range(noise.ndim) if dim != self.time_dim]
        by_position = noise.amax(others, keepdim=True) if others else noise
        return by_position.cummax(self.time_dim).values.expand_as(noise)


@dataclass(frozen=True)
class Call:
    inputs: Tensors
    outputs: Tensors


@dataclass(frozen=True)
class Comparison:
    pairs: Mapping[str, Pair]
    calls: Sequence[Call] = ()
    elements: Mapping[str, str] = field(default_factory=dict)  # the group element behind each pair
    drew_noise: bool = False
    noise_aligned: bool = True  # every call left the random streams at the same place
    # These are known only of a rewritten forward.
    coarsest_eps: float = 0.0
    used_quantile: bool = False  # it drew something other than a dropout mask
    drew_in_backward: bool = False
    has_missing: bool = False  # the inputs hold NaN, so NaN in an output is no fault

    @property
    def same_shape(self) -> bool:
        return all(pair.same_shape for pair in self.pairs.values())

    @property
    def identical(self) -> bool:
        return all(pair.identical for pair in self.pairs.values())

    @property
    def empty(self) -> bool:
        return not any(pair.left.numel() for pair in self.pairs.values())

    @cached_property
    def finite(self) -> bool:
        sides = [side for pair in self.pairs.values() for side in (pair.left, pair.right)]
        outputs = [value for call in self.calls for value in call.outputs.values() if not self.has_missing]
        return all(map(is_finite, {id(tensor): tensor for tensor in (*sides, *outputs)}.values()))

    @property
    def worst(self) -> Pair:
        return max(self.pairs.values(), key=lambda pair: pair.error)

    @property
    def error(self) -> float:
        return self.worst.error

    def exceeds(self, tolerance: float) -> bool:
        return any(pair.exceeds(tolerance) for pair in self.pairs.values())

    def has_one_input(self) -> bool:
        first = self.calls[0].inputs
        return all(
            Pair(value, first[name]).identical for call in self.calls for name, value in call.inputs.items()
        )
