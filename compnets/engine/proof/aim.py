"""Cases aimed at what guards a dependency that a proof could not rule out: rare tokens, thresholds, masks.

They can only find a counterexample. They may leave a sound model's domain, so they count towards no pass.
"""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, permutations, product
from typing import Any

from compnets.engine.probe.gates import gates_of
from compnets.engine.probe.profile import Profile
from compnets.engine.proof.bounded import Attempt, Failure
from compnets.engine.proof.unbounded import Refutation
from compnets.engine.search.plan import plan_for
from compnets.engine.search.planting import GAP, Planting, Run
from compnets.engine.search.shapes import Draw, Shapes

BUDGET, LEAST_CASES = 2.5, 24  # estimated seconds for tokens, and cases that run whatever they cost
LEAST_AT_A_REFUTATION, PAST_A_REFUTATION = 4, 7  # cases whatever they cost, and positions
WITH_GATES_OPEN = 4  # cases in each mode
SHARP_ROWS = 4
ROWS = 16  # runs that one case tries
LONGEST_RUN = 8
PAIRED = 12  # tokens of which every pair is tried
MOST_TOKENS = 64
MOST_SECONDS = 120.0  # estimated, for one case that the solver has suggested
MOST_THRESHOLDS = 6
# Each step moves attention scores by a power of ten or more.
STRENGTHS = (3.0, 10.0, 30.0, 100.0, 1e3, 1e4, 1e6)
CLIMB = 1.3  # from one strength to the next, where those steps may jump over a threshold
LARGE_NUMBER = 1000  # a whole number in the code that may be a threshold
GAINS = (0.0, 10.0, 100.0, 1e4, 1e7)
# A mask below this, such as the usual -1e9, fails only at scores that no trained model reaches. It cannot be
# proved, and the note says where it is, but a model is not pushed that far to accuse it.
STRONGEST_MASK, GENTLE = -1e7, 10.0


def aimed_draws(attempt: Attempt, shapes: Shapes) -> Iterator[Draw]:
    if shapes.is_given:  # no input may be made up for such a subject
        return
    if attempt.failure:
        yield from _Aim(attempt.failure, shapes).draws()
    elif attempt.doubt:
        yield from _Aim(attempt.doubt, shapes).singled_out()


def is_runnable(refutation: Refutation, shapes: Shapes) -> bool:
    seconds = [shapes.seconds(*shapes.of(each)) for each in refutation.sizes]
    return (
        refutation.fits
        and not shapes.is_weightless
        and max(seconds) <= MOST_SECONDS * max(shapes.options.effort, 1)
    )


def at_refutation(refutation: Refutation, shapes: Shapes) -> Iterator[Draw]:
    """At the solver's sizes, and a little past them, where a leak has more to carry."""
    left = BUDGET * shapes.options.effort
    for count, draw in enumerate(_near(refutation, shapes)):
        left -= shapes.seconds(draw.batch, draw.length)
        if left < 0 and count >= LEAST_AT_A_REFUTATION:
            return
        yield draw


def _near(refutation: Refutation, shapes: Shapes) -> Iterator[Draw]:
    scope, rng, target = shapes.scope, random.Random(shapes.options.seed), refutation.target
    sizes = {axis: max(run[axis] for run in refutation.sizes) for axis in refutation.sizes[0]}
    (own_batch, length), shorter = shapes.of(sizes), min(shapes.of(run)[1] for run in refutation.sizes)
    batch, strength = max(own_batch, scope.least_batch), next(iter(scope.strengths), 0.0)
    has_masks = sizes == refutation.sizes[0] and batch == own_batch and not scope.prepare
    given = refutation.structure() if has_masks else {}
    for rows, longer in ((0, 0), (1, 0), (0, 1), (1, PAST_A_REFUTATION)):
        cuts = scope.cuts(length + longer, range(shapes.accepted[0], length + longer + 1))
        wanted = (target + 1, length // 2, length + longer - 1, target, shorter, 1, 2)
        for cut in dict.fromkeys(each for each in wanted if each in cuts):
            seed = 2 * rng.randrange(2**30) + 1  # an odd one pads
            draw = Draw(batch + rows, length + longer, cut, refutation.mode, strength, seed)
            draw = replace(draw, half=refutation.half, sizes=sizes)
            if given and not rows + longer:
                yield replace(draw, planting=Planting(given=given))
            yield draw
            if cut == length + longer - 1 and strength:
                yield standing_out(draw)


def standing_out(draw: Draw) -> Draw:
    """In half precision one leaked key drowns, unless it is unlike the rest and attention is sharp."""
    return replace(
        draw, batch=max(draw.batch, SHARP_ROWS), strength=STRENGTHS[0], planting=Planting(alike=True)
    )


def with_gates_open(profile: Profile, shapes: Shapes) -> Iterator[Draw]:
    """Both provers take a gate to have any value, so a proof may fail for what is behind a closed one."""
    gates = gates_of(profile) if shapes.scope.strengths and not shapes.is_weightless else ()
    for mode in shapes.scope.modes if gates else ():
        for draw in islice(plan_for(shapes).varied(mode, shapes.scope.strengths[0]), WITH_GATES_OPEN):
            yield replace(draw, gates=gates)


class _Aim:
    def __init__(self, failure: Failure, shapes: Shapes) -> None:
        scope, options = shapes.scope, shapes.options
        self._shapes, self._scope, self._effort = shapes, scope, options.effort
        self._leads, self._rng = failure.leads, random.Random(options.seed)
        # Once a value has reached Python, any number in the code may be what it is compared with.
        self._mentioned = failure.leads.mentioned if failure.trace.stop else []
        sizes = [each for each in self._mentioned if isinstance(each, float) or each >= LARGE_NUMBER]
        self._thresholds = [*self._leads.thresholds, *sizes]
        self._furthest = (
            GENTLE
            if any(mask < STRONGEST_MASK or mask == shapes.lowest_float for mask in self._leads.masks)
            else math.inf
        )
        draw = replace(failure.draw, strength=scope.strengths[0] if scope.strengths else 0.0)
        if failure.path and scope.cut == "anywhere" and failure.path.cut in shapes.cuts(draw.length):
            draw = replace(draw, cut=failure.path.cut)
        self._base = draw
        self._starts = dict.fromkeys(
            (draw.cut, draw.cut - 1, 0)
        )  # a value may guard its own leak, or be leaked

    def draws(self) -> Iterator[Draw]:
        for mode in self._scope.modes:
            yield replace(self._base, mode=mode)
        if self._leads.tests_for_nan:
            yield from (
                self._another(planting=Planting(start=start, level=math.nan)) for start in self._starts
            )
        yield from self._pushed()
        yield from self._affordable(self._planted(self._groups()), LEAST_CASES)
        yield from self._affordable(self._climbing(), 0)

    def singled_out(self) -> Iterator[Draw]:
        """Each token that the model treats apart, which may make a masked value infinite."""
        tokens = _within(self._leads.tokens, self._shapes.vocabulary)
        return islice(self._planted([[(token,) for token in tokens]]), 2)

    def _affordable(self, draws: Iterator[Draw], least: int) -> Iterator[Draw]:
        left = BUDGET * self._effort
        for count, draw in enumerate(draws):
            left -= self._shapes.seconds(draw.batch, draw.length)
            if left < 0 and count >= least * min(self._effort, 1):
                return
            yield draw

    def _climbing(self) -> Iterator[Draw]:
        """A guard shows only while one input passes its threshold and the other does not."""
        if self._scope.strengths and self._shapes.vocabulary and self._thresholds:
            strength = 1.0
            while (strength := strength * CLIMB) <= min(self._furthest, STRENGTHS[-1]):
                yield self._another(strength=strength, planting=Planting(alike=True))

    def _pushed(self) -> Iterator[Draw]:
        """Weights and features large enough to pass a threshold, or to outweigh a finite mask."""
        thresholds, furthest = self._thresholds, self._furthest
        if not (thresholds or self._mentioned or any(mask >= STRONGEST_MASK for mask in self._leads.masks)):
            return
        if self._shapes.has_features:
            for threshold in [each for each in thresholds if abs(each) < furthest][:MOST_THRESHOLDS]:
                for factor, start in product((1, 2, 0.5), self._starts):
                    planting = Planting(start=start, level=factor * threshold)
                    yield self._another(planting=planting)
            yield from (self._another(planting=Planting(gain=gain)) for gain in GAINS if gain <= furthest)
        if self._scope.strengths:
            for strength, _ in product(STRENGTHS, range(2)):
                if strength <= furthest:
                    yield self._another(strength=strength)

    def _planted(self, groups: Iterable[list[Run]]) -> Iterator[Draw]:
        """Each group of runs after the cut, across it and before it, and in the input that is swapped in."""
        cut, spread = self._base.cut, 2 if self._scope.batch_axis else 1
        rows = max(self._shapes.batch_near(spread * ROWS) // spread, 1)
        for runs in groups:
            for first in range(0, len(runs), rows):
                some = runs[first : first + rows]
                longest = max(map(len, some))
                starts = (cut, cut - longest + 1, cut - longest // 2, cut - longest, 0)
                places = [(start, False) for start in dict.fromkeys(max(each, 0) for each in starts)]
                for start, in_other in (*places, *[(cut, True), (0, True)] * bool(self._scope.prepare)):
                    planting = Planting(tuple(some), start, in_other, spread)
                    length = max(self._base.length, self._shapes.nearest(cut + longest))
                    # Rows that are left plain show a fault that reads another row.
                    batch = self._shapes.batch_near(max(spread * len(some), self._base.batch))
                    yield self._another(planting=planting, batch=batch, length=length)

    def _groups(self) -> Iterator[list[Run]]:
        """Tokens alone, in runs and in pairs. Those that the input was seen to meet come first."""
        size = self._shapes.vocabulary
        mentioned = [each for each in self._mentioned if isinstance(each, int)]
        for numbers in (self._leads.tokens, mentioned):
            tokens = _within(numbers, size)
            yield [(token,) for token in tokens]
            yield [tuple(tokens[start : start + 3]) for start in range(len(tokens) - 1)]
            yield list(permutations(tokens[:PAIRED], 2))
            yield [(token,) * LONGEST_RUN for token in tokens]
            beside = _within([token + step for token in numbers for step in (1, -1)], size)
            yield [(token,) for token in beside if token not in tokens]
            yield [(first, GAP, second) for first, second in permutations(tokens[:PAIRED], 2)]
            yield [tuple(tokens[:LONGEST_RUN]), tuple(tokens[:LONGEST_RUN][::-1])] if len(tokens) > 2 else []
            # A sum of two ids, or a pair written as one number.
            large = [number for number in numbers if size <= number < size**2]
            pairs = [each for n in large for each in (divmod(n, size), (n // 2, n - n // 2))]
            yield [pair for pair in pairs if max(pair) < size]

    def _another(self, **changes: Any) -> Draw:
        seed = self._rng.randrange(2**31)
        # The base's seed keeps the masks and segments at which the proof failed.
        return replace(self._base, weights_seed=seed if "strength" in changes else None, **changes)


def _within(numbers: Sequence[int], size: int) -> list[int]:
    """Small numbers are mostly axes and widths, and every search tries them as tokens anyway."""
    tokens = [number for number in dict.fromkeys(numbers) if 0 <= number < size]
    return sorted(tokens, key=lambda token: token < LONGEST_RUN)[:MOST_TOKENS]
