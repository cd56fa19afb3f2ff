"""An input gives the same output each time."""

from functools import partial

from torch import Tensor

from compnets.engine.bench import Bench, checked
from compnets.engine.clause import Clause, Example, Model
from compnets.engine.equation import EquationLaw
from compnets.engine.survey import Survey


class Deterministic(EquationLaw):
    """In eval mode, a second call repeats the first, with no reseeding and whatever ran in between.

    This finds dropout that ignores the mode, and state that outlives a call.
    """

    name = "deterministic"

    def _clauses(self, survey: Survey) -> list[Clause]:
        sides = partial(_sides, survey.bench)
        equation = "f(x) = f(x) in a later call"
        hint = "the later call comes after one on x and one on another input"
        return [
            Clause(self.name, equation, sides, ("eval",), literal=True, hint=hint, inner=sides, pooled=sides)
        ]


def _sides(bench: Bench, model: Model, example: Example) -> tuple[Tensor, Tensor]:
    def third(x: Tensor) -> Tensor:
        for earlier in (x, example.other):
            bench.call(earlier.clone())
        return checked(bench.call(x), x)

    return model(example.x), model(example.x, third)
