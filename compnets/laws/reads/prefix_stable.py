"""The output for a prefix is the prefix of the output."""

from typing import Any

import torch

from compnets.engine.judge.cases import Case, Model
from compnets.engine.judge.clause import Clause
from compnets.engine.law import Law, checked_name
from compnets.engine.probe.profile import Profile
from compnets.subjects.axes import TIME
from compnets.subjects.leaves import Tensors
from compnets.subjects.roles import Hints


class PrefixStable(Law):
    """Like `Causal`, but between inputs of different lengths, so that reading the length is a fault too.

    >>> import compnets, torch
    >>> subject = compnets.Subject(lambda x: x / x.shape[1], compnets.features(4, max_len=8))
    >>> [each.outcome for each in compnets.check(subject, ["causal", "prefix-stable"], effort=0.1).results]
    ['passed', 'falsified']
    """

    name = "prefix-stable"

    def __init__(self, axis: str = TIME) -> None:
        self._axis = checked_name("axis", axis)

    def _options(self) -> dict[str, Any]:
        return {"axis": self._axis}

    def _hints(self) -> Hints:
        return Hints(axis=self._axis)

    def _clauses(self, profile: Profile) -> list[Clause]:
        clause = Clause(
            self.name,
            f"f(x) begins with f(x before cut), along {self._axis}",
            self._sides,
            outputs=tuple(profile.require_output_axis(self._axis)),
            axis=self._axis,
            cut="prefix",
            least_length=2,
            padded=False,
        )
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
