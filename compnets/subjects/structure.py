"""Inputs that give a call its structure: padding masks, lengths, segments, positions and banded masks.

Each knows how to write a structure in its own form, and how to read it back. Inputs that describe one axis
share one drawn structure, so they never disagree.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from compnets.subjects.axes import BATCH, UNNAMED
from compnets.subjects.domains import Domain, Drawing, Leaf

Side = Literal["right", "left", "any"]  # "any" is either side, and holes
# How an input tells the segments: by an id at each position, by positions that start again, by a flag at
# the first or the last position of each, or by the offsets at which they start.
Form = Literal["ids", "positions", "starts", "ends", "offsets"]


def as_rows(leaf: Leaf, value: Tensor) -> Tensor:
    """[rows, size], along the leaf's axis. Any further dimension is taken to repeat it."""
    value = value.movedim(leaf.axes.dims(leaf.along)[-1], -1)
    if BATCH in leaf.axes:
        others = [axis for dim, axis in enumerate(leaf.axes.names) if dim != leaf.axes.dims(leaf.along)[-1]]
        value = value.movedim(others.index(BATCH), 0)
    else:
        value = value[None]
    while value.ndim > 2:
        value = value.select(1, 0)
    return value


def from_rows(leaf: Leaf, rows: Tensor, sizes: dict[str, int]) -> Tensor:
    has_rows = BATCH in leaf.axes and len(rows) > 1
    placed = (
        leaf.axes.spread(rows, [BATCH, leaf.along]) if has_rows else leaf.axes.spread(rows[0], [leaf.along])
    )
    return placed[-1].expand(leaf.shape(sizes)).contiguous()


@dataclass(frozen=True)
class Padding(Domain):
    """A mask that holds `real` at the real positions of each row, and `pad` at the others."""

    real: float = 1
    pad: float = 0
    side: Side = "right"

    @property
    def role(self) -> str:
        return "keep" if self.real else "pad"

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        axis = self.axis(leaf)
        real = torch.arange(drawing.sizes[axis]) < drawing.real_lengths(axis)[:, None]
        if self.side == "any":
            real = real.gather(1, drawing.shuffle(axis).expand_as(real))
        return self.encode(leaf, real.flip(1) if self.side == "left" else real, drawing.sizes)

    def vary(self, leaf: Leaf, value: Tensor, drawing: Drawing) -> Tensor:
        return self.draw(leaf, drawing)

    def axis(self, leaf: Leaf) -> str:
        return leaf.along

    def encode(self, leaf: Leaf, real: Tensor, sizes: dict[str, int]) -> Tensor:
        """From [rows, size] flags."""
        flags = from_rows(leaf, real, sizes)
        return torch.full_like(flags, self.pad, dtype=leaf.example.dtype).masked_fill(flags, self.real)

    def is_real(self, leaf: Leaf, value: Tensor, size: int) -> Tensor:
        """[rows, size] flags."""
        return as_rows(leaf, value == self.real)

    def is_valid(self, leaf: Leaf, value: Tensor) -> bool:
        """Whether each row has real positions, and its padding on the one side."""
        real = as_rows(leaf, value == self.real).long()
        steps = real.diff() if self.side == "left" else -real.diff()
        return bool(real.any(1).all() and (self.side == "any" or (steps >= 0).all()))


@dataclass(frozen=True)
class Lengths(Padding):
    """The number of real positions in each row, which is padded on the right."""

    counts: str = UNNAMED  # the padded axis
    longest_first: bool = True

    def vary(self, leaf: Leaf, value: Tensor, drawing: Drawing) -> Tensor:
        return value

    def axis(self, leaf: Leaf) -> str:
        return self.counts

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        lengths = drawing.real_lengths(self.counts)
        if self.longest_first:
            lengths.copy_(lengths.sort(descending=True).values)
        return lengths

    def encode(self, leaf: Leaf, real: Tensor, sizes: dict[str, int]) -> Tensor:
        return real.sum(1).expand(sizes.get(BATCH, 1)).to(leaf.example.dtype).contiguous()

    def is_real(self, leaf: Leaf, value: Tensor, size: int) -> Tensor:
        return torch.arange(size, device=value.device) < value[:, None]

    def is_valid(self, leaf: Leaf, value: Tensor) -> bool:
        return bool((value > 0).all())


@dataclass(frozen=True)
class Segments(Domain):
    """Packed documents, episodes, or the graphs of a batch."""

    first: int = 0  # the first id, or the first position
    form: Form = "ids"
    counts: str = UNNAMED  # the axis that offsets point into

    def axis(self, leaf: Leaf) -> str:
        return self.counts if self.form == "offsets" else leaf.along

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        return self.encode(leaf, drawing.segments(self.axis(leaf)), drawing.sizes)

    def ids(self, leaf: Leaf, value: Tensor, size: int) -> Tensor:
        """[rows, size] numbers from 0, which are equal within a segment of a row."""
        value = value.cpu().long()
        if self.form == "offsets":
            return (torch.bucketize(torch.arange(int(value[-1])), value, right=True) - 1).view(-1, size)
        rows = as_rows(leaf, value)
        if self.form == "ids":
            return rows - rows.min() if rows.numel() else rows
        borders = {"positions": rows.diff() != 1, "starts": rows[:, 1:] != 0, "ends": rows[:, :-1] != 0}
        return torch.nn.functional.pad(borders[self.form].cumsum(1), (1, 0))

    def encode(self, leaf: Leaf, ids: Tensor, sizes: dict[str, int]) -> Tensor:
        starts = torch.nn.functional.pad(ids.diff() != 0, (1, 0), value=True)
        if self.form == "offsets":  # of all the rows, laid end to end
            return torch.tensor([*starts.flatten().nonzero()[:, 0], ids.numel()]).to(leaf.example.dtype)
        steps = torch.arange(ids.shape[1])
        forms = {
            "ids": ids + self.first,
            "positions": steps - (steps * starts).cummax(1).values + self.first,
            "starts": starts & ((steps > 0) | bool(as_rows(leaf, leaf.example)[0, 0])),
            "ends": torch.nn.functional.pad(starts[:, 1:], (0, 1)),
        }
        return from_rows(leaf, forms[self.form], sizes).to(leaf.example.dtype)


@dataclass(frozen=True)
class Positions(Domain):
    """Position ids that count up by one."""

    derived = True
    first: int = 0

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        return from_rows(leaf, torch.arange(drawing.sizes[leaf.along])[None] + self.first, drawing.sizes)


@dataclass(frozen=True, eq=False)
class Band(Domain):
    """An attention mask that depends on the distance alone, as a causal mask or a window does."""

    derived = True
    diagonals: Tensor  # the value on each, from the lowest to the highest

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        rows, columns = leaf.axes.spread(torch.arange(drawing.sizes[leaf.along]), [leaf.along])
        reach = len(self.diagonals) // 2
        return self.diagonals[(columns - rows).clamp(-reach, reach) + reach].expand(leaf.shape(drawing.sizes))
