"""The shapes that one clause is searched over, what each costs, and the case that a draw stands for.

A search varies two sizes by plan: the length, along the clause's axis, and the batch. Any further axis gets a
small size from the seed, so that only one is long at a time.
"""

import random
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod

import torch

from compnets.engine.judge.cases import Case, Trial
from compnets.engine.judge.clause import Scope
from compnets.engine.probe.cost import Cost, fit_cost
from compnets.engine.probe.limits import count_accepted, declared_sizes
from compnets.engine.probe.profile import Profile
from compnets.engine.probe.resizing import LONG, SHORT
from compnets.engine.sandbox.sandbox import Half, Mode, ModelRaised
from compnets.engine.sandbox.weights import Weights
from compnets.engine.search.planting import Planting
from compnets.subjects.domains import Real, Style, Tokens
from compnets.subjects.signature import Sizes

LARGEST_BATCH, SMALL_BATCH = 256, 8  # a crash up to the small one is a fault, and no limit
MOST_POSITIONS, MOST_NUMBERS = 4096, 2**20  # in the largest batch of the shortest inputs
SIDE_SIZE = 12  # further axes reach this, or their size in the example
MOST_EDGES_A_NODE = 3


@dataclass(frozen=True)
class Draw:
    """A case as a few numbers. Its tensors come from the seed."""

    batch: int
    length: int
    cut: int
    mode: Mode
    strength: float
    seed: int
    style: Style = "plain"
    start: int = 0  # of a sweep
    weights_seed: int | None = None  # where it is not the next after `seed`
    example: int | None = None  # which of the user's own examples it is
    usual: bool = False  # further axes keep the example's size, and nothing is padded
    planting: Planting | None = None  # of a case that a failed proof aimed
    half: Half = ""
    gates: tuple[str, ...] = ()  # that are opened
    sizes: Mapping[str, int] | None = None  # of the further axes, if not from the seed


class Shapes:
    def __init__(self, profile: Profile, scope: Scope) -> None:
        self._profile, self.scope, self._signature = profile, scope, profile.signature
        self.options = profile.options
        self.is_given, self.is_weightless = bool(self._signature.given), profile.sandbox.is_weightless
        self.is_large = profile.sandbox.large
        self.lowest_float = torch.finfo(profile.sandbox.dtype).min
        self.batch_axis = scope.batch_axis or profile.batch_axis
        self.axis = scope.axis or profile.main_axis
        if self.axis == self.batch_axis:
            self.axis, self.batch_axis = (None, self.batch_axis) if scope.batch_axis else (self.axis, None)
        self.accepted = profile.sizes[self.axis] if self.axis else range(1, 2)
        if self.axis in self._signature.edge_axes and len(self.accepted) > 1:
            self.accepted = range(1, max(self.accepted[-1], LONG) + 1)
        self.lengths = [length for length in self.accepted if self.cuts(length)]

    def extend(self, longest: int) -> None:
        """To a length that the model takes, beyond those that a search tries by default."""
        self.accepted = range(self.accepted.start, max(longest, self.accepted[-1]) + 1, self.accepted.step)
        self.lengths = [length for length in self.accepted if self.cuts(length)]

    def cuts(self, length: int) -> range:
        return self.scope.cuts(length, self.accepted)

    def nearest(self, length: int) -> int:
        """The first length that the clause can use from `length` on, or else its longest."""
        return self.lengths[min(bisect_left(self.lengths, length), len(self.lengths) - 1)]

    @cached_property
    def batches(self) -> range:
        profile, axis = self._profile, self.batch_axis
        if axis is None:
            return range(1, 2)
        if len(profile.sizes[axis]) == 1 and not profile.reading.made_up:
            return profile.sizes[axis]
        if axis in self._signature.group_axes:
            return range(1, SMALL_BATCH + 1)
        return range(1, min(self._largest_batch(axis), profile.subject.limits.get(axis, LARGEST_BATCH)) + 1)

    def batch_near(self, batch: int) -> int:
        return min(max(batch, self.scope.least_batch, self.batches[0]), self.batches[-1])

    @property
    def is_empty(self) -> bool:
        if self.is_given:
            return not self.examples
        return not self.lengths or self.batches[-1] < self.scope.least_batch

    @cached_property
    def examples(self) -> list[tuple[int, int, int]]:
        """The number, batch and length of each of the user's examples that the clause can use."""
        calls = self._profile.examples
        sized = [(number, *self.measure(Case(call, call))) for number, call in enumerate(calls)]
        return [each for each in sized if each[1] >= self.scope.least_batch and self.cuts_of_example(each[2])]

    def cuts_of_example(self, length: int) -> range:
        """A given example is one that the model takes, whatever resizing another has shown."""
        if self.is_given and self.scope.cut in (None, "anywhere"):
            return self.scope.cuts(length, range(length, length + 1))
        return self.cuts(length)

    def measure(self, case: Case) -> tuple[int, int]:
        """The batch and the length."""
        return self.of(self._signature.sizes(case.x))

    def of(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        return sizes.get(self.batch_axis or "", 1), sizes.get(self.axis or "", 1)

    def is_usual(self, sizes: Mapping[str, int]) -> bool:
        """Whether a search goes that far anyway."""
        return all(size <= max(self._profile.sizes[axis][-1], SMALL_BATCH) for axis, size in sizes.items())

    def names(self) -> dict[str, str | None]:
        """What the lengths and batch sizes in a result count."""
        return {"axis": self.axis, "batch_axis": self.batch_axis}

    def allows(self, draw: Draw) -> bool:
        """Whether a draw lies within the clause's own conditions."""
        scope = self.scope
        if draw.mode not in scope.modes or (draw.strength and draw.strength not in scope.strengths):
            return False
        if draw.example is not None:
            is_usable = (draw.example, draw.batch, draw.length) in self.examples
            return is_usable and draw.cut in self.cuts_of_example(draw.length)
        fits = draw.batch >= scope.least_batch and draw.batch in self.batches
        return fits and draw.cut in self.cuts(draw.length) and not self.is_given

    def trial(self, draw: Draw) -> Trial:
        signature, scope = self._signature, self.scope
        if draw.example is None:
            padded = scope.padded and not draw.usual and draw.seed % 2 == 1
            x, other = signature.draw(self._sizes(draw), draw.seed, draw.style, draw.start, padded)
        else:
            example = self._profile.examples[draw.example]
            x, other = signature.with_other(
                example if scope.padded else signature.unpadded(example), draw.seed
            )
        if draw.planting:
            x, other = draw.planting.into(signature, x, other)
        weights_seed = draw.seed + 1 if draw.weights_seed is None else draw.weights_seed
        weights = Weights(draw.strength, weights_seed, gates=draw.gates) if draw.strength else Weights()
        return Trial(Case(x, other, draw.cut, draw.seed + 2), draw.mode, weights, half=draw.half)

    def was_finite(self, length: int) -> bool:
        return bool(self.axis and self._profile.resizer.was_finite({self.axis: length}))

    # Cost

    def seconds(self, batch: int, length: int) -> float:
        """The rough cost of one trial. The graphs of a batch share its nodes, so they add nothing."""
        return self.cost.seconds(1 if self.batch_axis in self._signature.group_axes else batch, length)

    def fits(self, batch: int, length: int) -> bool:
        """In the memory that a search may take."""
        resizer, rows = self._profile.resizer, 1 if self.batch_axis in self._signature.group_axes else batch
        return self.axis is None or resizer.footprint(self.axis).bytes(length, rows) <= resizer.budget(
            self.axis
        )

    @property
    def cost(self) -> Cost:
        return self._survey[0]

    @property
    def inner_sizes(self) -> list[int]:
        """Of axes inside the model. A batch or a length that equals one can confuse the model."""
        return self._survey[1]

    @property
    def stateful(self) -> bool:
        """Whether a forward leaves traces in the module."""
        return self._survey[2]

    @cached_property
    def vocabulary(self) -> int:
        return max((tokens.size for _, tokens in self._signature.of_kind(Tokens)), default=0)

    @property
    def has_features(self) -> bool:
        return bool(self._signature.of_kind(Real))

    @cached_property
    def _survey(self) -> tuple[Cost, list[int], bool]:
        profile, sandbox = self._profile, self._profile.sandbox
        short = profile.resizer.nearest(self.axis, SHORT) if self.axis else 1
        long = profile.resizer.nearest(self.axis, max(LONG, short + short // 2)) if self.axis else 1
        (few, _), (many, stateful) = (profile.resizer.census(self.axis, size) for size in (short, long))
        stateful |= profile.resizer.training_leaves_traces
        inner = (few.sizes & many.sizes) | declared_sizes(sandbox.module) | {self.vocabulary}
        usable = sorted(size for size in inner if 2 <= size <= max(self.accepted[-1], LARGEST_BATCH))
        rows = (
            1
            if self.batch_axis in self._signature.group_axes
            else profile.resizer.base.get(self.batch_axis or "", 1)
        )
        return fit_cost(sandbox.module, rows, (short, few), (long, many)), usable, stateful

    def _largest_batch(self, axis: str) -> int:
        resizer = self._profile.resizer
        shortest = {self.axis: self.accepted[0]} if self.axis else {}
        sizes = {**resizer.base, **shortest, axis: 1}
        numbers = sum(prod(leaf.shape(sizes)) for leaf in self._signature.leaves.values())
        affordable = min(LARGEST_BATCH, MOST_POSITIONS // self.accepted[0], MOST_NUMBERS // max(numbers, 1))

        while affordable > SMALL_BATCH and not self.fits(affordable, self.accepted[0]):
            affordable //= 2

        def refusal(batch: int) -> ModelRaised | None:
            seen = resizer.observe({**shortest, axis: batch})
            return seen if isinstance(seen, ModelRaised) else None

        if affordable <= SMALL_BATCH:
            return SMALL_BATCH
        largest = max(SMALL_BATCH, count_accepted(range(1, affordable + 1), refusal))
        if largest < affordable:
            self._profile.leave_out(f"batches above {largest}, on which the model raises")
        return largest

    def _sizes(self, draw: Draw) -> Sizes:
        profile, signature, rng = self._profile, self._signature, random.Random(draw.seed)
        planned = {
            axis: size for axis, size in ((self.batch_axis, draw.batch), (self.axis, draw.length)) if axis
        }
        sizes = dict(profile.resizer.base)
        for axis, accepted in profile.sizes.items():
            if axis not in planned and not draw.usual:
                small = accepted[: bisect_left(accepted, max(SIDE_SIZE, sizes[axis]) + 1)] or accepted[:1]
                # Equal axes are where a model mistakes one for another.
                sizes[axis] = (
                    draw.length if draw.length in small and rng.random() < 1 / 3 else rng.choice(small)
                )
        sizes |= {**(draw.sizes or {}), **planned}
        for axis, vector in signature.group_axes.items():  # a fixed number of graphs needs as many nodes
            if len(profile.sizes[axis]) == 1:
                sizes[vector.along] = max(sizes[vector.along], sizes[axis])
        for edges, nodes in signature.edge_axes.items():
            if edges not in planned and len(profile.sizes[edges]) > 1:
                sizes[edges] = rng.randint(sizes[nodes], MOST_EDGES_A_NODE * sizes[nodes])
        return sizes
