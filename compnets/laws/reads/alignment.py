"""Lining outputs up with inputs, when a model strides, shifts or upsamples its time axis."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.law import (
    Profile,
)

LastReads = Callable[[int], Tensor]  # for so many outputs, the last input position that each may read

_REMEDY = "To say which inputs each output may read, give Subject(..., time_map=...)"
_STRIDE = "each output may read up to the end of its stride, and only inputs that it cannot be made without"


@dataclass(frozen=True)
class Alignment:
    last_reads: Mapping[str, LastReads] = field(default_factory=dict)  # of outputs that are not one to one
    hint: str = ""
    doubtful: bool = False  # a leak under this one alone has an innocent reading


def alignments(profile: Profile, axis: str) -> list[Alignment]:
    """The one that a causal model must obey and, if there is a second reading, that one too."""
    if time_map := profile.subject.time_map:
        profile.assume_output_axis(axis, least_ndim=2)
        return [Alignment(dict.fromkeys(profile.require_output_axis(axis), partial(_declared, time_map)))]
    strided = [name for name in profile.require_output_axis(axis) if axis in profile.outputs[name].strided]
    certain, strict, hint, doubt = {}, {}, "", ""
    for name in strided:
        output = _Output(profile, name, axis)
        # Outputs can be counted from the start, at the model's rate, or by how many a prefix yields.
        most, least = output.due(max), output.due(min)
        strict[name] = partial(_last_reads, most)
        if output.rate < 1:  # the two disagree exactly when a strided layer lacks left padding
            certain[name], hint = strict[name], f"{_STRIDE}. {_REMEDY}"
            continue
        certain[name] = partial(_last_reads, least)
        shortest, longest = profile.sizes[axis][0], profile.sizes[axis][-1]
        if any(least[length] != most[length] for length in (shortest, longest)):
            shift = f"{longest} inputs give {output.size(longest)} outputs"
            doubt = f"{shift}, so this is a leak or not according to how the two line up. {_REMEDY}"
    return [Alignment(certain, hint), *([Alignment(strict, doubt, doubtful=True)] if doubt else [])]


def _declared(time_map: Callable[[int], int], count: int) -> Tensor:
    last_reads = [int(time_map(position)) for position in range(count)]
    if last_reads != sorted(last_reads):
        raise CompnetsError("time_map must not decrease: a later output may read all that an earlier one may")
    return torch.tensor(last_reads, dtype=torch.long)


def _last_reads(due: Tensor, count: int) -> Tensor:
    return torch.searchsorted(due, torch.arange(count), right=True) - 1


class _Output:
    def __init__(self, profile: Profile, name: str, axis: str) -> None:
        self._lengths = profile.sizes[axis]
        self.size: Callable[[int], int] = partial(profile.output_size, name, axis)
        self.rate = self._measure_rate()

    def due(self, pick: Callable[[int, int], int]) -> Tensor:
        """For each n, how many outputs the first n inputs fix. `pick` chooses between the two counts."""
        counts = []
        for n in range(self._lengths[-1] + 1):
            yielded = self._yield(n)
            on_grid = int(n * self.rate) if self.rate else yielded or 0
            counts.append(on_grid if yielded is None else pick(on_grid, yielded))
        return torch.tensor(counts).cummax(0).values

    def _yield(self, n: int) -> int | None:
        """The output length for an input length, or None if the model refuses it."""
        lengths = self._lengths
        if n not in lengths:
            return 0 if n < lengths[0] and lengths.step == 1 else None
        # Lengths repeat with the rate, so only one period is measured.
        period = min(len(lengths), self.rate.denominator) if self.rate else len(lengths)
        turns, phase = divmod(lengths.index(n), period)
        return self.size(lengths[phase]) + int(turns * period * lengths.step * self.rate)

    def _measure_rate(self) -> Fraction:
        """Outputs per input: a whole number, or one over a stride. Zero if it is neither."""
        lengths, size = self._lengths, self.size
        span, grown = lengths[-1] - lengths[0], size(lengths[-1]) - size(lengths[0])
        if not span:
            return Fraction(size(lengths[0]), lengths[0])
        if grown % span == 0:
            return Fraction(grown // span)
        # The stride is the distance between two lengths at which the output grows.
        first = bisect_right(lengths, size(lengths[0]), key=size)
        second = bisect_right(lengths, size(lengths[first]), key=size)
        if second == len(lengths):
            return Fraction(0)
        gained = size(lengths[second]) - size(lengths[first])
        rate = Fraction(gained, lengths[second] - lengths[first])
        return rate if abs(span * rate - grown) < gained else Fraction(0)
