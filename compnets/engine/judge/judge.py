"""Telling a fault from rounding, by measurement.

A fault is reproducible: move every weight and input by a rounding error, and the gap between the two
sides stays what it was. A gap made by rounding comes out anew. So the noise is how much the gap moves
under such jitter, and a fault is a gap well above it. Gaps too small to judge in the model's own
precision are judged in float64, with the model's own casts to narrower floats overridden.
"""

import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.judge.cases import Case, Model, Trial
from compnets.engine.judge.clause import Clause, Equation, Pattern, Predicate, SecondModel
from compnets.engine.judge.comparison import Comparison, Pair
from compnets.engine.judge.judgement import Arithmetic, Judgement
from compnets.engine.judge.sides import compare
from compnets.engine.probe.profile import Profile
from compnets.engine.sandbox.draw_log import (
    REDRAWN,
    DrawLog,
    RouteLog,
    draws_differ_innocently,
    draws_in_step,
)
from compnets.engine.sandbox.places import module_paths
from compnets.engine.sandbox.rewriter import FLOAT32_EPS, INDEX_DRAWS, Shaker, Spared
from compnets.engine.sandbox.sandbox import Inapplicable, ModelRaised
from compnets.subjects.leaves import Tensors

MARGIN = 8  # a fault is this many times the noise
FLOAT64_FLOOR = 1e-11  # relative gaps below this count as equal
UNRESOLVED = 1e-3  # a relative gap above this that is no provable fault is not agreement either
REORDERING = 16  # what a sum in another order may differ by, in units of the precision
LIKE_ROUNDING = 4  # times a gap that was rounding: a longer input rounds so much more
TF32_EPS = 2.0**-10
COARSE_JITTER = 32 * FLOAT32_EPS  # large enough to survive the model's own rounding
FINE_JITTER = 4 * FLOAT32_EPS  # for float64, where it stands for constants that were rounded to float32
JITTERS, FEW_JITTERS, HASTY_JITTERS = 16, 6, 2  # runs that measure noise: usual, for large models, to shrink
TAILS = (0.001, 0.999)  # frozen draws sit here too, so that a branch taken rarely is taken
LOOKS = 3  # frozen runs after which a model that drew only dropout masks is taken to draw no more

NEEDS_DRAWS = "both calls drew the same random numbers, and the gap needs those to differ from one another"
UNEQUAL_DRAWS = "faults that show only when random numbers differ from one another, where those were frozen"

Log = TypeVar("Log", bound=DrawLog)


class Judge:
    """Judges trials of one clause, and learns from each how the next is judged most cheaply."""

    def __init__(self, profile: Profile, clause: Clause) -> None:
        self._test = clause.test if isinstance(clause, Predicate) else self._judge
        if isinstance(clause, Equation):
            self._clause = clause
        self._profile, self._sandbox = profile, profile.sandbox
        self._eps = max(torch.finfo(self._sandbox.dtype).eps, FLOAT32_EPS)
        self._gross = self._eps**0.5  # a gap in half of the digits
        self._casts_inside = False
        self._cleared = 0.0  # the largest share of an output that float64 has shown to be rounding
        self._quantile_matters = False
        self._frozen_runs = 0
        self._trials = 0
        self._work = 0.0
        self._jitters = JITTERS
        self.float64_failed = False

    @property
    def work_per_trial(self) -> float:
        """How many plain comparisons a trial has cost on average."""
        return self._work / max(self._trials, 1)

    def __call__(self, trial: Trial, *, hasty: bool = False) -> Judgement:
        """A hasty judgement measures less noise, and must be confirmed before it accuses."""
        thorough = FEW_JITTERS if self._sandbox.large else JITTERS
        self._jitters = HASTY_JITTERS if hasty else thorough
        self._trials += 1
        try:
            return self._test(trial)
        except Inapplicable:
            return Judgement("inapplicable")

    # Random draws

    def _judge(self, trial: Trial) -> Judgement:
        seeded = self._compare(trial, Arithmetic())
        if self._clause.tolerance.literal and seeded.finite and seeded.same_shape and not seeded.identical:
            return self._at_face_value(seeded)
        strict = self._clause.tolerance.exact or not seeded.same_shape
        suspect = not seeded.identical and (seeded.drew_noise or strict or seeded.exceeds(self._gross))
        unexplored = seeded.drew_noise and (self._quantile_matters or self._frozen_runs < LOOKS)
        if self._clause.tolerance.seeded or not seeded.finite or not (suspect or unexplored):
            return self._weigh(trial, Arithmetic(), seeded)
        frozen = self._with_draws_frozen(trial)
        if frozen.status == "violated":
            return frozen
        if not suspect:
            return self._weigh(trial, Arithmetic(), seeded)
        if found := self._with_draws_in_step(trial, seeded):
            return found
        if (
            frozen.status == "held"
            and seeded.drew_noise
            and seeded.same_shape
            and seeded.exceeds(self._gross)
        ):
            explained = self._explained(trial, seeded, frozen)
            if explained.frozen:
                self._profile.leave_out(UNEQUAL_DRAWS)
            return explained
        return frozen

    def _with_draws_frozen(self, trial: Trial) -> Judgement:
        judgements = []
        for quantile in (_quantile(trial), *TAILS):
            arithmetic = Arithmetic(rewritten=True, quantile=quantile)
            frozen = self._compare(trial, arithmetic)
            self._frozen_runs += frozen.drew_noise
            self._quantile_matters |= frozen.used_quantile
            judgements.append(self._weigh(trial, arithmetic if frozen.drew_noise else Arithmetic(), frozen))
            if judgements[-1].status == "violated":
                return judgements[-1]
            if not frozen.used_quantile:
                break
        return judgements[0]

    def _with_draws_in_step(self, trial: Trial, seeded: Comparison) -> Judgement | None:
        """A pattern leaves each input in its place, so draws that both calls make alike need no freezing."""
        shapes = {tuple(x.shape for x in call.inputs.values()) for call in seeded.calls}
        floor = max(REORDERING * self._eps, self._clause.tolerance.floor)
        is_in_place = isinstance(self._clause, Pattern) and len(shapes) == 1 and seeded.same_shape
        if not (is_in_place and seeded.drew_noise and seeded.exceeds(floor)):
            return None
        logs = self._draw_logs(trial, RouteLog)
        count = draws_in_step(logs)

        def violation(spared: Spared) -> Judgement | None:
            # In the model's own precision alone: in another, a seed gives other numbers and other routes.
            arithmetic = Arithmetic(rewritten=True, quantile=_quantile(trial), spared=spared)
            base = self._compare(trial, arithmetic)
            if not (base.finite and base.same_shape and base.noise_aligned):
                return None
            return self._violation(
                trial, replace(arithmetic, jitter=max(self._eps, COARSE_JITTER)), base, floor
            )

        if count and (found := violation(Spared(count))):
            return replace(found, message=NEEDS_DRAWS)
        # Later indices are seldom drawn for each routed token, but we cannot tell that they are not.
        if any(each.operator in INDEX_DRAWS for each in logs[0].forward[count:]):
            return violation(Spared(count, indices=True)) and Judgement("unexplained", seeded)
        return None

    def _explained(self, trial: Trial, seeded: Comparison, frozen: Judgement) -> Judgement:
        """The sides differ under equal seeds and agree when frozen. That holds only if we can say why."""
        assert frozen.comparison
        if not frozen.comparison.drew_noise or (
            self._clause.tolerance.floor and not seeded.exceeds(self._clause.tolerance.floor)
        ):
            return frozen
        explained, has_one_input = replace(frozen, frozen=True), seeded.has_one_input()
        if not (has_one_input or frozen.comparison.drew_in_backward):
            return explained  # the law moved or resized the inputs, and the masks stayed where they were
        logs = self._draw_logs(trial, DrawLog)
        redrawn = next((log.redrawn for log in logs if log.redrawn), None)
        if redrawn is None:
            return (
                explained
                if not has_one_input or draws_differ_innocently(logs)
                else Judgement("unexplained", seeded)
            )
        forwards = [[(each.place.submodule, each.shape) for each in log.forward] for log in logs]
        if all(forward == forwards[0] for forward in forwards) and (
            found := self._violation(trial, Arithmetic(jitter=COARSE_JITTER), seeded, self._gross)
        ):
            return replace(found, message=REDRAWN, place=redrawn)
        return Judgement("unexplained", seeded)

    def _draw_logs(self, trial: Trial, kind: type[Log]) -> list[Log]:
        logs: list[Log] = []
        paths = {id(part): path for path, part in self._clause.second_parts(trial).items()}
        paths |= module_paths(self._sandbox.module)

        def new_log() -> Log:
            logs.append(kind(paths))
            return logs[-1]

        compare(self._profile, self._clause, trial, Arithmetic(), new_log)
        return logs

    def _at_face_value(self, own: Comparison) -> Judgement:
        """Only kernels that sum in another order are excused."""
        standing = {name: pair.beyond(REORDERING * self._eps) for name, pair in own.pairs.items()}
        if not any(flags.any() for flags in standing.values()):
            return Judgement("held", own, noise=own.error)
        return Judgement("violated", own, *_worst(own, standing), precision=self._sandbox.precision)

    # Rounding

    def _weigh(self, trial: Trial, arithmetic: Arithmetic, own: Comparison) -> Judgement:
        clause = self._clause
        if not own.finite:
            return Judgement("not finite", own)
        if not own.same_shape:
            misfit = next(name for name, pair in own.pairs.items() if not pair.same_shape)
            return Judgement("violated", own, misfit, precision=self._sandbox.precision)
        if own.empty:
            return Judgement("inapplicable")
        if own.identical:
            return Judgement("held", own)
        if not own.noise_aligned:
            return Judgement("unresolved", own)
        if clause.tolerance.exact:
            return self._violation(trial, arithmetic, own, 0.0) or Judgement("unresolved", own)
        held = Judgement("held", own, noise=own.error)
        if clause.tolerance.floor and not own.exceeds(clause.tolerance.floor):
            return held
        if clause.second:
            return self._weigh_second(trial, arithmetic, own, clause.second) or held
        return self._weigh_both_sides(trial, arithmetic, own) or held

    def _weigh_second(
        self, trial: Trial, arithmetic: Arithmetic, own: Comparison, second: SecondModel
    ) -> Judgement | None:
        """None if the gap is rounding. That of the second model is first taken to be like the first's."""
        floor = self._clause.tolerance.floor
        found = self._violation(trial, replace(arithmetic, jitter=FINE_JITTER), own, floor)
        if not (found or own.exceeds(max(UNRESOLVED, floor))):
            return None
        # But one form of a formula may cancel where another does not.
        fine = Arithmetic(wide=True, rewritten=True, quantile=arithmetic.quantile or _quantile(trial))
        with suppress(CompnetsError, Inapplicable):
            wide = self._compare(trial, fine) if second.is_eager and self._sandbox.has_float64 else None
            if wide and wide.finite and wide.same_shape:
                if wide.exceeds(floor):
                    found = found or self._violation(trial, replace(fine, jitter=FINE_JITTER), wide, floor)
                elif not found or self._is_rounding(trial, arithmetic, own):
                    return None
        return found or Judgement("unresolved", own)

    def _is_rounding(self, trial: Trial, arithmetic: Arithmetic, own: Comparison) -> bool:
        """Agreement in float64 is not enough: a kernel may be wrong in float32 alone, or cast to half."""
        tolerance = self._clause.tolerance
        standing = {name: pair.beyond(tolerance.floor) for name, pair in own.pairs.items()}
        for index in range(JITTERS):
            shaker = Shaker(trial.case.seed + index, arithmetic.quantile, tolerance.no_dropout)
            again = compare(self._profile, self._clause, trial, arithmetic, lambda each=shaker: each)  # type: ignore[misc]
            if shaker.coarsest_eps > self._eps:
                return False
            for name, pair in own.pairs.items():
                if again.finite and (moved := _movement(pair, again.pairs.get(name))) is not None:
                    standing[name] &= pair.gap.abs() > MARGIN * moved
            if not any(flags.any() for flags in standing.values()):
                return True
        return False

    def _weigh_both_sides(self, trial: Trial, arithmetic: Arithmetic, own: Comparison) -> Judgement | None:
        """None if the gap is rounding."""
        half = torch.finfo(torch.bfloat16).eps if trial.half else 0.0
        eps = max(self._eps, half, own.coarsest_eps, TF32_EPS if self._sandbox.device.type == "cuda" else 0.0)
        gross = max(eps**0.5, self._clause.tolerance.floor)
        # A gross gap is tried in the model's own precision first: a back end may be wrong in that alone.
        coarse = replace(arithmetic, jitter=max(eps, COARSE_JITTER))
        if not self._clause.tolerance.rounds_steadily and (
            found := self._violation(trial, coarse, own, gross)
        ):
            return found
        # Float64 costs a large model several forwards, so it is spent only on a gap unlike those that it has
        # cleared.
        if self._sandbox.large and not own.exceeds(min(LIKE_ROUNDING * self._cleared, gross)):
            return None
        fine, best = self._in_float64(trial, arithmetic) or (arithmetic, own)
        floor = max(FLOAT64_FLOOR if fine.wide else MARGIN * eps, self._clause.tolerance.floor)
        if found := self._violation(trial, replace(fine, jitter=FINE_JITTER), best, floor):
            return found
        if best.exceeds(max(UNRESOLVED, floor)):
            return Judgement("unresolved", own)
        if fine.wide:
            self._cleared = max(
                [self._cleared, *(pair.error / pair.scale for pair in own.pairs.values() if pair.scale)]
            )
        # Rounding that one side alone suffers, as in a state kept in bfloat16, can grow past all excuse.
        steady = replace(arithmetic, jitter=COARSE_JITTER)
        if own.coarsest_eps > self._eps and self._violation(trial, steady, own, gross):
            return Judgement("lossy", own)
        return None

    def _in_float64(self, trial: Trial, own: Arithmetic) -> tuple[Arithmetic, Comparison] | None:
        """Plain float64 where that settles it, since rewriting every operation is slow."""
        rewritten = Arithmetic(wide=True, rewritten=True, quantile=own.quantile or _quantile(trial))
        ways = [rewritten] if own.rewritten or self._casts_inside else [Arithmetic(wide=True), rewritten]
        found = None
        for arithmetic in ways if self._sandbox.has_float64 else ():
            try:
                wide = self._compare(trial, arithmetic)
            except CompnetsError:
                continue
            if not (wide.finite and wide.same_shape):
                continue
            found = arithmetic, wide
            if not wide.exceeds(FLOAT64_FLOOR):
                self._casts_inside |= arithmetic.rewritten and not own.rewritten
                break
        self.float64_failed |= found is None and not trial.warm_up
        return found

    def _violation(
        self, trial: Trial, arithmetic: Arithmetic, base: Comparison, floor: float
    ) -> Judgement | None:
        standing = {name: pair.beyond(floor) for name, pair in base.pairs.items() if pair.exceeds(floor)}
        noise = {name: torch.zeros_like(base.pairs[name].gap) for name in standing}
        if not standing:
            return None
        try:
            for again in self._rounded_anew(trial, arithmetic, base):
                for name in list(standing):
                    moved = _movement(base.pairs[name], again.pairs.get(name)) if again.finite else None
                    if moved is None:
                        return None
                    noise[name] = torch.maximum(noise[name], moved)
                    standing[name] &= base.pairs[name].gap.abs() > MARGIN * noise[name]
                if not any(flags.any() for flags in standing.values()):
                    return None
        except ModelRaised:
            return None
        # State that the sandbox cannot reset also makes a steady gap, between two runs of one input.
        unjittered = replace(arithmetic, jitter=0.0)
        repeat = self._compare(trial, unjittered)
        drift = {name: _drift(base.pairs[name], repeat.pairs.get(name)) for name in standing}
        standing = {n: flags & (base.pairs[n].gap.abs() > MARGIN * drift[n]) for n, flags in standing.items()}
        if not any(flags.any() for flags in standing.values()):
            return None
        name, position = _worst(base, standing)
        precision = "float64" if arithmetic.wide else self._sandbox.precision
        measured = max(float(noise[name][position]), drift[name])
        return Judgement("violated", base, name, position, measured, precision, unjittered)

    def _rounded_anew(self, trial: Trial, arithmetic: Arithmetic, base: Comparison) -> Iterator[Comparison]:
        count = 0 if self._clause.tolerance.exact else self._jitters
        jittered = [replace(arithmetic, jitter_seed=trial.case.seed + index) for index in range(count)]
        if not self._clause.second:
            yield from (self._compare(trial, each) for each in jittered)
            return
        # The right side was computed once, by something that we cannot rerun at other weights. Its rounding
        # is taken to be like the left's: how far that is from float64, and how far it moves.
        if self._sandbox.has_float64:
            try:
                yield self._left_again(
                    trial, replace(arithmetic, wide=True, rewritten=True, jitter=0.0), base
                )
            except CompnetsError:
                self.float64_failed = True
        yield from (self._left_again(trial, each, base) for each in jittered)

    def _left_again(self, trial: Trial, arithmetic: Arithmetic, base: Comparison) -> Comparison:
        def sides(model: Model, case: Case) -> tuple[Tensors, Tensors]:
            assert self._clause.second
            left = self._clause.second.left(model, case)
            return {n: left[n] for n in base.pairs}, {n: pair.right for n, pair in base.pairs.items()}

        self._work += 1
        return compare(self._profile, replace(self._clause, sides=sides), trial, arithmetic)

    def _compare(self, trial: Trial, arithmetic: Arithmetic) -> Comparison:
        self._work += 2 if arithmetic.rewritten else 1
        return compare(self._profile, self._clause, trial, arithmetic)


def _movement(base: Pair, again: Pair | None) -> Tensor | None:
    """How far the gap has moved, or None if the two cannot be compared."""
    if again is None or not again.same_shape or again.left.shape != base.left.shape:
        return None
    return base.pooled((again.gap - base.gap).abs().to(base.gap.dtype))


def _drift(base: Pair, again: Pair | None) -> float:
    repeat = Pair(base.left, again.left) if again else None
    return repeat.error if repeat and repeat.same_shape else float("inf")


def _worst(comparison: Comparison, standing: dict[str, Tensor]) -> tuple[str, tuple[int, ...]]:
    """The largest standing gap in the first output that has one."""
    name = next(name for name, flags in standing.items() if flags.any())
    sizes = comparison.pairs[name].gap.abs() * standing[name]
    return name, tuple(int(index) for index in torch.unravel_index(sizes.argmax(), sizes.shape))


def _quantile(trial: Trial) -> float:
    return random.Random(trial.case.seed).uniform(0.02, 0.98)  # the tails are tried apart
