"""Training can reach every trainable tensor."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets._support.modules import covers, unknown_path
from compnets._support.tensors import all_finite, typical
from compnets._support.wording import some_of
from compnets.engine.judge.gradient import differentiating, gradients_of
from compnets.engine.judge.judge import FINE_JITTER
from compnets.engine.law import (
    Case,
    Clause,
    Inapplicable,
    Judgement,
    Law,
    Mode,
    Modes,
    Profile,
    Trial,
    Trials,
    Verdict,
    existence,
)
from compnets.engine.sandbox.places import definition_of
from compnets.engine.sandbox.rewriter import FLOAT32_EPS, Rewriter, widened
from compnets.engine.sandbox.sandbox import ModelRaised, Setting
from compnets.engine.sandbox.weights import Weights, normal_like, unit
from compnets.engine.search.coverage import CONSTANT, responds
from compnets.subjects.display import show_input

# A real gradient is many times its noise. A weak one needs the wider margin: what is left when two terms
# all but cancel, as in p / (p + 1e-6), is weak and noisy. A branch that is only small is weak and exact.
MARGIN, WEAK, WEAK_MARGIN = 30, 1e-3, 1000
RATES = (0.03, 0.3, 1.0)  # in units of each tensor; large steps move a router far enough to try every expert
STEPS, LARGE_MODELS_STEPS, LEAST_STEPS = 12, 6, 4  # at each rate; a chain of zero layers wakes one a step
SWEEP_SECONDS = 0.5
RESCALED = 1.37  # a loss times this rounds differently all through the backward pass


class Live(Law):
    """From the real initialisation, each trainable tensor gets a gradient above rounding within a few steps.

    The loss is a random linear function of the output, so a gradient is zero only if it is zero for
    every loss. `ignore` holds patterns such as `"*.key.bias"`, for what is dead by design.

    >>> import compnets, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    >>> subject = compnets.Subject(model, example=torch.randn(8, 4))
    >>> compnets.check(subject, [compnets.Live()]).results[0].counterexample.dead
    ['0.bias']
    """

    name = "live"
    _usual_modes = ("train",)

    def __init__(self, *, ignore: Sequence[str] = (), modes: Modes = None) -> None:
        super().__init__(modes=modes)
        self._ignore = [ignore] if isinstance(ignore, str) else list(ignore)

    def _clauses(self, profile: Profile) -> list[Clause]:
        statement = "d loss / d w is above rounding at some step of training, for every trainable w"
        return [
            existence(
                profile,
                self.name if mode == "train" else mode,
                statement,
                partial(self._find, profile, mode),
                (mode,),
            )
            for mode in self._modes
        ]

    def _find(self, profile: Profile, mode: Mode, trials: Trials) -> Verdict:
        initial = profile.sandbox.initial
        self._note_unused_patterns(profile)
        names = [name for name, value in initial.items() if value.numel() and not self._ignores(name)]
        if ignored := [name for name in initial if self._ignores(name)]:
            profile.leave_out(f"{some_of(ignored)}, which `ignore` exempts")
        if not names:
            return Verdict("inconclusive", "the model has no trainable tensor to check")
        training = _Training(profile, trials, names, mode)
        training.run(profile.options.effort)
        steps = len(trials.used)
        searched = trials.searched() | {
            "steps": steps,
            "tensors": len(names),
            "weights": ["initial", "trained"] if steps > 1 else ["initial"],
        }
        if training.fault:
            return Verdict("inconclusive", training.fault, searched=searched)
        if training.dead:
            return replace(trials.accusation(mode, _judgement(profile, training.dead)), searched=searched)
        if not training.responded:
            return Verdict("inconclusive", CONSTANT, searched=searched)
        return Verdict("passed", searched=searched)

    def _note_unused_patterns(self, profile: Profile) -> None:
        """It is no error, since one list may serve several models."""
        module = profile.sandbox.module
        tensors = [name for name, _ in module.named_parameters(remove_duplicate=False)]
        paths = [*tensors, *(name for name, _ in module.named_modules() if name)]
        for pattern in self._ignore:
            if not any(covers(pattern, name) for name in tensors):
                profile.notes.append(f"a pattern exempts nothing: {unknown_path(pattern, paths)}")

    def _ignores(self, name: str) -> bool:
        return any(covers(pattern, name) for pattern in self._ignore)


@dataclass(frozen=True)
class _Reading:
    """A gradient's size and the noise beside it, as the change of output that they stand for."""

    size: float = 0.0
    noise: float = 0.0


class _Training:
    def __init__(self, profile: Profile, trials: Trials, names: list[str], mode: Mode) -> None:
        self._mode = mode
        self._signature, self._sandbox, self._trials = profile.signature, profile.sandbox, trials
        self._casts_inside = False
        self._headings: dict[
            str, Tensor
        ] = {}  # the way in which each tensor that started at zero has left it
        self.dead = dict.fromkeys(names, _Reading())
        self.responded = False
        self.fault = ""

    @property
    def _is_settled(self) -> bool:
        return bool(self.fault) or (self.responded and not self.dead)

    def run(self, effort: float) -> None:
        large = self._sandbox.large
        steps = max(LEAST_STEPS, round((LARGE_MODELS_STEPS if large else STEPS) * effort))
        for rate in RATES[:-1] if large else RATES:
            batches = list(islice(self._trials.varied(self._mode), steps))
            # A gate that opens in one direction only must get its chance, so each loss is also negated.
            for sign in (1, -1):
                is_first = (rate, sign) == (RATES[0], 1)
                # A tensor may serve one rare token.
                sweep = self._trials.token_sweep(self._mode, SWEEP_SECONDS * effort) if is_first else ()
                self._train(chain(batches, sweep), sign, rate)
                if self._is_settled:
                    return

    def _train(self, batches: Iterable[Trial], sign: int, rate: float) -> None:
        initial = {
            n: value.to(widened(value.dtype, torch.float32)) for n, value in self._sandbox.initial.items()
        }
        state = initial
        self._headings = {name: value for name, value in initial.items() if not value.any()}
        for trial in batches:
            # Our steps may leave the range where a sound model is defined. Then training starts again.
            for start in (state,) if state is initial else (state, initial):
                try:
                    state = self._step(start, trial, sign, rate)
                except Inapplicable:
                    pass
                except (FloatingPointError, ModelRaised) as error:
                    if start is not initial:
                        continue
                    if isinstance(error, ModelRaised):
                        raise
                    self.fault = (
                        f"{error} at the initial weights, on {show_input(self._signature, trial.case.x)}"
                    )
                break
            if self._is_settled:
                return

    def _step(self, state: dict[str, Tensor], trial: Trial, sign: int, rate: float) -> dict[str, Tensor]:
        sandbox = self._sandbox
        gradients = self._gradients(state, trial.case, sign)
        weights = {name: state[name] for name in sandbox.initial}
        after = sandbox.state() | weights
        if any(bool(gradients[name].any()) for name in self.dead if name in gradients):
            again = self._gradients(state, trial.case, sign * RESCALED, FINE_JITTER)
            self._strike_off(gradients, again, state)
        self._trials.count(trial)
        if not self.responded:
            self.responded = responds(sandbox, replace(trial, weights=Weights(saved=tuple(weights.items()))))
        # A normalised step, as Adam's first is. Noise takes no step: it would bring the dead to life.
        steps = {name: gradients[name].sgn() for name in gradients if name not in self.dead}
        for name in steps.keys() & self._headings.keys():
            # A real loss keeps opening a gate. Ours changes with each step, and would shut it again.
            known = self._headings[name]
            steps[name] = self._headings[name] = known.where(known != 0, steps[name])
        return after | {n: state[n] - rate * unit(sandbox.initial[n]) * step for n, step in steps.items()}

    def _strike_off(
        self, gradients: dict[str, Tensor], again: dict[str, Tensor], state: dict[str, Tensor]
    ) -> None:
        """Take the tensors with a real gradient off the dead list."""
        for name in [name for name in self.dead if name in gradients and name in again]:
            scale = unit(state[name])
            size = scale * _norm(gradients[name])
            noise = scale * _norm(again[name] / RESCALED - gradients[name])
            margin = MARGIN if size > WEAK else WEAK_MARGIN
            if size > max(margin * noise, FLOAT32_EPS):
                del self.dead[name]
            elif size > self.dead[name].size:
                self.dead[name] = _Reading(size, max(noise, FLOAT32_EPS))

    def _gradients(
        self, state: dict[str, Tensor], case: Case, factor: float, jitter: float = 0.0
    ) -> dict[str, Tensor]:
        """Of each tensor that has one, for a loss that is scaled to the size of the outputs."""
        sandbox = self._sandbox
        sandbox.load(
            Setting(mode=self._mode, precision=torch.float32, jitter=jitter, jitter_seed=case.seed), state
        )
        try:
            watcher = Rewriter(torch.float32) if self._casts_inside else None
            with_gradients = differentiating() if self._mode == "eval" else torch.enable_grad()
            outputs = sandbox.run(with_gradients(sandbox.call), sandbox.prepare(case.x), case.seed, watcher)
        except ModelRaised:
            if self._casts_inside or torch.finfo(sandbox.dtype).bits >= torch.finfo(torch.float32).bits:
                raise
            self._casts_inside = True
            return self._gradients(state, case, factor, jitter)
        if not all_finite(outputs):
            raise FloatingPointError("the output is NaN or infinite")
        real = [y for y in outputs.values() if y.is_floating_point()]
        if not real:
            raise CompnetsError("live does not apply: it needs a real-valued output to differentiate")
        if not any(y.numel() for y in real):
            raise Inapplicable("the output is empty")
        # Each output counts alike, whatever its units and its size.
        generator, loss = torch.Generator().manual_seed(case.seed), torch.zeros((), device=real[0].device)
        for y in filter(torch.numel, real):
            direction = normal_like(y.detach(), generator) / ((typical(y) or 1.0) * math.sqrt(y.numel()))
            loss = loss + (y.where(y.isfinite(), 0.0) * direction).sum()
        try:
            with sandbox.guarded(case.x):
                gradients = gradients_of(factor * loss, sandbox.trainable)
        except ModelRaised as error:
            raise ModelRaised(f"in the backward pass, {error}") from error
        found = {name: each.to_dense() for name, each in gradients.items() if each is not None}
        if broken := [name for name, gradient in found.items() if not math.isfinite(_norm(gradient))]:
            raise FloatingPointError(f"the gradient of {broken[0]} is NaN or infinite")
        return found


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))


def _judgement(profile: Profile, dead: dict[str, _Reading]) -> Judgement:
    loudest = max(dead.values(), key=lambda reading: reading.size)
    message = "no gradient of these tensors rose above rounding, on any input"
    if any(name.endswith("bias") for name in dead):
        message += (
            ". A bias that a softmax or a norm layer cancels is dead but harmless: "
            "remove it, or exempt it with Live(ignore=[...])"
        )
    return Judgement(
        "violated",
        precision="float32",
        message=message,
        place=definition_of(profile.sandbox.module, next(iter(dead)).rpartition(".")[0]),
        fields={"error": loudest.size, "noise": loudest.noise, "dead": list(dead)},
    )
