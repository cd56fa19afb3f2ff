"""Telling a fault from rounding, by measurement.

A fault is reproducible: move every weight and input by a rounding error, and the gap between the two
sides stays what it was. A gap made by rounding comes out anew. So the noise is how much the gap moves
under such jitter, and a fault is a gap well above it. Gaps too small to judge in the model's own
precision are judged in float64, with the model's own casts to narrower floats overridden.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from compnets._errors import USER_FAULTS, CompnetsError, describe
from compnets._randomness import seed_everything, stream_positions
from compnets.laws._engine.bench import Bench, Inapplicable, ModelRaised, Setting
from compnets.laws._engine.clause import Clause, Example, Trial
from compnets.laws._engine.comparison import Comparison
from compnets.laws._engine.interceptors import FLOAT32_EPS, Rewriter

MARGIN = 8  # a fault is this many times the noise
FLOAT64_FLOOR = 1e-11  # relative gaps below this count as equal
_UNRESOLVED = 1e-3  # a relative gap above this that is no provable fault is not agreement either
_TF32_EPS = 2.0**-10


@dataclass(frozen=True)
class Finding:
    status: Literal["held", "violated", "unresolved", "not finite", "inapplicable"]
    comparison: Comparison | None = None
    position: tuple[int, ...] | None = None
    noise: float = 0.0  # beside a violation; for a trial that held, the gap that was put down to rounding
    precision: str = ""


@dataclass(frozen=True)
class _Arithmetic:
    wide: bool = False
    rewritten: bool = False
    jitter: float = 0.0
    jitter_seed: int = 0


class Judge:
    def __init__(self, bench: Bench, clause: Clause) -> None:
        self._bench = bench
        self._clause = clause
        self._casts_inside = False
        self._coarsest_eps = 0.0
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
        arithmetic = _Arithmetic()
        own = self._compare(trial, arithmetic)
        eps = max(torch.finfo(self._bench.dtype).eps, FLOAT32_EPS)
        strict = self._clause.exact or not own.same_shape
        if own.finite and not own.identical and (own.drew_noise or strict or own.exceeds(eps**0.5)):
            arithmetic = _Arithmetic(rewritten=True)
            drew_noise, own = own.drew_noise, self._compare(trial, arithmetic)
            arithmetic = _Arithmetic(rewritten=drew_noise or own.drew_noise)
            eps = max(eps, self._coarsest_eps, _TF32_EPS if self._bench.device.type == "cuda" else 0.0)

        if not own.finite:
            return Finding("not finite", own)
        if not own.same_shape:
            return Finding("violated", own, precision=self._precision(arithmetic))
        if not own.left.numel():
            return Finding("inapplicable")
        if own.identical:
            return Finding("held", own)
        if not own.noise_aligned:
            return Finding("unresolved", own)
        if self._clause.exact:
            return self._violation(trial, arithmetic, own, 0.0, 0) or Finding("unresolved", own)

        # A gross gap is tried in the model's own precision first: a back end may be wrong in that alone.
        coarse = replace(arithmetic, jitter=max(eps, 32 * FLOAT32_EPS))
        if found := self._violation(trial, coarse, own, eps**0.5, jitters):
            return found
        fine, best = self._in_float64(trial, arithmetic) or (arithmetic, own)
        floor = FLOAT64_FLOOR if fine.wide else 8 * eps
        if found := self._violation(trial, replace(fine, jitter=4 * FLOAT32_EPS), best, floor, jitters):
            return found
        if best.exceeds(max(_UNRESOLVED, floor)):
            return Finding("unresolved", own)
        return Finding("held", own, noise=own.error)

    def _in_float64(self, trial: Trial, own: _Arithmetic) -> tuple[_Arithmetic, Comparison] | None:
        """Plain float64 where that settles it, since rewriting every operation is slow."""
        found = None
        for rewritten in (True,) if own.rewritten or self._casts_inside else (False, True):
            arithmetic = _Arithmetic(wide=True, rewritten=rewritten)
            try:
                wide = self._compare(trial, arithmetic)
            except CompnetsError:
                continue
            if not (wide.finite and wide.same_shape):
                continue
            found = arithmetic, wide
            if not wide.exceeds(FLOAT64_FLOOR):
                self._casts_inside |= rewritten and not own.rewritten
                break
        self.float64_failed |= found is None
        return found

    def _violation(
        self, trial: Trial, arithmetic: _Arithmetic, base: Comparison, floor: float, jitters: int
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
        position = tuple(int(i) for i in torch.unravel_index((size * standing).argmax(), size.shape))
        return Finding(
            "violated", base, position, max(float(noise[position]), drift), self._precision(arithmetic)
        )

    def _drift(self, trial: Trial, arithmetic: _Arithmetic, base: Comparison) -> float:
        again = self._compare(trial, arithmetic)
        repeat = replace(base, right=again.left)
        return repeat.error if repeat.same_shape else float("inf")

    def _compare(self, trial: Trial, arithmetic: _Arithmetic) -> Comparison:
        bench, precision = self._bench, torch.float64 if arithmetic.wide else None
        bench.load(Setting(trial.weights, trial.mode, precision, arithmetic.jitter, arithmetic.jitter_seed))
        rewriter = Rewriter(precision, _quantile(trial.seed)) if arithmetic.rewritten else None
        self._work += 2 if rewriter else 1
        calls: list[tuple[Tensor, Tensor]] = []
        streams: list[object] = []

        def model(x: Tensor, via: Callable[[Tensor], Tensor] | None = None) -> Tensor:
            y = bench.forward(x, trial.seed, rewriter, via).detach()
            calls.append((x, y))
            streams.append(stream_positions())
            return y

        seed_everything(trial.seed)
        untouched = stream_positions()
        x, other = (bench.prepare(t).clone() for t in (trial.example.x, trial.example.other))
        try:
            sides = self._clause.sides(model, Example(x, other, trial.example.cut))
        except (CompnetsError, Inapplicable):
            raise
        except USER_FAULTS as error:
            raise CompnetsError(
                f"the law raised on an input of shape {list(x.shape)}: {describe(error)}"
            ) from error
        if not (
            isinstance(sides, tuple | list) and len(sides) == 2 and all(isinstance(s, Tensor) for s in sides)
        ):
            raise CompnetsError("a law must return two tensors, the sides of its equation")
        if not calls:
            raise Inapplicable("the law never ran the model")
        if rewriter:
            self._coarsest_eps = rewriter.coarsest_eps
        left, right = (torch.view_as_real(s.resolve_conj()) if s.is_complex() else s for s in sides)
        drew_noise = any(stream != untouched for stream in streams)
        return Comparison(left, right, calls, drew_noise, all(stream == streams[0] for stream in streams))

    def _precision(self, arithmetic: _Arithmetic) -> str:
        return "float64" if arithmetic.wide else self._bench.precision


def _pooled(noise: Tensor) -> Tensor:
    """The most noise at or before each position, so that chaos late in a sequence hides no early fault."""
    if noise.ndim < 2:
        return noise.max().expand_as(noise)
    by_position = noise.amax([axis for axis in range(noise.ndim) if axis != 1], keepdim=True)
    return by_position.cummax(1).values.expand_as(noise)


def _quantile(seed: int) -> float:
    """Where frozen draws sit. Often in a tail, so that branches taken rarely are taken."""
    rng = random.Random(seed)
    return rng.choice((0.002, 0.998, *(rng.uniform(0.02, 0.98) for _ in range(3))))
