"""The output for a prefix is the prefix of the output."""

import torch

from compnets.engine.judge.access import ByPosition
from compnets.engine.law import (
    Case,
    Clause,
    Equation,
    Hints,
    Law,
    Model,
    Modes,
    Pattern,
    Profile,
    Scope,
    Tensors,
    checked_name,
)
from compnets.subjects.axes import TIME


class PrefixStable(Law):
    """Like `Causal`, but between inputs of different lengths, so that reading the length is a fault too.

    >>> import compnets, torch
    >>> subject = compnets.Subject(lambda x: x / x.shape[1], compnets.features(4, max_len=8))
    >>> [each.outcome for each in compnets.check(subject, ["causal", "prefix-stable"], effort=0.1).results]
    ['passed', 'falsified']
    """

    name = "prefix-stable"
    _provable = True

    def __init__(self, axis: str = TIME, *, modes: Modes = None) -> None:
        super().__init__(modes=modes)
        self._axis = checked_name("axis", axis)

    def _hints(self) -> Hints:
        return Hints(axis=self._axis)

    def _clauses(self, profile: Profile) -> list[Clause]:
        clause = Pattern(
            self.name,
            f"f(x) begins with f(x before cut), along {self._axis}",
            self._sides,
            access=ByPosition(self._axis, lambda q, k: k <= q),
            across_sizes="the length itself changes no output",
            outputs=tuple(profile.require_output_axis(self._axis)),
            scope=Scope(axis=self._axis, cut="prefix", least_length=2, padded=False, modes=self._modes),
        )
        profile.leave_out_outputs_without(self._axis)
        if any(self._axis in axes.strided for axes in profile.outputs.values()):  # nothing lines them up
            return [
                Equation(
                    clause.name, clause.statement, clause.sides, outputs=clause.outputs, scope=clause.scope
                )
            ]
        return [clause]

    def _sides(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        whole = model(case.x)
        prefix = model(model.signature.span(case.x, self._axis, 0, case.cut))
        beginnings = {}
        for name, y in whole.items():
            axes = model.outputs[name]
            for dim in axes.dims(self._axis)[:1]:
                size = min(y.shape[dim], prefix[name].shape[dim])
                beginnings[name] = axes.select(y, self._axis, torch.arange(size))
        return beginnings, {name: prefix[name] for name in beginnings}
