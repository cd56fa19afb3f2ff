"""Telling a fault from rounding, by measurement.

A fault is reproducible: move every weight and input by a rounding error, and the gap between the two
sides stays what it was. A gap made by rounding comes out anew. So the noise is how much the gap moves
under such jitter, and a fault is a gap well above it. Gaps too small to judge in the model's own
precision are judged in float64, with the model's own casts to narrower floats overridden.
"""

import random
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.bench import Bench, Inapplicable, ModelRaised
from compnets.engine.clause import Clause, Trial
from compnets.engine.comparison import Comparison
from compnets.engine.interceptors import FLOAT32_EPS
from compnets.engine.sides import Arithmetic, compare

MARGIN = 8  # a fault is this many times the noise
FLOAT64_FLOOR = 1e-11  # relative gaps below this count as equal
_UNRESOLVED = 1e-3  # a relative gap above this that is no provable fault is not agreement either
_REORDERING = 16  # in units of the precision
_TF32_EPS = 2.0**-10
_TAILS = (0.001, 0.999)  # frozen draws sit here too, so that a branch taken rarely is taken
_LOOKS = 3  # frozen runs after which a model that drew only dropout masks is taken to draw no more


@dataclass(frozen=True)
class Finding:
    status: Literal["held", "violated", "lossy", "unresolved", "not finite", "inapplicable"]
    comparison: Comparison | None = None
    position: tuple[int, ...] | None = None
    noise: float = 0.0  # beside a violation; for a trial that held, the gap that was put down to rounding
    precision: str = ""
    arithmetic: Arithmetic = Arithmetic()  # noqa: RUF009 (frozen)


class Judge:
    def __init__(self, bench: Bench, clause: Clause) -> None:
        self._bench = bench
        self._clause = clause
        self._eps = max(torch.finfo(bench.dtype).eps, FLOAT32_EPS)
        self._casts_inside = False
        self._quantile_matters = False
        self._frozen_runs = 0
        self._trials = 0
        self._work = 0.0
        self.float64_failed = False

    @property
    def work_per_trial(self) -> float:
        """How many plain comparisons a trial has cost on average."""
        return self._work / max(self._trials, 1)

    def __call__(self, trial: Trial, *, hasty: bool = False) -> Finding:
        """Judge one trial. A hasty judgement measures less noise, and must be confirmed before it accuses."""
        jitters = 2 if hasty else 6 if self._bench.large else 16
        self._trials += 1
        try:
            return self._judge(trial, jitters)
        except Inapplicable:
            return Finding("inapplicable")

    def _judge(self, trial: Trial, jitters: int) -> Finding:
        seeded = self._compare(trial, Arithmetic())
        if self._clause.literal and seeded.finite and seeded.same_shape and not seeded.identical:
            return self._at_face_value(seeded)
        strict = self._clause.exact or not seeded.same_shape
        suspect = not seeded.identical and (seeded.drew_noise or strict or seeded.exceeds(self._eps**0.5))
        unexplored = seeded.drew_noise and (self._quantile_matters or self._frozen_runs < _LOOKS)
        if not seeded.finite or not (suspect or unexplored):
            return self._weigh(trial, Arithmetic(), seeded, jitters)
        findings = []
        for quantile in (_quantile(trial), *_TAILS):
            frozen = self._compare(trial, Arithmetic(quantile=quantile))
            self._frozen_runs += frozen.drew_noise
            self._quantile_matters |= frozen.used_quantile
            findings.append(
                self._weigh(
                    trial, Arithmetic(quantile=quantile if frozen.drew_noise else None), frozen, jitters
                )
            )
            if findings[-1].status == "violated":
                return findings[-1]
            if not frozen.used_quantile:
                break
        return findings[0] if suspect else self._weigh(trial, Arithmetic(), seeded, jitters)

    def _at_face_value(self, own: Comparison) -> Finding:
        """Only kernels that sum in another order are excused."""
        beyond = own.beyond(_REORDERING * self._eps)
        if not beyond.any():
            return Finding("held", own, noise=own.error)
        return Finding("violated", own, _largest(own.gap.abs() * beyond), precision=self._bench.precision)

    def _weigh(self, trial: Trial, arithmetic: Arithmetic, own: Comparison, jitters: int) -> Finding:
        if not own.finite:
            return Finding("not finite", own)
        if not own.same_shape:
            return Finding("violated", own, precision=self._bench.precision)
        if not own.left.numel():
            return Finding("inapplicable")
        if own.identical:
            return Finding("held", own)
        if not own.noise_aligned:
            return Finding("unresolved", own)
        if self._clause.exact:
            return self._violation(trial, arithmetic, own, 0.0, 0) or Finding("unresolved", own)

        if self._clause.floor and not own.exceeds(self._clause.floor):
            return Finding("held", own, noise=own.error)

        # A gross gap is tried in the model's own precision first: a back end may be wrong in that alone.
        eps = max(self._eps, own.coarsest_eps, _TF32_EPS if self._bench.device.type == "cuda" else 0.0)
        if found := self._violation(
            trial, replace(arithmetic, jitter=max(eps, 32 * FLOAT32_EPS)), own, eps**0.5, jitters
        ):
            return found
        fine, best = self._in_float64(trial, arithmetic) or (arithmetic, own)
        floor = max(FLOAT64_FLOOR if fine.wide else 8 * eps, self._clause.floor)
        if found := self._violation(trial, replace(fine, jitter=4 * FLOAT32_EPS), best, floor, jitters):
            return found
        if best.exceeds(max(_UNRESOLVED, floor)):
            return Finding("unresolved", own)
        # Rounding that one side alone suffers, as in a state kept in bfloat16, can grow past all excuse.
        steady = replace(arithmetic, jitter=32 * FLOAT32_EPS)
        if own.coarsest_eps > self._eps and self._violation(trial, steady, own, eps**0.5, jitters):
            return Finding("lossy", own)
        return Finding("held", own, noise=own.error)

    def _in_float64(self, trial: Trial, own: Arithmetic) -> tuple[Arithmetic, Comparison] | None:
        """Plain float64 where that settles it, since rewriting every operation is slow."""
        found, rewritten = None, own.quantile or _quantile(trial)
        for quantile in (rewritten,) if own.quantile or self._casts_inside else (None, rewritten):
            arithmetic = Arithmetic(wide=True, quantile=quantile)
            try:
                wide = self._compare(trial, arithmetic)
            except CompnetsError:
                continue
            if not (wide.finite and wide.same_shape):
                continue
            found = arithmetic, wide
            if not wide.exceeds(FLOAT64_FLOOR):
                self._casts_inside |= bool(quantile and not own.quantile)
                break
        self.float64_failed |= found is None and not trial.warm_up
        return found

    def _violation(
        self, trial: Trial, arithmetic: Arithmetic, base: Comparison, floor: float, jitters: int
    ) -> Finding | None:
        if not base.exceeds(floor):
            return None
        standing, size = base.beyond(floor), base.gap.abs()
        noise = torch.zeros_like(size)
        for index in range(jitters):
            try:
                again = self._compare(trial, replace(arithmetic, jitter_seed=trial.seed + index))
            except ModelRaised:
                return None
            if again.left.shape != base.left.shape or not (again.same_shape and again.finite):
                return None
            noise = torch.maximum(noise, _pooled((again.gap - base.gap).abs()))
            standing &= size > MARGIN * noise
            if not standing.any():
                return None
        # State that the bench cannot reset also makes a steady gap, between two runs of one input.
        drift = self._drift(trial, replace(arithmetic, jitter=0.0), base)
        standing &= size > MARGIN * drift
        if not standing.any():
            return None
        position = _largest(size * standing)
        return Finding(
            "violated",
            base,
            position,
            max(float(noise[position]), drift),
            "float64" if arithmetic.wide else self._bench.precision,
            replace(arithmetic, jitter=0.0),
        )

    def _drift(self, trial: Trial, arithmetic: Arithmetic, base: Comparison) -> float:
        again = self._compare(trial, arithmetic)
        repeat = replace(base, right=again.left)
        return repeat.error if repeat.same_shape else float("inf")

    def _compare(self, trial: Trial, arithmetic: Arithmetic) -> Comparison:
        self._work += 2 if arithmetic.quantile else 1
        return compare(self._bench, self._clause, trial, arithmetic)


def _largest(values: Tensor) -> tuple[int, ...]:
    return tuple(int(i) for i in torch.unravel_index(values.argmax(), values.shape))


def _pooled(noise: Tensor) -> Tensor:
    """The most noise at or before each position, so that chaos late in a sequence hides no early fault."""
    if noise.ndim < 2:
        return noise.max().expand_as(noise)
    by_position = noise.amax([axis for axis in range(noise.ndim) if axis != 1], keepdim=True)
    return by_position.cummax(1).values.expand_as(noise)


def _quantile(trial: Trial) -> float:
    return random.Random(trial.seed).uniform(0.02, 0.98)
