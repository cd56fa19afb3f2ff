"""Moving weights: far, to wake branches that start at zero, or by a rounding error, to measure noise."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

OPEN = 0.5  # not 1, at which a gate that blends two branches shuts the other
_POOL = 65_537  # a prime, so that the rows of a tensor tiled from the pool all differ
_POOLS = 8  # so many times that are drawn, so that tensors start at different places
_VARIANCE = "running_var"  # of a norm layer, which must stay positive


@dataclass(frozen=True)
class Weights:
    """The initial weights (strength 0), a seeded perturbation of them, or tensors read from a file."""

    strength: float = 0.0
    seed: int = 0
    keep_signs: bool = False
    saved: tuple[tuple[str, Tensor], ...] = ()
    gates: tuple[str, ...] = ()  # paths of zeros that are set to `OPEN`

    @property
    def kind(self) -> str:
        return "perturbed" if self.strength else "initial"

    def values(
        self, initial: Mapping[str, Tensor], units: Mapping[str, float]
    ) -> Iterator[tuple[str, Tensor]]:
        """One at a time, so that a large model never holds them all twice."""
        rng, saved = random.Random(self.seed), dict(self.saved)
        for name, value in initial.items():
            if saved or not self.strength:
                yield name, saved[name].to(value) if name in saved else value
            else:
                yield name, self._perturb(name, value, _noise(value, rng), units[name])

    def same_as(self, other: "Weights") -> bool:
        return self is other or (not self.saved and not other.saved and self == other)

    def _perturb(self, name: str, value: Tensor, noise: Tensor, size: float) -> Tensor:
        # Signs are kept for models that take roots and logarithms of weights, or whose decays are near 1.
        if self.keep_signs or name.endswith(_VARIANCE):
            shrunk = value * torch.exp(-self.strength * noise.abs())
            return torch.where(value == 0, self.strength * size * noise.abs(), shrunk)
        return torch.add(value, noise, alpha=self.strength * size)


@cache
def _pool(dtype: torch.dtype) -> Tensor:
    return torch.randn(_POOLS * _POOL, generator=torch.Generator().manual_seed(0), dtype=dtype, device="cpu")


def _noise(value: Tensor, rng: random.Random) -> Tensor:
    """A stretch of numbers that were drawn once: drawing anew costs more than a small model's forward."""
    start, count = rng.randrange((_POOLS - 1) * _POOL), value.numel()
    pool = _pool(value.dtype if value.is_complex() else torch.float32)
    if count <= _POOL and value.is_contiguous():
        return pool.as_strided(value.shape, value.stride(), start).to(value)
    return pool[start : start + _POOL].to(value).repeat(count // _POOL + 1)[:count].view(value.shape)


def unit(value: Tensor) -> float:
    """The size of a change that matters to this tensor: its own, or that of a usual initialisation."""
    if not value.numel():
        return 1.0
    fan_in = value.numel() // len(value) if value.ndim > 1 else 1
    size = float(torch.linalg.vector_norm(value)) / math.sqrt(value.numel())
    return max(size if math.isfinite(size) else 0.0, fan_in**-0.5)


def normal_like(value: Tensor, generator: torch.Generator) -> Tensor:
    dtype = value.dtype if value.is_complex() else torch.float32
    if value.numel() <= _POOL:
        return torch.randn(value.shape, generator=generator, dtype=dtype).to(value)
    pool = torch.randn(_POOL, generator=generator, dtype=dtype).to(value)
    return pool.repeat(value.numel() // _POOL + 1)[: value.numel()].view(value.shape)


def jittered(value: Tensor, size: float, generator: torch.Generator) -> Tensor:
    """The tensor as another rounding might have left it. Whole numbers, such as masks, are exact."""
    if value.is_complex():
        return value * (1 + size * normal_like(value, generator))
    if not value.is_floating_point():
        return value
    movable = value.frac().abs_() > 0
    return torch.where(movable, torch.addcmul(value, value, normal_like(value, generator), value=size), value)
