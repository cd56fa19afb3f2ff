"""Training can reach every trainable tensor."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets._support.tensors import typical
from compnets.engine.bench import Inapplicable, ModelRaised, Setting
from compnets.engine.clause import Example, Trial
from compnets.engine.comparison import is_finite
from compnets.engine.coverage import CONSTANT, responds
from compnets.engine.interceptors import FLOAT32_EPS, Rewriter, widened
from compnets.engine.law import HOLDS_NOW, Evidence, Law, Search, Verdict
from compnets.engine.result import Counterexample
from compnets.engine.survey import Survey
from compnets.engine.weights import Weights, normal_like, unit
from compnets.report.laws import show_input

_EQUATION = "d loss / d w is above rounding at some step of training, for every trainable w"
# A real gradient is many times its noise. A weak one needs the wider margin: what is left when two terms
# all but cancel, as in p / (p + 1e-6), is weak and noisy. A branch that is only small is weak and exact.
_MARGIN, _WEAK, _WEAK_MARGIN = 30, 1e-3, 1000
# Step sizes, in units of each tensor. Large ones move a router far enough to try every expert.
_RATES = (0.03, 0.3, 1.0)
_SHAPES = ((4, 9), (3, 33), (8, 5), (2, 130), (16, 17), (1, 2**20), (5, 64), (2, 2), (32, 8), (3, 19))


class Live(Law):
    """From the real initialisation, each trainable tensor gets a gradient above rounding within a few steps.

    The loss is a random linear function of the output, so a gradient is zero only if it is zero for
    every loss. `ignore` holds patterns such as `"*.key.bias"` for tensors that are dead by design.
    """

    name = "live"

    def __init__(self, *, ignore: Sequence[str] = ()) -> None:
        self._ignore = [ignore] if isinstance(ignore, str) else list(ignore)

    def _options(self) -> dict[str, Any]:
        return {"ignore": self._ignore}

    def _replay(self, survey: Survey, search: Search, evidence: Evidence) -> Verdict:
        # The initialisation is what is on trial, so the model trains again from its own.
        verdict = self._search(survey, search)
        return replace(verdict, message=HOLDS_NOW) if verdict.outcome == "passed" else verdict

    def _search(self, survey: Survey, search: Search) -> Verdict:
        bench = survey.bench
        names = [name for name, value in bench.initial.items() if value.numel() and not self._ignores(name)]
        if not names:
            return Verdict("inconclusive", "the model has no trainable tensor to check")
        training = _Training(survey, search, names)
        training.run()
        searched = training.searched()
        if training.fault:
            return Verdict("inconclusive", training.fault, searched=searched)
        if training.dead:
            return replace(_accusation(survey, training), searched=searched)
        if not training.responded:
            return Verdict("inconclusive", CONSTANT, searched=searched)
        return Verdict("passed", searched=searched)

    def _ignores(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self._ignore)


@dataclass(frozen=True)
class _Reading:
    """A gradient's size and the noise beside it, as the change of output that they stand for."""

    size: float = 0.0
    noise: float = 0.0


class _Training:
    def __init__(self, survey: Survey, search: Search, names: list[str]) -> None:
        self._survey = survey
        self._bench = survey.bench
        self._search = search
        self._total = len(names)
        self._shapes: list[tuple[int, int]] = []
        self._casts_inside = False
        self.dead = dict.fromkeys(names, _Reading())
        self.responded = False
        self.fault = ""

    def run(self) -> None:
        rng = random.Random(self._search.seed)
        steps = max(4, round((6 if self._bench.large else 12) * self._search.effort))
        # A gate that opens in one direction only must get its chance, so each loss is also negated.
        for rate in _RATES[: 2 if self._bench.large else None]:
            seed = rng.randrange(2**31)
            for sign in (1, -1):
                first = (rate, sign) == (_RATES[0], 1)
                self._train(self._batches(seed, steps, sweeps=first), seed, sign, rate)
                if self.fault or (not self.dead and self.responded):
                    return

    def searched(self) -> dict[str, Any]:
        return {
            "steps": len(self._shapes),
            "tensors": self._total,
            "lengths": sorted({length for _, length in self._shapes}),
            "batch_sizes": sorted({batch for batch, _ in self._shapes}),
            "modes": ["train"],
            "weights": ["initial", "trained"] if len(self._shapes) > 1 else ["initial"],
        }

    def _batches(self, seed: int, steps: int, *, sweeps: bool) -> Iterator[tuple[Tensor, Tensor]]:
        survey, inputs = self._survey, self._bench.subject.inputs
        for step in range(steps):
            batch, wanted = _SHAPES[step % len(_SHAPES)]
            length = survey.length_from(wanted)
            yield inputs.draw(min(batch, survey.largest_batch), length, seed + step, "plain")
        if sweeps and inputs.kind == "tokens":  # a tensor may serve one rare token
            length, batch = survey.length_from(4), survey.largest_batch
            affordable = max(1, int(0.5 * self._search.effort / survey.seconds(batch, length)))
            for start in range(0, inputs.size, batch)[:affordable]:
                yield inputs.draw(batch, length, start, "sweep")

    def _train(self, batches: Iterator[tuple[Tensor, Tensor]], seed: int, sign: int, rate: float) -> None:
        initial = {
            n: value.to(widened(value.dtype, torch.float32)) for n, value in self._bench.initial.items()
        }
        state = initial
        for step, (x, other) in enumerate(batches):
            # Our steps may leave the range where a sound model is defined. Then training starts again.
            for start in (state,) if state is initial else (state, initial):
                try:
                    state = self._step(start, Example(x, other, 1), seed + step, sign, rate)
                except Inapplicable:
                    pass
                except (FloatingPointError, ModelRaised) as error:
                    if start is not initial:
                        continue
                    if isinstance(error, ModelRaised):
                        raise
                    self.fault = f"{error} at the initial weights, on {show_input(x)}"
                break
            if self.fault or (not self.dead and self.responded):
                return

    def _step(
        self, state: dict[str, Tensor], example: Example, seed: int, sign: int, rate: float
    ) -> dict[str, Tensor]:
        bench = self._bench
        gradients, output_size = self._gradients(state, example.x, seed, sign)
        weights = {name: state[name] for name in bench.initial}
        after = bench.state() | weights
        real = self._judge(gradients, output_size, state, example.x, seed, sign)
        self._shapes.append((example.batch, example.length))
        if not self.responded:
            self.responded = responds(
                bench, Trial(example, "train", Weights(saved=tuple(weights.items())), seed)
            )
        # A normalised step, as Adam's first is. Noise takes no step: it would bring the dead to life.
        return after | {n: state[n] - rate * unit(bench.initial[n]) * gradients[n].sgn() for n in real}

    def _judge(
        self,
        gradients: dict[str, Tensor],
        output_size: float,
        state: dict[str, Tensor],
        x: Tensor,
        seed: int,
        sign: int,
    ) -> list[str]:
        """Strike the tensors with a real gradient off the dead list, and name all that may take a step."""
        if any(bool(gradients[name].any()) for name in self.dead if name in gradients):
            # Scaling the loss makes the backward pass round differently too.
            again, _ = self._gradients(state, x, seed, sign * 1.37, jitter=4 * FLOAT32_EPS)
            for name in [name for name in self.dead if name in gradients and name in again]:
                scale = unit(state[name]) / output_size
                size = scale * _norm(gradients[name])
                noise = scale * _norm(again[name] / 1.37 - gradients[name])
                if size > max((_MARGIN if size > _WEAK else _WEAK_MARGIN) * noise, FLOAT32_EPS):
                    del self.dead[name]
                elif size > self.dead[name].size:
                    self.dead[name] = _Reading(size, max(noise, FLOAT32_EPS))
        return [name for name in gradients if name not in self.dead]

    def _gradients(
        self, state: dict[str, Tensor], x: Tensor, seed: int, factor: float, jitter: float = 0.0
    ) -> tuple[dict[str, Tensor], float]:
        """The gradient of each tensor that has one, and the norm of a typical output of this size."""
        bench = self._bench
        bench.load(Setting(mode="train", precision=torch.float32, jitter=jitter, jitter_seed=seed), state)
        try:
            y = bench.forward(
                bench.prepare(x), seed, Rewriter(torch.float32, None) if self._casts_inside else None
            )
        except ModelRaised:
            if self._casts_inside or torch.finfo(bench.dtype).bits >= 32:
                raise
            self._casts_inside = True
            return self._gradients(state, x, seed, factor, jitter)
        if not is_finite(y):
            raise FloatingPointError("the output is NaN or infinite")
        if not y.numel():
            raise Inapplicable("the output is empty")
        if not y.is_floating_point():
            raise CompnetsError(
                f"live needs a real-valued output to differentiate, and this one is {y.dtype}"
            )
        output_size = (typical(y) or 1.0) * math.sqrt(y.numel())
        if not y.requires_grad:
            return {}, output_size
        direction = normal_like(y.detach(), torch.Generator().manual_seed(seed)) * y.isfinite()
        try:
            y.backward(factor * direction)
            found = {name: p.grad.to_dense() for name, p in bench.trainable.items() if p.grad is not None}
        except USER_FAULTS as error:
            raise ModelRaised(f"the backward pass raised {describe(error)}") from error
        finally:
            for parameter in bench.module.parameters():
                parameter.grad = None
        if broken := [name for name, gradient in found.items() if not math.isfinite(_norm(gradient))]:
            raise FloatingPointError(f"the gradient of {broken[0]} is NaN or infinite")
        return found, output_size


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))


def _accusation(survey: Survey, training: _Training) -> Verdict:
    loudest = max(training.dead.values(), key=lambda reading: reading.size)
    lengths = survey.lengths
    x = torch.zeros_like(survey.bench.subject.inputs.draw(1, lengths[0], seed=0)[0])
    message = "no gradient of these tensors rose above rounding, on any input"
    if any(name.endswith("bias") for name in training.dead):
        message += (
            ". A bias that a softmax or a norm layer cancels is dead but harmless: "
            "remove it, or exempt it with Live(ignore=[...])"
        )
    found = Counterexample(
        "live",
        _EQUATION,
        lengths[0],
        1,
        "train",
        "initial",
        "float32",
        loudest.size,
        loudest.noise,
        [show_input(x)],
        dead=list(training.dead),
    )
    return Verdict("falsified", message, found, Evidence({"x": x}, {"part": "live", "dead": found.dead}))
