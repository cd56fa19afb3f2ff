"""An input gives the same output each time."""

from functools import partial

from compnets.engine.law import (
    Case,
    Clause,
    Equation,
    Law,
    Model,
    Profile,
    Remarks,
    Scope,
    Tensors,
    Tolerance,
)
from compnets.engine.sandbox.sandbox import Sandbox


class Deterministic(Law):
    """In eval mode, a second call repeats the first, with no reseeding and whatever ran in between.

    This finds dropout that ignores the mode, and state that outlives a call.

    >>> import compnets, torch
    >>> subject = compnets.Subject(lambda x: torch.nn.functional.dropout(x), compnets.features(4))
    >>> compnets.check(subject, [compnets.Deterministic()]).outcome
    'falsified'
    """

    name = "deterministic"
    _usual_modes = ("eval",)

    def _clauses(self, profile: Profile) -> list[Clause]:
        clause = Equation(
            self.name,
            "f(x) = f(x) in a later call",
            partial(_sides, profile.sandbox),
            scope=Scope(modes=self._modes),
            remarks=Remarks(hint="the later call comes after one on x and one on another input"),
            tolerance=Tolerance(literal=True),
        )
        return [clause]


def _sides(sandbox: Sandbox, model: Model, case: Case) -> tuple[Tensors, Tensors]:
    def third(values: Tensors) -> Tensors:
        for earlier in (values, case.other):
            sandbox.call({name: value.clone() for name, value in earlier.items()})
        return sandbox.call(values)

    return model(case.x), model(case.x, third)
