"""Which cases a search tries, and in which order.

Random draws alone rarely hit a chunk boundary, a rare token or two equal axes, so those are listed.
A core of cases always runs. The other lists share a budget, counted in estimated seconds.
"""

import random
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle

from hypothesis import strategies as st

from compnets.engine.bench import Mode
from compnets.engine.clause import Clause, Example, Trial
from compnets.engine.survey import Survey
from compnets.engine.weights import Weights
from compnets.subjects.inputs import Inputs, Style

STRENGTHS = (0.3, 1.0, 0.1)
_CORE_SHAPES = ((1, 2), (2, 2), (3, 3), (4, 5), (8, 9), (3, 19), (2, 41), (2, 75), (1, 150))
_SEEDS = 2**31
_SHARING = 6  # listed cases in a row that use one perturbation, which costs as much as a small forward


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

    def trial(self, inputs: Inputs) -> Trial:
        x, other = inputs.draw(
            self.batch, self.length, self.start if self.style == "sweep" else self.seed, self.style
        )
        seed = self.seed + 1 if self.weights_seed is None else self.weights_seed
        weights = Weights(self.strength, seed) if self.strength else Weights()
        return Trial(Example(x, other, self.cut), self.mode, weights, self.seed + 2)


class Plan:
    def __init__(self, survey: Survey, clause: Clause, seed: int, effort: float) -> None:
        self._survey = survey
        self._clause = clause
        self._rng = random.Random(seed)
        # Forwards of different shapes round differently, so those trials run again in float64.
        self._repeats = 1.0 if clause.uses_cut and not clause.splits else 1.5
        self._strengths = (0.0,) if clause.initial_only else STRENGTHS
        self._next_strength = cycle(self._strengths)
        self.lengths = [n for n in survey.lengths if clause.cuts(n, survey.lengths)]
        self._core = list(self._core_draws()) if self.lengths else []
        # Cheap models get a fixed budget, and dear ones a multiple of what their core costs.
        self._budget = effort * min(max(2 * sum(map(self._seconds, self._core)), 1.2), 10.0)

    def listed(self, work_per_trial: Callable[[], float]) -> Iterator[Draw]:
        yield from self._core
        # A model whose rounding takes much work to explain gets fewer of the optional cases.
        self._repeats = max(self._repeats, work_per_trial() / 2)
        left, taken, leader = 0.0, 0, self._core[-1]
        lists = (
            (0.15, self._token_sweep()),
            (0.25, self._equal_axes()),
            (0.1, self._batches()),
            (0.35, self._cuts()),
        )
        for share, draws in lists:
            left += share * self._budget
            for draw in draws:
                if self._seconds(draw) <= left:
                    left -= self._seconds(draw)
                    leader, taken = leader if taken % _SHARING else draw, taken + 1
                    yield replace(draw, strength=leader.strength, weights_seed=leader.seed + 1)
                elif left < self._survey.seconds(1, 1):
                    break

    def random(self) -> tuple[st.SearchStrategy[Draw], int]:
        """A strategy for further cases, and how many of them to draw."""
        budget, survey = 0.15 * self._budget / self._repeats, self._survey
        octaves = [self._nearest(2**power) for power in range(1, self.lengths[-1].bit_length() + 1)]
        usual = sum(survey.seconds(4, n // 2) for n in octaves) / len(octaves)

        @st.composite
        def draws(draw: st.DrawFn) -> Draw:
            top = draw(st.sampled_from(octaves))
            length = self._nearest(draw(st.integers(top // 2, top)))
            batch = draw(st.integers(1, 8))
            while batch > 1 and survey.seconds(batch, length) > budget / 4:
                batch //= 2
            cuts = self._clause.cuts(length, survey.lengths)
            return Draw(
                max(batch, self._clause.least_batch),
                length,
                draw(st.integers(0, len(cuts) - 1).map(cuts.__getitem__)),
                draw(st.sampled_from(self._clause.modes)),
                draw(st.sampled_from((*self._strengths, 0.0))),
                draw(st.integers(0, _SEEDS)) ^ salt,
                draw(st.sampled_from(("plain", "skewed"))),
            )

        salt = self._rng.randrange(_SEEDS)
        return draws(), max(4, int(budget / usual))

    def smaller_than(self, example: Example, mode: Mode) -> Iterator[Draw]:
        """Fresh small cases for the shrinker, which cannot reach them all by deleting."""
        for length in self.lengths[:8]:
            for batch in (1, 2, 3, 4):
                if (length, batch) < (example.length, example.batch) and batch >= self._clause.least_batch:
                    for cut in self._clause.cuts(length, self._survey.lengths)[:8]:
                        yield self._draw(batch, length, mode, cut=cut)

    def _core_draws(self) -> Iterator[Draw]:
        modes, longest = self._clause.modes, self.lengths[-1]
        for batch, length in (_CORE_SHAPES[0], (3, 19)):
            yield from (self._draw(batch, length, mode, strength=0.0) for mode in modes)
        for index, (batch, length) in enumerate(_CORE_SHAPES):
            style: Style = "skewed" if index in (4, 6) else "plain"
            yield from (self._draw(batch, length, mode, style=style) for mode in modes)
        # A late cut finds faults that start far in; an early one finds those that reach far back.
        yield self._draw(1, longest, modes[0], strength=0.0)
        for mode in modes:
            yield self._draw(1, longest, mode, cut=longest - self._rng.randint(1, 5))
            yield self._draw(1, longest, mode, cut=self._rng.randint(longest // 8, longest // 3))

    def _token_sweep(self) -> Iterator[Draw]:
        """Every token id on each side of a cut, where a fault that only it triggers shows."""
        inputs = self._survey.bench.subject.inputs
        if inputs.kind != "tokens":
            return
        length, batch = self._nearest(2), min(inputs.size, self._survey.largest_batch)
        while batch > 8 and self._survey.seconds(batch, length) > 0.05 * self._budget:
            batch //= 2
        for start in range(0, inputs.size, batch):
            yield from (
                self._draw(batch, length, mode, style="sweep", start=start) for mode in self._clause.modes
            )

    def _equal_axes(self) -> Iterator[Draw]:
        """Batch and length equal to each other, and to each axis inside the model."""
        shapes = {(n, n) for n in range(2, 9)}
        for size in self._survey.axes:
            shapes |= {(2, size), (size, 5), (size, size)}
        usable = (s for s in shapes if s[0] <= self._survey.largest_batch and s[1] <= self.lengths[-1])
        for batch, length in sorted(usable, key=lambda shape: (shape[0] * shape[1], shape)):
            yield from (self._draw(batch, length, mode) for mode in self._clause.modes)

    def _batches(self) -> Iterator[Draw]:
        largest = self._survey.largest_batch
        sizes = _unique((*range(1, 9), largest, 16, 17, 32, 33, 64, 65, 128, *range(9, 64)))
        for batch, mode in zip(sizes, cycle(self._clause.modes)):
            if batch <= largest:
                yield self._draw(batch, self._rng.randint(2, 6), mode)

    def _cuts(self) -> Iterator[Draw]:
        """Every cut, starting with the short ones and those at the edges of likely blocks."""
        top = self.lengths[-1]
        edges = (*self._survey.axes, 16, 32, 64, 128, 256, 512, 24, 48, 96, 100, 192, 200, 384)
        first = _unique((*range(1, 13), *edges, *(edge + step for edge in edges for step in (1, -1))))
        rest = sorted(set(range(1, top)) - set(first), key=lambda cut: cut * self._rng.uniform(0.2, 1))
        modes = self._clause.modes
        cases = [(cut, mode) for cut in first for mode in modes] + list(zip(rest, cycle(modes)))
        for cut, mode in cases:
            if cut < top:
                length = cut + self._rng.randint(1, 4) if self._clause.uses_cut else cut
                yield self._draw(2 if cut < 32 else 1, length, mode, cut=cut)

    def _draw(
        self,
        batch: int,
        length: int,
        mode: Mode,
        *,
        cut: int | None = None,
        strength: float | None = None,
        style: Style = "plain",
        start: int = 0,
    ) -> Draw:
        length = self._nearest(length)
        cuts = self._clause.cuts(length, self._survey.lengths)
        cut = self._rng.choice(cuts) if cut is None else cuts[min(bisect_left(cuts, cut), len(cuts) - 1)]
        strength = next(self._next_strength) if strength is None else strength
        return Draw(
            max(batch, self._clause.least_batch),
            length,
            cut,
            mode,
            strength,
            self._rng.randrange(_SEEDS),
            style,
            start,
        )

    def _nearest(self, length: int) -> int:
        return self.lengths[min(bisect_left(self.lengths, length), len(self.lengths) - 1)]

    def _seconds(self, draw: Draw) -> float:
        return self._repeats * self._survey.seconds(draw.batch, draw.length)


def _unique(values: Iterable[int]) -> list[int]:
    return list(dict.fromkeys(values))
