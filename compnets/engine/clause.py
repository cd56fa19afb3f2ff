"""One equation of a law, and one case in which it is tried."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from compnets.engine.bench import MODES, Mode
from compnets.engine.weights import Weights


class Model(Protocol):
    def __call__(self, x: Tensor, via: Callable[[Tensor], Tensor] | None = None, /) -> Tensor: ...


@dataclass(frozen=True)
class Example:
    """An input `x`, an `other` of the same shape, and a `cut` with `0 < cut < T` if `T > 1`."""

    x: Tensor
    other: Tensor
    cut: int

    @property
    def batch(self) -> int:
        return self.x.shape[0]

    @property
    def length(self) -> int:
        return self.x.shape[1]


Sides = Callable[[Model, Example], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Clause:
    name: str
    equation: str
    sides: Sides
    modes: tuple[Mode, ...] = MODES
    least_batch: int = 1
    least_length: int = 1
    uses_cut: bool = False
    splits: bool = False  # the model runs on each side of the cut, so both must be lengths that it takes
    exact: bool = False
    floor: float = 0.0  # gaps below this share of the output hold, however steady they are
    hint: str = ""
    detail: Callable[[Example], str] | None = None  # what else a reader needs to repeat a case
    locate: Callable[[tuple[int, ...]], str] | None = None  # names a position that has no meaning as an index
    literal: bool = False  # random draws are part of the fault, so none is frozen and no noise is measured
    initial_only: bool = False  # it is a claim about the initial weights
    inner: Sides | None = None  # the same equation for a [B, T, ...] value inside the model
    pooled: Sides | None = None  # and for one that has a batch axis but no time
    doubtful: bool = False  # a violation has an innocent reading, so it is inconclusive

    def cuts(self, length: int, lengths: range) -> range:
        """The cuts that an input of this length allows. Empty if the length is no use."""
        if length < self.least_length or length not in lengths:
            return range(0)
        if not self.splits:
            return range(1, max(length, 2))
        cuts = range(lengths.start, length - lengths.start + 1, lengths.step)
        return cuts if length - lengths.start in lengths else range(0)


@dataclass(frozen=True)
class Trial:
    example: Example
    mode: Mode
    weights: Weights
    seed: int
    warm_up: int = 0  # the length of an earlier call whose traces stay in the model
