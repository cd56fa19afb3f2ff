"""An input gives the same output each time."""

from functools import partial

from compnets.engine.judge.cases import Case, Model
from compnets.engine.judge.clause import Clause
from compnets.engine.law import Law
from compnets.engine.probe.profile import Profile
from compnets.engine.sandbox.sandbox import Sandbox
from compnets.subjects.leaves import Tensors


class Deterministic(Law):
    """In eval mode, a second call repeats the first, with no reseeding and whatever ran in between.

    This finds dropout that ignores the mode, and state that outlives a call.

    >>> import compnets, torch
    >>> subject = compnets.Subject(lambda x: torch.nn.functional.dropout(x), compnets.features(4))
    >>> compnets.check(subject, [compnets.Deterministic()]).outcome
    'falsified'
    """

    name = "deterministic"

    def _clauses(self, profile: Profile) -> list[Clause]:
        clause = Clause(
            self.name,
            "f(x) = f(x) in a later call",
            partial(_sides, profile.sandbox),
            modes=("eval",),
            literal=True,
            hint="the later call comes after one on x and one on another input",
        )
        return [clause]


def _sides(sandbox: Sandbox, model: Model, case: Case) -> tuple[Tensors, Tensors]:
    def third(values: Tensors) -> Tensors:
        for earlier in (values, case.other):
            sandbox.call({name: value.clone() for name, value in earlier.items()})
        return sandbox.call(values)

    return model(case.x), model(case.x, third)
