"""Lining outputs up with inputs, when a model strides, shifts or upsamples its time axis."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from compnets._support.errors import USER_FAULTS, CompnetsError
from compnets.engine.law import Profile

LastReads = Callable[[Tensor], Tensor]  # for these outputs, the last input position that each may read

_TRIED = 1024  # positions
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
        return [Alignment(dict.fromkeys(profile.require_output_axis(axis), _declared(time_map)))]
    strided = [name for name in profile.require_output_axis(axis) if axis in profile.outputs[name].strided]
    certain, strict, hint, doubt = {}, {}, "", ""
    for name in strided:
        output = _Output(profile, name, axis)
        # Outputs can be counted from the start, at the model's rate, or by how many a prefix yields.
        most, least = output.due(max), output.due(min)
        strict[name] = _last_reads(most, output.rate)
        if output.rate < 1:
            # The two disagree when a strided layer lacks left padding, or when a codec fills its last frame.
            strict[name] = _last_reads(least, output.rate) if output.fills_its_last_frame() else strict[name]
            certain[name], hint = strict[name], f"{_STRIDE}. {_REMEDY}"
            continue
        certain[name] = _last_reads(least, output.rate)
        shortest, longest = profile.sizes[axis][0], profile.sizes[axis][-1]
        if any(least[length] != most[length] for length in (shortest, longest)):
            shift = f"{longest} inputs give {output.size(longest)} outputs"
            doubt = f"{shift}, so this is a leak or not according to how the two line up. {_REMEDY}"
    return [Alignment(certain, hint), *([Alignment(strict, doubt, doubtful=True)] if doubt else [])]


def one_to_one(profile: Profile, axis: str, law: str) -> list[Alignment]:
    for name in profile.require_output_axis(axis):
        if axis in profile.outputs[name].strided:
            raise CompnetsError(f"{law} needs one output for each position, and {name} has another {axis}")
    return [Alignment()]


def _declared(time_map: Callable[[int], int]) -> LastReads:
    def one_by_one(outputs: Tensor) -> Tensor:
        last_reads = [int(time_map(position)) for position in outputs.tolist()]
        if last_reads != sorted(last_reads):
            raise CompnetsError(
                "time_map must not decrease: a later output may read all that an earlier one may"
            )
        return torch.tensor(last_reads, dtype=torch.long)

    # If it is plain arithmetic it takes tensors too, and a proof can then follow it.
    with suppress(*USER_FAULTS):
        if torch.equal(time_map(torch.arange(_TRIED)), one_by_one(torch.arange(_TRIED))):  # type: ignore[arg-type]
            return time_map  # type: ignore[return-value]
    return one_by_one


def _last_reads(due: Tensor, rate: Fraction) -> LastReads:
    """As a formula if one fits all that was measured, so that it goes on to every length."""
    outputs = torch.arange(int(due[-1]))
    measured = torch.searchsorted(due, outputs, right=True) - 1
    for shift in range(rate.numerator) if len(outputs) else ():
        line = lambda j, shift=shift: (j * rate.denominator + shift) // rate.numerator  # noqa: E731
        offset = int(measured[-1] - line(outputs[-1]))
        if torch.equal((line(outputs) + offset).clamp(min=-1), measured):
            return lambda j: line(j) + offset
    return lambda j: torch.searchsorted(due, j, right=True) - 1


class _Output:
    def __init__(self, profile: Profile, name: str, axis: str) -> None:
        self._lengths = profile.sizes[axis]
        self.size: Callable[[int], int] = partial(profile.output_size, name, axis)
        self._census = partial(profile.resizer.census, axis)
        self.rate = self._measure_rate()

    def due(self, pick: Callable[[int, int], int]) -> Tensor:
        """For each n, how many outputs the first n inputs fix. `pick` chooses between the two counts."""
        counts = []
        for n in range(self._lengths[-1] + 1):
            yielded = self._yield(n)
            on_grid = int(n * self.rate) if self.rate else yielded or 0
            counts.append(on_grid if yielded is None else pick(on_grid, yielded))
        return torch.tensor(counts).cummax(0).values

    def fills_its_last_frame(self) -> bool:
        """Such a model pads less as its input grows, until a frame is full."""
        frame = self._lengths[-self.rate.denominator - 1 :]
        if self._lengths.step > 1 or not self.rate:
            return False
        first = self._lengths[min(self.rate.denominator, len(self._lengths) - len(frame))]
        sizes = [
            first + offset
            for offset in dict.fromkeys((0, 1, 2, len(frame) // 2))
            if first + offset in self._lengths
        ]
        added = [self._census(size)[0].added for size in sizes]
        return any(later[kind] < earlier[kind] for earlier, later in pairwise(added) for kind in earlier)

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
