"""Judging whether finite outputs have finite gradients, and finding the operation that spoils them."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

from compnets._support.tensors import all_finite
from compnets.engine.judge.gradient import (
    INPUT,
    differentiating,
    filled,
    gradients_of,
    linear_loss,
    real_inputs,
)
from compnets.engine.law import (
    Case,
    Judgement,
    Profile,
    Tensors,
    Trial,
)
from compnets.engine.sandbox.calling import as_real
from compnets.engine.sandbox.places import module_paths
from compnets.engine.sandbox.rewriter import Rewriter
from compnets.engine.sandbox.sandbox import ModelRaised, Setting
from compnets.laws.training.origins import Gradients, Origins
from compnets.subjects.domains import Real

# One case in so many has inputs so much larger: enough for an `exp` that `where` discards to overflow.
LOUD_EVERY, GAIN = 4, 64
LOUDER = 4  # a model is taken to be meant for such inputs only if its outputs stay finite so far beyond
EXPLODED = (
    1e30  # a gradient that is so large in float64 has overflowed by growing, and is no fault of a formula
)


class FiniteGradients:
    def __init__(self, profile: Profile) -> None:
        self._profile, self._sandbox = profile, profile.sandbox
        self._unbounded = [leaf.name for leaf, real in profile.signature.of_kind(Real) if real.within is None]

    def prepare(self, case: Case) -> Case:
        return self._scaled(case, GAIN) if self._is_loud(case) else case

    def judge(self, trial: Trial) -> Judgement:
        is_loud, trial = self._is_loud(trial.case), replace(trial, case=self.prepare(trial.case))
        try:
            gradients = self._gradients(trial)
        except ModelRaised:
            if not is_loud:
                raise
            gradients = None
        if gradients is None:
            return Judgement("inapplicable" if is_loud else "not finite")
        wrong = [name for name, each in gradients.items() if not as_real(each).isfinite().all()]
        if not wrong:
            return Judgement("held")
        if (is_loud and not self._works_beyond(trial)) or self._has_exploded(trial):
            return Judgement("inapplicable")
        others = f", as are those of {len(wrong) - 1} more" if wrong[1:] else ""
        return Judgement("violated", message=f"the gradient of {wrong[-1]} is NaN or infinite{others}")

    def explain(self, trial: Trial, judgement: Judgement) -> Judgement:
        origins = Origins(module_paths(self._sandbox.module), _spoils)
        with suppress(ModelRaised):
            self._gradients(replace(trial, case=self.prepare(trial.case)), origins=origins)
        if not origins.found:
            return judgement
        node, place = origins.found[0]
        return replace(
            judgement, message=f"{judgement.message}; it starts in {node}, of {place}", place=place
        )

    def _is_loud(self, case: Case) -> bool:
        return bool(self._unbounded) and not self._profile.signature.given and case.seed % LOUD_EVERY == 0

    def _scaled(self, case: Case, gain: float) -> Case:
        return replace(case, x=case.x | {name: gain * case.x[name] for name in self._unbounded})

    def _works_beyond(self, trial: Trial) -> bool:
        with suppress(ModelRaised):
            return self._gradients(replace(trial, case=self._scaled(trial.case, LOUDER))) is not None
        return False

    def _has_exploded(self, trial: Trial) -> bool:
        if self._sandbox.has_float64:
            with suppress(ModelRaised):
                wide = [as_real(each) for each in (self._gradients(trial, torch.float64) or {}).values()]
                if all(each.isfinite().all() for each in wide):
                    return any(bool((each.abs() > EXPLODED).any()) for each in wide)
        return False

    def _gradients(
        self, trial: Trial, precision: torch.dtype | None = None, origins: Origins | None = None
    ) -> Tensors | None:
        """None if the outputs are not finite."""
        sandbox = self._sandbox

        def backward(values: Tensors) -> Tensors | None:
            with differentiating():
                inputs = real_inputs(self._profile.signature, values)
                with origins or nullcontext():
                    outputs = sandbox.call({name: value.clone() for name, value in values.items()})
                if not all_finite({name: y.detach() for name, y in outputs.items()}):
                    return None
                loss = linear_loss(outputs)
                if origins:
                    origins.watch(loss)
                sources = {INPUT + name: x for name, x in inputs.items()} | sandbox.trainable
                return filled(gradients_of(loss, sources), sources)

        sandbox.load(Setting(trial.weights, trial.mode, precision))
        watcher = Rewriter(precision) if precision else None
        return sandbox.run(backward, sandbox.prepare(trial.case.x), trial.case.seed, watcher)


def _spoils(node: Any, made: Gradients, given: Gradients) -> bool:
    return _are_finite(given) and not _are_finite(made)


def _are_finite(gradients: Gradients) -> bool:
    return all(each is None or bool(as_real(each).isfinite().all()) for each in gradients)
