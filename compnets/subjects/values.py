"""Which values an input that is data may take: as the user declares, or as wide as the model allows.

An example suggests a range, such as none below zero. That is only a guess, so the model is tried outside it.
If it stays finite there, the search goes there too. If not, the result lists what was never drawn.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from compnets._support.errors import CompnetsError
from compnets.subjects.axes import UNNAMED
from compnets.subjects.domains import (
    IGNORED_LABEL,
    Choice,
    Constant,
    Domain,
    Drawing,
    Leaf,
    Real,
    Rising,
    Tokens,
)
from compnets.subjects.leaves import Tensors
from compnets.subjects.structure import as_rows

Range = tuple[float, float]

LARGEST_TABLE = 2**21  # an id that is accepted beyond every real vocabulary looks nothing up
SURELY_POSITIVE = 8  # so many normal draws are all positive only once in 256 times
WIDER_TRIES = 3  # draws outside the example's range, on all of which the model must stay finite

_LABELS_NAME = re.compile(r"label|target|^y$")


@dataclass(frozen=True)
class Tries:
    """Questions that are put to the model, each about one call."""

    accepts: Callable[[Tensors], bool]  # it runs, and gives outputs of the example's shapes
    stays_finite: Callable[[Tensors], bool]

    def after(self, mend: Callable[[Tensors], Tensors]) -> "Tries":
        return Tries(lambda each: self.accepts(mend(each)), lambda each: self.stays_finite(mend(each)))


def require_ranges(ranges: object) -> None:
    if not isinstance(ranges, Mapping):
        raise CompnetsError('ranges is a dictionary from inputs to their values: {"x": (-10, 10)}')
    for name, ends in ranges.items():
        is_pair = isinstance(ends, tuple | list) and len(ends) == 2
        if not (is_pair and all(isinstance(end, int | float) and math.isfinite(end) for end in ends)):
            raise CompnetsError(f"the range of {name} is two finite numbers, as in (-10, 10), not {ends!r}")
        if ends[0] >= ends[1]:
            raise CompnetsError(f"the range of {name} is {ends!r}, but its first number must be the smaller")


def table_size(accepts_id: Callable[[int], bool], known: int) -> int | None:
    """The first id above `known` that the model refuses, if it refuses any."""
    low = known + 1
    while low < LARGEST_TABLE:
        high = 4 * low
        if not accepts_id(high):
            return low + bisect_left(range(low, high), True, key=lambda token: not accepts_id(token))
        low = high + 1
    return None


class ValueReader:
    def __init__(self, example: Tensors, ranges: Mapping[str, Range], tries: Tries, space: str) -> None:
        self._example, self._ranges, self._tries, self._space = example, ranges, tries, space
        self.undrawn: list[str] = []  # a sentence for each guess that stands

    def domain(self, leaf: Leaf) -> Domain:
        value = leaf.example
        if not value.numel():
            return Constant()
        if leaf.name in self._ranges:
            return self._declared(leaf, *self._ranges[leaf.name])
        if value.dtype == torch.bool:
            return Choice(torch.tensor([False, True]))
        if value.is_complex():
            return Real()
        return self._real(leaf) if value.is_floating_point() else self._integers(leaf)

    def _declared(self, leaf: Leaf, low: float, high: float) -> Domain:
        value = leaf.example
        if value.dtype == torch.bool or value.is_complex():
            raise CompnetsError(f"{leaf.name} holds {value.dtype}, which has no range")
        seen = value[~value.isnan() if value.is_floating_point() else value != IGNORED_LABEL]
        if len(seen) and not low <= seen.min() <= seen.max() <= high:
            raise CompnetsError(f"the example's {leaf.name} lies outside its range, {low:g} to {high:g}")
        if value.is_floating_point():
            return Real(within=(low, high), missing=bool(value.isnan().any()))
        return Tokens(math.floor(high) + 1, len(seen) < value.numel(), first=math.ceil(low))

    def _real(self, leaf: Leaf) -> Domain:
        seen = leaf.example[leaf.example.isfinite()].double()
        real = Real(missing=bool(leaf.example.isnan().any()))
        distinct = seen.unique().tolist()
        if len(distinct) == 1 and not leaf.axes.named and len(seen) == 1:  # a setting, such as a temperature
            return self._kept(leaf)
        if len(distinct) < 2:
            return real
        real = replace(real, center=float(seen.mean()), scale=float(seen.std()))
        if distinct[0] < 0 or len(seen) < SURELY_POSITIVE or self._space in leaf.axes:
            return real
        usual: Domain = replace(real, within=(0.0, distinct[-1]))
        outside = f"outside 0 to {distinct[-1]:.3g}"
        if distinct == [0.0, 1.0]:  # an adjacency matrix, or one-hot codes
            usual, outside = Choice(leaf.example.flatten()), "other than 0 and 1"
        if self._stays_finite(leaf, real):
            return replace(real, usual=usual)
        self.undrawn.append(f"values of {leaf.name} {outside}, where the model is not finite")
        return usual

    def _integers(self, leaf: Leaf) -> Domain:
        value = leaf.example
        ignorable = bool((value == IGNORED_LABEL).any())
        if not ignorable and _LABELS_NAME.search(leaf.name) and value.dtype == torch.long:
            ignorable = self._accepts_value(leaf, IGNORED_LABEL) and not self._accepts_value(leaf, -1)
        seen = value[value != IGNORED_LABEL]
        if len(seen) and seen.min() >= 0:
            size = table_size(lambda token: self._accepts_value(leaf, token), int(seen.max()))
            if size and size > 1:
                return Tokens(size, ignorable)
        if not (leaf.axes.named and len(seen)):
            return self._kept(leaf)
        # One value would make all rows alike, and hide a fault that mixes them.
        top = int(seen.max())
        extra = [each for each in dict.fromkeys((top // 2, 0, 1, top + 1)) if each not in seen]
        extra = [each for each in extra if self._accepts_value(leaf, each, finite=True)]
        choice = Choice(torch.cat([seen, seen.new_tensor(extra)]), ignorable)
        if leaf.along != UNNAMED and not self._stays_finite(leaf, choice):
            steps = as_rows(leaf, value).diff()
            if steps.numel() and steps.min() >= 0:  # times, whose differences the model takes
                self.undrawn.append(f"values of {leaf.name} that fall, where the model is not finite")
                return Rising(int(value.min()), steps.flatten())
        self.undrawn.append(f"values of {leaf.name} far from its example's; ranges= gives it others")
        return choice

    def _kept(self, leaf: Leaf) -> Domain:
        self.undrawn.append(f"other values of {leaf.name} than its example's; ranges= gives it others")
        return Constant()

    def _stays_finite(self, leaf: Leaf, domain: Domain) -> bool:
        sizes = dict(zip(leaf.axes.names, leaf.example.shape, strict=True))
        sizes.pop(UNNAMED, None)
        drawings = [
            Drawing(sizes, torch.Generator().manual_seed(seed), "skewed") for seed in range(WIDER_TRIES)
        ]
        drawn = (domain.draw(leaf, drawing).to(leaf.example.dtype) for drawing in drawings)
        return all(self._tries.stays_finite(self._example | {leaf.name: each}) for each in drawn)

    def _accepts_value(self, leaf: Leaf, token: int, *, finite: bool = False) -> bool:
        limits = torch.iinfo(leaf.example.dtype)
        if not limits.min <= token <= limits.max:
            return False
        ask = self._tries.stays_finite if finite else self._tries.accepts
        return ask(self._example | {leaf.name: torch.full_like(leaf.example, token)})
