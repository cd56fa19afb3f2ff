"""The values that one input may take, and how they are drawn from a seed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import torch
from torch import Tensor

from compnets.subjects.axes import BATCH, UNNAMED, Axes

# plain: uniform tokens or normal features. skewed: a few tokens in runs, or large features with a
# common offset; these fill capacity limits and cross thresholds. sweep: token ids in a fixed order.
Style = Literal["plain", "skewed", "sweep"]

IGNORED_LABEL = -100  # torch's default ignore_index
SKEW_GAIN, SKEW_OFFSET = 3, 2  # far enough out to saturate a sigmoid, and short of overflow
LONGEST_RUN = 8
FEW_SEGMENTS = 4  # enough for a first, a middle and a last one, while each stays long
CROWDED = 0.25  # the share of draws that have any number of segments
MISSING_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Leaf:
    """One tensor among a model's inputs."""

    name: str
    axes: Axes
    example: Tensor
    domain: Domain

    def shape(self, sizes: dict[str, int]) -> tuple[int, ...]:
        pairs = zip(self.axes.names, self.example.shape, strict=True)
        return tuple(sizes.get(axis, size) for axis, size in pairs)

    @property
    def along(self) -> str:
        """The axis along which a mask, positions or segments run: the last that is not the batch."""
        return next((axis for axis in reversed(self.axes.named) if axis != BATCH), UNNAMED)


@dataclass
class Drawing:
    """One input while it is being drawn."""

    sizes: dict[str, int]
    generator: torch.Generator
    style: Style = "plain"
    start: int = 0  # of a sweep
    padded: bool = False
    made: dict[str, Tensor] = field(default_factory=dict)
    segment_counts: dict[str, int] = field(default_factory=dict)  # by axis, where an axis counts them
    _real_lengths: dict[str, Tensor] = field(default_factory=dict)
    _shuffles: dict[str, Tensor] = field(default_factory=dict)
    _segments: dict[str, Tensor] = field(default_factory=dict)

    def integers(self, low: int, high: int, shape: tuple[int, ...] = ()) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator)

    def uniform(self, shape: tuple[int, ...]) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32)

    def real_lengths(self, axis: str) -> Tensor:
        """Of each row. All masks of one axis share them, and one row is full, as in a real batch."""
        if axis not in self._real_lengths:
            size = self.sizes[axis]
            lengths = self.integers(1 if self.padded else size, size + 1, (self.sizes.get(BATCH, 1),))
            lengths[lengths.argmax()] = size
            self._real_lengths[axis] = lengths
        return self._real_lengths[axis]

    def shuffle(self, axis: str) -> Tensor:
        return self._shuffles.setdefault(axis, self.uniform((self.sizes[axis],)).argsort())

    def segments(self, axis: str) -> Tensor:
        """[rows, size] ids that start at 0 and rise by one at each border."""
        if axis not in self._segments:
            size = self.sizes[axis]
            most = size + 1 if self.uniform(()) < CROWDED else FEW_SEGMENTS
            borders = self.segment_counts.get(axis, 1 + int(self.integers(1, max(most, 2)))) - 1
            # The positions with the lowest keys start a new segment, and the first position never does.
            keys = self.uniform((self.sizes.get(BATCH, 1), size)).index_fill(1, torch.tensor(0), 2.0)
            self._segments[axis] = (keys.argsort(1).argsort(1) < min(borders, size - 1)).cumsum(1)
        return self._segments[axis]


class Domain(ABC):
    free: ClassVar[bool] = False  # any entry may be replaced without regard to the others
    derived: ClassVar[bool] = False  # it follows from the sizes and the other leaves

    @abstractmethod
    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor: ...

    def vary(self, leaf: Leaf, value: Tensor, drawing: Drawing) -> Tensor:
        """A second value of the same shape. What gives an input its structure stays as it is."""
        return self.draw(leaf, drawing) if self.free else value


@dataclass(frozen=True)
class Real(Domain):
    """Real or complex features about as large as the example's."""

    free = True
    center: float = 0.0
    scale: float = 1.0
    within: tuple[float, float] | None = None  # with one, values are uniform in it, and never leave it
    usual: Domain | None = None  # the example's own narrower range, to which plain draws keep
    missing: bool = False  # the example holds NaN, which stands for a missing value

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        values = self._present(leaf, drawing)
        if self.missing and drawing.uniform(()) < 1 / 2:  # the other half shows NaN of the model's own
            values = values.masked_fill(drawing.uniform(tuple(values.shape)) < MISSING_SHARE, torch.nan)
        return values

    def _present(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        shape = leaf.shape(drawing.sizes)
        if self.usual and drawing.style != "skewed":
            return self.usual.draw(leaf, drawing)
        if self.within:
            low, high = self.within
            return high - drawing.uniform(shape) * (high - low)
        dtype = torch.complex64 if leaf.example.is_complex() else torch.float32
        noise = torch.randn(shape, generator=drawing.generator, dtype=dtype)
        if drawing.style == "skewed":
            features = [
                size if axis == UNNAMED else 1 for axis, size in zip(leaf.axes.names, shape, strict=True)
            ]
            offset = torch.randn(features, generator=drawing.generator, dtype=dtype)
            noise = SKEW_GAIN * noise + SKEW_OFFSET * offset
        return self.center + self.scale * noise


@dataclass(frozen=True)
class Tokens(Domain):
    """Whole numbers from `first` to below `size`, such as the ids of a table."""

    free = True
    size: int
    ignorable: bool = False  # they are labels, and some may be ignored
    first: int = 0

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        if self.first:
            ids = Tokens(self.size - self.first).draw(leaf, drawing) + self.first
            return with_ignored(ids, drawing) if self.ignorable else ids
        shape = leaf.shape(drawing.sizes)
        if drawing.style == "sweep":
            return self._sweep(shape, drawing.start)
        ids = (
            self._runs(shape, drawing) if drawing.style == "skewed" else drawing.integers(0, self.size, shape)
        )
        return with_ignored(ids, drawing) if self.ignorable else ids

    def vary(self, leaf: Leaf, value: Tensor, drawing: Drawing) -> Tensor:
        """It differs at every position."""
        count = self.size - self.first
        moved = (value - self.first + drawing.integers(1, count, tuple(value.shape))) % count + self.first
        return torch.where(value < self.first, value, moved)

    def _sweep(self, shape: tuple[int, ...], start: int) -> Tensor:
        """Row r starts at id number `start + r`, counted from both ends, where special tokens live."""
        rank = torch.tensor(start)
        for size in shape:
            rank = rank[..., None] + torch.arange(size)
        rank %= self.size
        return torch.where(rank % 2 == 0, rank // 2, self.size - 1 - rank // 2)

    def _runs(self, shape: tuple[int, ...], drawing: Drawing) -> Tensor:
        special = torch.tensor([0, 1, self.size - 1])
        few = torch.cat([special, drawing.integers(0, self.size, (2,))])
        picks = few[drawing.integers(0, len(few), shape)]
        if not shape:
            return picks
        run = int(drawing.integers(1, LONGEST_RUN + 1))
        return picks[..., torch.arange(shape[-1]) // run]


@dataclass(frozen=True, eq=False)
class Choice(Domain):
    """Flags or whole numbers that look nothing up: the values that the example holds, as often."""

    free = True
    values: Tensor
    ignorable: bool = False

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        picked = self.values[drawing.integers(0, len(self.values), leaf.shape(drawing.sizes))]
        return with_ignored(picked, drawing) if self.ignorable else picked


@dataclass(frozen=True)
class Constant(Domain):
    """The example's own value. Its axes cannot be resized."""

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        return leaf.example


@dataclass(frozen=True, eq=False)
class Rising(Domain):
    """Times, which never fall along their axis."""

    free = True
    first: int
    steps: Tensor

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        return self.first + self._climb(leaf, drawing)

    def vary(self, leaf: Leaf, value: Tensor, drawing: Drawing) -> Tensor:
        """Later everywhere, so that one input up to a cut and the other after it still rise."""
        return value + self._climb(leaf, drawing) + 1

    def _climb(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        steps = self.steps[drawing.integers(0, len(self.steps), leaf.shape(drawing.sizes))]
        return steps.cumsum(leaf.axes.dims(leaf.along)[-1])


def with_ignored(labels: Tensor, drawing: Drawing) -> Tensor:
    """Each row ignores its own share of the labels, but never the last, or its mean loss would be NaN."""
    if not (labels.ndim and labels.numel()):
        return labels
    shape = tuple(labels.shape)
    ignored = drawing.uniform(shape) < drawing.uniform((*shape[:-1], 1))
    ignored[..., -1] = False
    return labels.masked_fill(ignored, IGNORED_LABEL)
