"""An added branch starts by changing nothing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from compnets._support.components import Bypass, Component, bypassed, find
from compnets._support.errors import CompnetsError
from compnets._support.references import caller_globals, reference_to
from compnets.engine.bench import Bench, Mode, checked
from compnets.engine.clause import Clause, Example, Model, Trial
from compnets.engine.equation import EquationLaw
from compnets.engine.judge import Judge
from compnets.engine.law import Search, Verdict
from compnets.engine.survey import Survey
from compnets.engine.weights import Weights

_ZEROED = "the branch was replaced by zeros. If it is a layer in the stream, its bypass is identity"


class Passthrough(EquationLaw):
    """At the initial weights, the model equals itself without its `branches`, or `reference(module, x)`.

    `branches` maps module paths to "zero", for one that is added to a stream, or "identity", for one in the
    stream; a bare path means "zero". With `any_weights`, the two must agree at perturbed weights too, and
    `name` may say what that means. `tolerance` is a share of the output.
    """

    name = "passthrough"

    def __init__(
        self,
        branches: Mapping[str, Bypass] | Sequence[str] = (),
        *,
        reference: Callable[[Any, Tensor], Any] | None = None,
        any_weights: bool = False,
        tolerance: float = 0.0,
        name: str = "passthrough",
    ) -> None:
        listed = [branches] if isinstance(branches, str) else branches
        paths: Mapping[str, Bypass] = listed if isinstance(listed, Mapping) else dict.fromkeys(listed, "zero")
        if bool(paths) == bool(reference):
            raise CompnetsError(
                "passthrough needs the added branch: give --branch PATH, "
                "or Passthrough with either branches or a reference"
            )
        if not 0 <= tolerance < 1:
            raise CompnetsError(f"tolerance is a share of the output, from 0 to below 1, not {tolerance!r}")
        self._branches = [Component(path, bypass) for path, bypass in paths.items()]
        self._other, self._any_weights, self._tolerance = reference, any_weights, tolerance
        self.name, self._namespace = name, caller_globals()

    def _options(self) -> dict[str, Any]:
        if self._other or any(callable(each.bypass) for each in self._branches):
            return {}
        branches = {each.path: each.bypass for each in self._branches}
        return {
            "branches": branches,
            "any_weights": self._any_weights,
            "tolerance": self._tolerance,
            "name": self.name,
        }

    def _reference(self) -> str | None:
        return Passthrough.name if self._options() else reference_to(self, self._namespace)

    def _clauses(self, survey: Survey) -> list[Clause]:
        for branch in self._branches:
            find(survey.bench.module, branch)
        return [self._clause(survey.bench, self._branches)]

    def _clause(self, bench: Bench, branches: list[Component]) -> Clause:
        sides = partial(self._sides, bench, branches)
        return Clause(
            self.name,
            "f(x) = the reference on x" if self._other else "f(x) = f(x) without the added branches",
            sides,
            floor=self._tolerance,
            hint=_ZEROED if any(each.bypass == "zero" for each in branches) else "",
            initial_only=not self._any_weights,
            inner=None if self._other else sides,  # a reference may lay out its inner values otherwise
            pooled=sides,
        )

    def _search(self, survey: Survey, search: Search) -> Verdict:
        verdict = super()._search(survey, replace(search, effort=search.effort / 2))
        if verdict.outcome != "passed" or self._any_weights:
            return verdict
        for branches in [[each] for each in self._branches] or [[]]:
            if not self._can_differ(survey, branches):
                what = f"bypassing {branches[0].path}" if branches else "taking the reference instead"
                return Verdict(
                    "inconclusive", f"{what} changes nothing at other weights either, so nothing was tested"
                )
        return verdict

    def _can_differ(self, survey: Survey, branches: list[Component]) -> bool:
        judge = Judge(survey.bench, replace(self._clause(survey.bench, branches), floor=0.0))
        cases: tuple[tuple[Mode, int], ...] = (("eval", 9), ("train", 19), ("eval", 2**20))
        for seed, (mode, length) in enumerate(cases):
            x, other = survey.bench.subject.inputs.draw(2, survey.length_from(length), seed)
            trial = Trial(Example(x, other, 1), mode, Weights(0.3, seed), seed)
            if judge(trial, hasty=True).status != "held":
                return True
        return False

    def _sides(
        self, bench: Bench, branches: list[Component], model: Model, example: Example
    ) -> tuple[Tensor, Tensor]:
        def without(x: Tensor) -> Tensor:
            if self._other:
                return bench.picked(self._other(bench.module, x), x)
            with bypassed(bench.module, branches):
                return checked(bench.call(x), x)

        return model(example.x), model(example.x, without)
