"""A model that is saved and loaded is the same model."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets._support.randomness import derive, seeded
from compnets._support.tensors import all_finite
from compnets.engine.judge.gradient import differentiating, filled, gradients_of, linear_loss
from compnets.engine.judge.judge import Judge
from compnets.engine.judge.judgement import Arithmetic
from compnets.engine.judge.sides import load_trial
from compnets.engine.law import (
    STRENGTHS,
    Clause,
    Equation,
    Judgement,
    Law,
    Mode,
    Modes,
    Predicate,
    Profile,
    Remarks,
    Scope,
    SecondModel,
    Tensors,
    Tolerance,
    Trial,
)
from compnets.engine.sandbox.places import definition_of
from compnets.laws.shipping.counterparts import KERNEL_FLOOR, Counterpart, Counterparts
from compnets.laws.shipping.exporting import usual_input
from compnets.laws.shipping.lost_state import lost_attributes
from compnets.subjects.modules import build, is_factory_of

EFFORT = 0.15  # what is lost shows on nearly any input
TRAINING_STEPS = 3  # a first one that initialises, and enough after it for a running average to move
STEP_SIZE = 0.01  # of each tensor's own size
_HINT = "Register it as a buffer or a submodule, or save it in get_extra_state()"


class RoundTrip(Law):
    """A model that is built afresh under another seed, and given this one's state dictionary, equals it.

    That is checked as built, and after a few steps of training. It needs a subject whose model is a class or
    a factory, or else a `factory` of its own.

    >>> import compnets, torch
    >>> class Shuffle(torch.nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.order = torch.randperm(8)
    ...     def forward(self, x):
    ...         return x[:, self.order]
    >>> report = compnets.check(compnets.Subject(Shuffle, example=torch.randn(3, 8)), [compnets.RoundTrip()])
    >>> report.results[0].message.partition(". ")[0]
    'the state dictionary does not carry order'
    """

    name = "round-trip"

    def __init__(self, factory: Callable[[], nn.Module] | None = None, *, modes: Modes = None) -> None:
        super().__init__(modes=modes)
        if factory is not None and (isinstance(factory, nn.Module) or not callable(factory)):
            raise CompnetsError(
                f"RoundTrip takes a function that builds the model, not {type(factory).__name__}"
            )
        self._factory = factory

    def _clauses(self, profile: Profile) -> list[Clause]:
        subject = profile.subject
        factory = self._factory or subject._rebuild
        if factory is None and not is_factory_of(subject.model, profile.sandbox.module):
            raise CompnetsError(
                "round-trip must build the model afresh, and was given one that is built already. "
                "Give Subject its class or a function that makes it, or use RoundTrip(factory)"
            )
        loading = _Loading(profile, factory or subject.model, self._modes)
        return [
            loading.clause("as built", "f(x) = a new model with f's state dictionary, on x", None),
            loading.clause(
                "trained",
                f"after {TRAINING_STEPS} training steps, f(x) = a new model with f's state dictionary, on x",
                partial(_train, profile),
            ),
        ]


class _Refused(CompnetsError):
    """The new model does not take the state dictionary."""


class _Loading:
    def __init__(self, profile: Profile, factory: Callable[..., Any], modes: tuple[Mode, ...]) -> None:
        self._modes = modes
        self._profile, self._sandbox, self._factory = profile, profile.sandbox, factory
        self._loaded = Counterparts(profile, "the loaded model", self._load)

    def clause(self, name: str, equation: str, history: Callable[[], None] | None) -> Clause:
        compared = Equation(
            name,
            equation,
            self._loaded.sides,
            second=SecondModel(self._loaded.left),
            scope=Scope(
                modes=self._modes,
                history=history,
                strengths=STRENGTHS[:1],
                few_weights=True,
                second_calls=False,
                effort=EFFORT,
            ),
            tolerance=Tolerance(floor=KERNEL_FLOOR, seeded=True),
        )
        test = partial(self._test, Judge(self._profile, compared))
        remarks = Remarks(explain=partial(self._explain, compared))
        return Predicate(name, equation, test, scope=compared.scope, remarks=remarks)

    def _test(self, judge: Judge, trial: Trial) -> Judgement:
        try:
            return judge(trial)
        except _Refused as refusal:
            return Judgement("violated", message=str(refusal))

    def _load(self) -> Counterpart:
        sandbox, setting = self._sandbox, self._sandbox.setting
        # Another seed for each setting, since two seeds may well make one choice among few.
        with seeded(derive("round-trip", setting.weights.strength, setting.mode, bool(setting.history))):
            fresh = build(self._factory)
        new = {id(each) for each in fresh.parameters()} - {id(each) for each in sandbox.module.parameters()}
        if fresh is sandbox.module or (sandbox.trainable and not new):
            raise CompnetsError(
                "round-trip must build the model afresh, but the factory returns the same one"
            )
        state = copy.deepcopy(sandbox.module.state_dict())
        try:
            fresh.to(sandbox.device).load_state_dict(state)
        except USER_FAULTS as error:
            raise _Refused(f"a new model does not load the state dictionary: {describe(error)}") from error
        fresh.train(setting.mode == "train")
        return Counterpart(partial(self._call, fresh), [fresh])

    def _call(self, model: nn.Module, values: Tensors) -> Tensors:
        caller = self._sandbox.caller
        return caller.outputs(caller.returned(model, values))

    def _explain(self, clause: Equation, trial: Trial, judgement: Judgement) -> Judgement:
        if not judgement.comparison:
            return judgement
        case = load_trial(self._profile, clause, trial, Arithmetic())
        lost = lost_attributes(self._sandbox, self._loaded.current(), case)
        if not lost:
            return judgement
        names = ", ".join(f"{path}.{name}".lstrip(".") for path, name in lost)
        place = definition_of(self._sandbox.module, lost[0][0])
        return replace(
            judgement, message=f"the state dictionary does not carry {names}. {_HINT}", place=place
        )


def _train(profile: Profile) -> None:
    """A few steps of gradient descent, scaled so that no weight moves by more than a share of its size."""
    sandbox, example = profile.sandbox, usual_input(profile)
    sandbox.module.train()
    has_stepped = not sandbox.trainable
    for step in range(TRAINING_STEPS):
        values = sandbox.prepare(profile.signature.with_other(example, step)[1])
        with seeded(step), differentiating(), sandbox.guarded(values):
            loss = linear_loss(sandbox.call({name: value.clone() for name, value in values.items()}))
            gradients = filled(gradients_of(loss, sandbox.trainable), sandbox.trainable)
        largest = max((float(each.abs().max()) for each in gradients.values() if each.numel()), default=0.0)
        if largest and all_finite({name: each.abs() for name, each in gradients.items()}):
            has_stepped = True
            with torch.no_grad():
                for name, gradient in gradients.items():
                    sandbox.trainable[name].sub_(gradient / largest, alpha=STEP_SIZE * sandbox.units[name])
    if not has_stepped:
        profile.leave_out("weights that training has moved, since the model gave no finite gradient")
