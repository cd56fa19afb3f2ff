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
Side = Literal["right", "left"]

IGNORED_LABEL = -100  # torch's default ignore_index
SKEW_GAIN, SKEW_OFFSET = 3, 2  # far enough out to saturate a sigmoid, and short of overflow
LONGEST_RUN = 8
MOST_SEGMENTS = 4  # enough for a first, a middle and a last one, while each stays long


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

    def steps(self, sizes: dict[str, int]) -> Tensor:
        """0, 1, 2 and so on along that axis, shaped to broadcast."""
        return self.axes.spread(torch.arange(sizes[self.along]), [self.along])[-1]

    def by_row(self, values: Tensor) -> Tensor:
        """One value a row of the batch, shaped to broadcast. A leaf without rows gets the first."""
        return next(iter(self.axes.spread(values, [BATCH])), values[0])


@dataclass
class Drawing:
    """One input while it is being drawn."""

    sizes: dict[str, int]
    generator: torch.Generator
    style: Style = "plain"
    start: int = 0  # of a sweep
    padded: bool = False
    made: dict[str, Tensor] = field(default_factory=dict)
    _real_lengths: dict[str, Tensor] = field(default_factory=dict)

    def integers(self, low: int, high: int, shape: tuple[int, ...] = ()) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator)

    def uniform(self, shape: tuple[int, ...]) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32)

    def real_lengths(self, axis: str) -> Tensor:
        """Of each row. All masks of one axis share them, and the first row is full, as in a real batch."""
        if axis not in self._real_lengths:
            size = self.sizes[axis]
            lengths = self.integers(1 if self.padded else size, size + 1, (self.sizes.get(BATCH, 1),))
            lengths[0] = size
            self._real_lengths[axis] = lengths
        return self._real_lengths[axis]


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
    ceiling: float | None = None  # with one, values lie between zero and it

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        shape = leaf.shape(drawing.sizes)
        if self.ceiling is not None:
            return (1 - drawing.uniform(shape)) * self.ceiling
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
    """Ids of a table with `size` rows."""

    free = True
    size: int
    ignorable: bool = False  # they are labels, and some may be ignored

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        shape = leaf.shape(drawing.sizes)
        if drawing.style == "sweep":
            return self._sweep(shape, drawing.start)
        ids = (
            self._runs(shape, drawing) if drawing.style == "skewed" else drawing.integers(0, self.size, shape)
        )
        return with_ignored(ids, drawing) if self.ignorable else ids

    def vary(self, leaf: Leaf, value: Tensor, drawing: Drawing) -> Tensor:
        """It differs at every position."""
        moved = (value + drawing.integers(1, self.size, tuple(value.shape))) % self.size
        return torch.where(value < 0, value, moved)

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


@dataclass(frozen=True)
class Padding(Domain):
    """A mask that holds `real` at the real positions of each row, and `pad` at the others."""

    real: float = 1
    pad: float = 0
    side: Side = "right"

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        return self.encode(leaf, drawing.real_lengths(leaf.along), drawing.sizes, self.side)

    def vary(self, leaf: Leaf, value: Tensor, drawing: Drawing) -> Tensor:
        return self.draw(leaf, drawing)

    def axis(self, leaf: Leaf) -> str:
        return leaf.along

    def encode(self, leaf: Leaf, lengths: Tensor, sizes: dict[str, int], side: Side) -> Tensor:
        steps = leaf.steps(sizes)
        if side == "left":
            steps = sizes[leaf.along] - 1 - steps
        real = (steps < leaf.by_row(lengths)).expand(leaf.shape(sizes))
        return (
            torch.full_like(real, self.pad, dtype=leaf.example.dtype)
            .masked_fill(real, self.real)
            .contiguous()
        )

    def is_real(self, leaf: Leaf, value: Tensor, size: int) -> Tensor:
        """[rows, size] flags."""
        real = (value == self.real).movedim(leaf.axes.dims(leaf.along)[-1], -1)
        if BATCH not in leaf.axes:
            return real.reshape(1, -1, size)[:, 0]
        rows = value.shape[leaf.axes.names.index(BATCH)]
        return real.reshape(rows, -1, size)[:, 0]

    def is_valid(self, leaf: Leaf, value: Tensor) -> bool:
        """Whether each row has real positions, and its padding on the one side."""
        real = self.is_real(leaf, value, value.shape[leaf.axes.dims(leaf.along)[-1]]).long()
        steps = real.diff() if self.side == "left" else -real.diff()
        return bool(real.any(1).all() and (steps >= 0).all())


@dataclass(frozen=True)
class Lengths(Padding):
    """The number of real positions in each row, which is padded on the right."""

    counts: str = UNNAMED  # the padded axis

    def vary(self, leaf: Leaf, value: Tensor, drawing: Drawing) -> Tensor:
        return value

    def axis(self, leaf: Leaf) -> str:
        return self.counts

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        # Longest first, as packed sequences want by default.
        lengths = drawing.real_lengths(self.counts)
        return lengths.copy_(lengths.sort(descending=True).values)

    def encode(self, leaf: Leaf, lengths: Tensor, sizes: dict[str, int], side: Side) -> Tensor:
        return lengths.to(leaf.example.dtype)

    def is_real(self, leaf: Leaf, value: Tensor, size: int) -> Tensor:
        return torch.arange(size, device=value.device) < value[:, None]

    def is_valid(self, leaf: Leaf, value: Tensor) -> bool:
        return bool((value > 0).all())


@dataclass(frozen=True)
class Segments(Domain):
    """Sorted ids that rise by one at each border: packed documents, or the graphs of a batch."""

    first: int = 0

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        shape, dim = leaf.shape(drawing.sizes), leaf.axes.dims(leaf.along)[-1]
        if leaf.axes.indexes:
            borders = drawing.sizes[leaf.axes.indexes] - 1
        else:
            borders = int(drawing.integers(1, MOST_SEGMENTS))
        # The positions with the lowest keys start a new segment, and the first position never does.
        keys = drawing.uniform(shape).index_fill(dim, torch.tensor(0), 2.0)
        starts = keys.argsort(dim).argsort(dim) < min(borders, shape[dim] - 1)
        return starts.cumsum(dim) + self.first


@dataclass(frozen=True)
class Positions(Domain):
    """Position ids. They start again at each border of the leaf `restarts`, if there is one."""

    derived = True
    first: int = 0
    restarts: str | None = None

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        steps = leaf.steps(drawing.sizes).expand(leaf.shape(drawing.sizes))
        if self.restarts:
            dim, segments = leaf.axes.dims(leaf.along)[-1], drawing.made[self.restarts]
            borders = segments != segments.roll(1, dim)
            steps = steps - (steps * borders).cummax(dim).values
        return steps + self.first


@dataclass(frozen=True, eq=False)
class Band(Domain):
    """An attention mask that depends on the distance alone, as a causal mask or a window does."""

    derived = True
    diagonals: Tensor  # the value on each, from the lowest to the highest

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        rows, columns = leaf.axes.spread(torch.arange(drawing.sizes[leaf.along]), [leaf.along])
        reach = len(self.diagonals) // 2
        return self.diagonals[(columns - rows).clamp(-reach, reach) + reach].expand(leaf.shape(drawing.sizes))


def with_ignored(labels: Tensor, drawing: Drawing) -> Tensor:
    """Each row ignores its own share of the labels, but never the last, or its mean loss would be NaN."""
    if not (labels.ndim and labels.numel()):
        return labels
    shape = tuple(labels.shape)
    ignored = drawing.uniform(shape) < drawing.uniform((*shape[:-1], 1))
    ignored[..., -1] = False
    return labels.masked_fill(ignored, IGNORED_LABEL)
