"""The output of a concatenation is the concatenation of the outputs."""

from dataclasses import replace
from functools import partial

import torch

from compnets._support.errors import CompnetsError
from compnets._support.wording import some_of
from compnets.engine.law import (
    Case,
    Clause,
    Equation,
    Hints,
    Inapplicable,
    Judgement,
    Law,
    Model,
    Modes,
    Predicate,
    Profile,
    Scope,
    Tensors,
    Tolerance,
    Trial,
    checked_name,
)
from compnets.engine.sandbox.sandbox import Setting
from compnets.subjects.axes import TIME
from compnets.subjects.structure import Padding

UNIT_EFFORT = 0.01  # there is only one empty input


class Functorial(Law):
    """Composition: f(uv) is f(u), then f(v), along the axis. Unit: the empty input has an empty output.

    With `exact`, the two sides must agree to the bit, and the model must take the empty input.

    >>> import compnets, torch
    >>> subject = compnets.Subject(torch.nn.Embedding(5, 2), compnets.tokens(5, max_len=16))
    >>> compnets.check(subject, [compnets.Functorial(exact=True)], effort=0.1).results[0].parts
    {'unit': 'passed', 'composition': 'passed'}
    """

    name = "functorial"
    _parts = ("unit", "composition")
    _judges_every_part = True

    def __init__(self, *, exact: bool = False, axis: str = TIME, modes: Modes = None) -> None:
        super().__init__(modes=modes)
        self._exact, self._axis = bool(exact), checked_name("axis", axis)

    def _hints(self) -> Hints:
        return Hints(axis=self._axis)

    def _clauses(self, profile: Profile) -> list[Clause]:
        profile.assume_output_axis(self._axis, least_ndim=3)
        profile.require_output_axis(self._axis)
        profile.leave_out_outputs_without(self._axis)
        if profile.signature.of_kind(Padding):
            profile.leave_out("padded inputs")
        layouts = profile.outputs | profile.train_outputs
        outputs = tuple(name for name, axes in layouts.items() if self._axis in axes)
        equation = "f(u ++ v) = f(u) ++ f(v)"
        return [
            Equation(
                "composition",
                equation,
                self._sides,
                outputs=outputs,
                scope=Scope(cut="pieces", least_length=2, axis=self._axis, padded=False, modes=self._modes),
                tolerance=Tolerance(exact=self._exact),
                vacuous=partial(self._unjoined, profile),
            ),
            Predicate(
                "unit",
                "f([]) = []",
                partial(self._unit, profile),
                excused="" if self._exact else "the unit, since the model raises on an empty input",
                scope=Scope(
                    prepare=partial(self._emptied, profile),
                    strengths=(),
                    effort=UNIT_EFFORT,
                    second_calls=False,
                    axis=self._axis,
                    padded=False,
                    modes=self._modes,
                ),
            ),
        ]

    def _sides(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        signature, axis = model.signature, self._axis
        length = signature.sizes(case.x)[axis]
        whole = model(case.x)
        u, v = (model(signature.span(case.x, axis, *ends)) for ends in ((0, case.cut), (case.cut, length)))
        dims = {name: model.outputs[name].dims(axis) for name in whole}
        joined = {name: torch.cat([u[name], v[name]], dim[0]) for name, dim in dims.items() if len(dim) == 1}
        return {name: whole[name] for name in joined}, joined

    def _unjoined(self, profile: Profile) -> str | None:
        layouts = profile.outputs | profile.train_outputs
        if not (names := some_of(name for name, axes in layouts.items() if axes.dims(self._axis)[1:])):
            return None
        profile.leave_out(names)
        return (
            f"the pieces cannot be joined to give {names}, which has the axis {self._axis} twice. "
            "Pick the outputs to check with Subject(..., output=...)"
        )

    def _emptied(self, profile: Profile, case: Case) -> Case:
        x, other = (profile.signature.span(each, self._axis, 0, 0) for each in (case.x, case.other))
        return replace(case, x=x, other=other)

    def _unit(self, profile: Profile, trial: Trial) -> Judgement:
        sandbox = profile.sandbox
        sandbox.load(Setting(mode=trial.mode))
        try:
            outputs = sandbox.forward(sandbox.prepare(self._emptied(profile, trial.case).x))
        except CompnetsError as error:
            raise Inapplicable("the model raises on an empty input") from error
        for name in profile.outputs_with(self._axis):
            if outputs[name].numel():
                message = f"the empty input gave an output of shape {list(outputs[name].shape)}"
                return Judgement("violated", message=message, fields={"length": 0})
        return Judgement("held")
