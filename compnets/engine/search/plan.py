"""Which cases a search tries, and in which order.

Random draws alone rarely hit a chunk boundary, a rare token or two equal axes, so those are listed.
A core of cases always runs. The other lists share a budget, counted in estimated seconds.
"""

import random
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

from hypothesis import strategies as st

from compnets.engine.sandbox.sandbox import Mode
from compnets.engine.search.shapes import SMALL_BATCH, Draw, Shapes
from compnets.subjects.domains import Style
from compnets.subjects.examples import drawn

# (batch, length), each about twice the last, with odd lengths that end inside any block.
CORE_SHAPES = ((1, 2), (2, 2), (3, 3), (4, 5), (8, 9), (3, 19), (2, 41), (2, 75), (1, 150))
FEW_SHAPES = ((3, 3), (2, 41))
AT_INITIAL_WEIGHTS = ((1, 2), (3, 19))
SKEWED_SHAPES = ((8, 9), (2, 41))
WIDE_SHAPES = ((16, 17), (32, 8))  # many tokens at little cost, so that every expert gets some
BLOCK_SIZES = (16, 32, 64, 128, 256, 512, 24, 48, 96, 100, 192, 200, 384)  # the most usual first
BLOCK_BATCHES = (16, 17, 32, 33, 64, 65, 128)
SHORT_CUTS = range(1, 13)

# A cheap model gets the least budget, and a dear one twice what its core costs, up to the most. In seconds.
LEAST_BUDGET, MOST_BUDGET = 1.2, 10.0
SLOW_BUDGET = 2.0  # for a model whose core alone would cost more than the most
TOKENS_SHARE, EQUAL_AXES_SHARE, BATCHES_SHARE, CUTS_SHARE, RANDOM_SHARE = 0.15, 0.25, 0.1, 0.35, 0.15
RESHAPED_COST = 1.5  # forwards of different shapes round differently, so those trials run again in float64
SHARING = 6  # listed cases in a row that use one perturbation, which costs as much as a small forward
PROVED_BUDGET, PROVED_CORE = 1.0, 0.5  # beside a proof, for the lists and for the core
BESIDE_A_PROOF, PROVED_CASE = (
    (3, 7),
    0.05,
)  # a shape, and the most for a further case, beside one for every size
LEAST_RANDOM = 4
SEEDS = 2**31


class Plan:
    def __init__(self, shapes: Shapes, proved: Sequence[Draw] = ()) -> None:
        """`proved` are shapes at which a proof has settled all that the clause says."""
        scope, options = shapes.scope, shapes.options
        self._proved = {(draw.batch, draw.length) for draw in proved}
        self._shapes, self.scope, self._seed = shapes, scope, options.seed
        self._rng = random.Random(options.seed)
        self._repeats = 1.0 if scope.cut == "anywhere" else RESHAPED_COST
        self._next_strength = cycle(scope.strengths or (0.0,))
        self.core = list(self._core_draws())
        usual = min(max(2 * sum(map(self._seconds, self.core)), LEAST_BUDGET), MOST_BUDGET)
        self._is_slow = sum(map(self._seconds, self.core)) > MOST_BUDGET * max(options.effort, 1)
        if self._is_slow and not shapes.is_given:
            self.core, usual = list(self._few_draws()), SLOW_BUDGET
        if proved:
            self.core, usual = list(self._beside_a_bounded_proof(self.core)), PROVED_BUDGET
        self._budget = options.effort * scope.effort * usual

    def beside_a_proof(self) -> Iterator[Draw]:
        """In each mode a padded case at the model's own weights. A cheap model also gets its longest input,
        and moved weights, as a check on the prover."""
        modes, longest = self.scope.modes, self._shapes.lengths[-1]
        for mode in modes:
            draw = self._draw(*BESIDE_A_PROOF, mode, strength=0.0)
            yield replace(draw, seed=draw.seed | 1)
        optional = [
            self._draw(*SKEWED_SHAPES[0], modes[-1], style="skewed"),
            self._draw(1, longest, modes[0], strength=0.0),
        ]
        if not self._shapes.is_large and self._seconds(optional[0]) <= PROVED_CASE:
            yield optional[0]
        is_cheap = not self._shapes.is_large and self._seconds(optional[1]) <= PROVED_CASE
        if is_cheap or not self._shapes.was_finite(longest):  # finding its limit has run it at that length
            yield optional[1]

    def beyond_the_core(self, work_per_trial: float) -> Iterator[Draw]:
        # A model whose rounding takes much work to explain gets fewer of the optional cases.
        self._repeats = max(self._repeats, work_per_trial / 2)
        yield from self._listed()
        yield from self._random()

    def smaller_than(self, batch: int, length: int, mode: Mode) -> Iterator[Draw]:
        """Fresh small cases for the shrinker, which cannot reach them all by deleting."""
        few = SMALL_BATCH
        for shorter in self._shapes.lengths[:few]:
            for rows in _unique(map(self._shapes.batch_near, range(1, few // 2 + 1))):
                if (shorter, rows) < (length, batch):
                    yield from (
                        self._draw(rows, shorter, mode, cut=cut) for cut in self._shapes.cuts(shorter)[:few]
                    )

    def varied(self, mode: Mode, strength: float) -> Iterator[Draw]:
        """Without end, for a law that looks for one case in which something happens."""
        longest = (1, self._shapes.lengths[-1])
        for batch, length in cycle(
            (*CORE_SHAPES[4:6], longest, *WIDE_SHAPES, *CORE_SHAPES[6:], *CORE_SHAPES[:4])
        ):
            yield self._draw(batch, length, mode, strength=strength)

    def token_sweep(self, modes: Iterable[Mode], seconds: float) -> Iterator[Draw]:
        """Every token id on each side of a cut, where a fault that only it triggers shows."""
        shapes = self._shapes
        length, batch = shapes.nearest(2), shapes.batch_near(shapes.vocabulary)
        while batch > SMALL_BATCH and shapes.seconds(batch, length) > seconds / 3:
            batch //= 2
        for start in range(0, shapes.vocabulary, batch):
            yield from (self._draw(batch, length, mode, style="sweep", start=start) for mode in modes)

    def _core_draws(self) -> Iterator[Draw]:
        modes, longest = self.scope.modes, self._shapes.lengths[-1]
        for batch, length in AT_INITIAL_WEIGHTS:
            yield from (self._draw(batch, length, mode, strength=0.0) for mode in modes)
        for shape in CORE_SHAPES:
            style: Style = "skewed" if shape in SKEWED_SHAPES else "plain"
            yield from (self._draw(*shape, mode, style=style) for mode in modes)
        for example in self._shapes.examples:
            yield from (self._of_example(example, mode, strength=0.0) for mode in modes)
        # A late cut finds faults that start far in; an early one finds those that reach far back.
        yield self._draw(1, longest, modes[0], strength=0.0)
        for mode in modes:
            yield self._draw(1, longest, mode, cut=longest - self._rng.randint(1, 5))
            yield self._draw(1, longest, mode, cut=self._rng.randint(longest // 8, longest // 3))

    def _few_draws(self) -> Iterator[Draw]:
        """For a slow model. Short cases show its structure, and one long case shows the rest.

        They share one set of moved weights, since loading another costs as much as several short cases.
        """
        modes, strength = self.scope.modes, next(self._next_strength)
        yield from (self._draw(*AT_INITIAL_WEIGHTS[0], mode, strength=0.0) for mode in modes)
        for mode in modes:
            moved = [
                self._draw(*shape, mode, style="skewed" if shape in SKEWED_SHAPES else "plain")
                for shape in FEW_SHAPES
            ]
            moved += [self._of_example(example, mode, 0.0) for example in self._shapes.examples]
            longest = self._shapes.lengths[-1]
            moved.append(self._draw(1, longest, mode, cut=longest - self._rng.randint(1, longest // 2 + 1)))
            yield from (replace(draw, strength=strength, weights_seed=self._seed) for draw in moved)

    def _beside_a_bounded_proof(self, core: list[Draw]) -> Iterator[Draw]:
        """A proof does not see NaN or a constant output, so some cases stay: in each mode the smallest at
        initial and at moved weights, and the longest once. The others stay while they are cheap."""
        left, longest = PROVED_CORE, max(draw.length for draw in core)
        reach = max(length for _, length in self._proved)
        settings: set[tuple[Mode, bool]] = set()
        # Finding the model's limit has run it at that length, and a dear model is spared two more such runs.
        has_longest = self._shapes.was_finite(longest) and self._shapes.seconds(1, longest) > PROVED_CORE
        for draw in core:
            setting = draw.mode, bool(draw.strength)
            is_first = setting not in settings or (draw.length == longest and not has_longest)
            if is_first or draw.length > reach:
                settings.add(setting)
                has_longest |= draw.length == longest
                yield draw
            elif (draw.batch, draw.length) not in self._proved and self._seconds(draw) <= left:
                left -= self._seconds(draw)
                yield draw

    def _listed(self) -> Iterator[Draw]:
        """What one list leaves of its share passes to the next."""
        lists = (
            (TOKENS_SHARE, self.token_sweep(self.scope.modes, TOKENS_SHARE * self._budget)),
            (EQUAL_AXES_SHARE, self._equal_axes()),
            (BATCHES_SHARE, self._batches()),
            (CUTS_SHARE, self._cuts()),
        )
        left, taken, leader = 0.0, 0, self.core[-1]
        for share, draws in lists:
            left += share * self._budget
            for draw in draws:
                if self._seconds(draw) > left:
                    if left < self._shapes.seconds(1, 1):
                        break
                    continue
                left -= self._seconds(draw)
                if taken % SHARING == 0:
                    leader = draw
                taken += 1
                yield replace(draw, strength=leader.strength, weights_seed=self._weights_seed(leader.seed))

    def _equal_axes(self) -> Iterator[Draw]:
        """Batch and length equal to each other, and to each axis inside the model."""
        shapes = self._shapes
        wanted = {(size, size) for size in range(2, SMALL_BATCH + 1)}
        for size in shapes.inner_sizes:
            wanted |= {(2, size), (size, 5), (size, size)}
        usable = {
            (shapes.batch_near(batch), shapes.nearest(length))
            for batch, length in wanted
            if (batch <= shapes.batches[-1] or len(shapes.batches) == 1)
            and (length <= shapes.lengths[-1] or len(shapes.lengths) == 1)
        }
        for batch, length in sorted(usable, key=lambda shape: (shape[0] * shape[1], shape)):
            yield from (self._draw(batch, length, mode) for mode in self.scope.modes)

    def _batches(self) -> Iterator[Draw]:
        accepted = self._shapes.batches
        sizes = _unique((*range(1, SMALL_BATCH + 1), accepted[-1], *BLOCK_BATCHES, *range(SMALL_BATCH, 64)))
        for batch, mode in zip(sizes, cycle(self.scope.modes)):
            if batch in accepted:
                yield self._draw(batch, self._rng.randint(2, 6), mode)

    def _cuts(self) -> Iterator[Draw]:
        """Every cut, starting with the short ones and those at the edges of likely blocks."""
        top, modes = self._shapes.lengths[-1], self.scope.modes
        edges = (*self._shapes.inner_sizes, *BLOCK_SIZES)
        beside_edges = [edge + step for edge in edges for step in (1, -1)]
        first = _unique((*SHORT_CUTS, *edges, *beside_edges))
        # Roughly from short to long, so that a small budget still reaches some far cuts.
        rest = sorted(set(range(1, top)) - set(first), key=lambda cut: cut * self._rng.uniform(0.2, 1))
        in_every_mode = [(cut, mode) for cut in first for mode in modes]
        for cut, mode in (*in_every_mode, *zip(rest, cycle(modes))):
            if cut < top:
                length = cut
                if self.scope.cut:  # just enough beyond it for something to be compared
                    length += self.scope.least_length - 2 + self._rng.randint(1, 4)
                yield self._draw(2 if cut < BLOCK_SIZES[1] else 1, length, mode, cut=cut)

    def _random(self) -> Iterator[Draw]:
        shapes, scope = self._shapes, self.scope
        budget = RANDOM_SHARE * self._budget / self._repeats
        # Lengths are spread evenly over the powers of two, since faults are, and long cases are dear.
        octaves = [shapes.nearest(2**power) for power in range(1, shapes.lengths[-1].bit_length() + 1)]
        usual = sum(shapes.seconds(SMALL_BATCH // 2, top // 2) for top in octaves) / len(octaves)
        salt = self._rng.randrange(SEEDS)  # Hypothesis favours small numbers, which would repeat seeds

        @st.composite
        def draws(draw: st.DrawFn) -> Draw:
            top = draw(st.sampled_from(octaves))
            length = shapes.nearest(draw(st.integers(top // 2, top)))
            batch = draw(st.integers(1, SMALL_BATCH))
            while batch > 1 and (
                shapes.seconds(batch, length) > budget / LEAST_RANDOM or not shapes.fits(batch, length)
            ):
                batch //= 2
            seed = draw(st.integers(0, SEEDS)) ^ salt
            return Draw(
                shapes.batch_near(batch),
                length,
                draw(st.sampled_from(shapes.cuts(length))),
                draw(st.sampled_from(scope.modes)),
                draw(st.sampled_from((*scope.strengths, 0.0))),
                seed,
                draw(st.sampled_from(("plain", "skewed"))),
                weights_seed=self._weights_seed(seed),
            )

        count = max(0 if self._proved or self._is_slow else LEAST_RANDOM, int(budget / usual))
        yield from drawn(draws(), count, self._seed) if count else ()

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
        """The nearest to these wishes that the model and the clause allow."""
        length = self._shapes.nearest(length)
        while batch > 1 and not self._shapes.fits(batch, length):
            batch //= 2
        cuts = self._shapes.cuts(length)
        cut = self._rng.choice(cuts) if cut is None else cuts[min(bisect_left(cuts, cut), len(cuts) - 1)]
        if strength is None:
            strength = next(self._next_strength)
        seed = self._rng.randrange(SEEDS)
        batch = self._shapes.batch_near(batch)
        return Draw(batch, length, cut, mode, strength, seed, style, start, self._weights_seed(seed))

    def _of_example(self, example: tuple[int, int, int], mode: Mode, strength: float) -> Draw:
        number, batch, length = example
        cut, seed = self._rng.choice(self._shapes.cuts_of_example(length)), self._rng.randrange(SEEDS)
        return Draw(
            batch, length, cut, mode, strength, seed, weights_seed=self._weights_seed(seed), example=number
        )

    def _weights_seed(self, seed: int) -> int:
        return self._seed if self.scope.few_weights else seed + 1

    def _seconds(self, draw: Draw) -> float:
        return self._repeats * self._shapes.seconds(draw.batch, draw.length)


class GivenPlan(Plan):
    """For a subject whose user supplies every input: each example in turn, at other cuts and weights."""

    def smaller_than(self, batch: int, length: int, mode: Mode) -> Iterator[Draw]:
        for example in self._smallest_first():
            if (example[2], example[1]) < (length, batch):
                yield self._of_example(example, mode, next(self._next_strength))

    def varied(self, mode: Mode, strength: float) -> Iterator[Draw]:
        return (self._of_example(example, mode, strength) for example in cycle(self._shapes.examples))

    def token_sweep(self, modes: Iterable[Mode], seconds: float) -> Iterator[Draw]:
        return iter(())

    def _core_draws(self) -> Iterator[Draw]:
        examples = self._smallest_first()
        for example in examples:
            yield from (self._of_example(example, mode, 0.0) for mode in self.scope.modes)
        yield from islice(self._perturbed(), max(len(CORE_SHAPES), len(examples)) * len(self.scope.modes))

    def _listed(self) -> Iterator[Draw]:
        left = self._budget
        for draw in self._perturbed():
            left -= self._seconds(draw)
            if left < 0:
                return
            yield draw

    def _random(self) -> Iterator[Draw]:
        return iter(())

    def _perturbed(self) -> Iterator[Draw]:
        for example in cycle(self._smallest_first()):
            yield from (
                self._of_example(example, mode, next(self._next_strength)) for mode in self.scope.modes
            )

    def _smallest_first(self) -> list[tuple[int, int, int]]:
        return self._shapes.examples[::-1]


def plan_for(shapes: Shapes, proved: Sequence[Draw] = ()) -> Plan:
    return (GivenPlan if shapes.is_given else Plan)(shapes, proved)


def _unique(values: Iterable[int]) -> list[int]:
    return list(dict.fromkeys(values))
