"""The output of a concatenation is the concatenation of the outputs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets._support.outcome import worst
from compnets.engine.bench import MODES, Inapplicable, Setting
from compnets.engine.clause import Clause, Example, Model
from compnets.engine.equation import EquationLaw
from compnets.engine.law import HOLDS_NOW, Evidence, Search, Verdict
from compnets.engine.result import Counterexample
from compnets.engine.survey import Survey
from compnets.report.laws import show_input


class Functorial(EquationLaw):
    """Composition: f(uv) is f(u), then f(v), along axis 1. Unit: the empty input has an empty output.

    With `exact`, the two sides must agree to the bit, and the model must take the empty input.
    """

    name = "functorial"

    def __init__(self, *, exact: bool = False) -> None:
        self._exact = bool(exact)

    def _options(self) -> dict[str, Any]:
        return {"exact": self._exact}

    def _clauses(self, survey: Survey) -> list[Clause]:
        survey.require_time_axis(may_be_fixed=True)
        equation = "f(u ++ v) = f(u) ++ f(v)"
        return [
            Clause(
                "composition",
                equation,
                _sides,
                least_length=2,
                uses_cut=True,
                splits=True,
                exact=self._exact,
                inner=_sides,
            )
        ]

    def _search(self, survey: Survey, search: Search) -> Verdict:
        composition, unit = super()._search(survey, search), self._unit(survey)
        skipped = unit.outcome == "inconclusive" and not self._exact
        parts = {"unit": "not checked" if skipped else unit.outcome, "composition": composition.outcome}
        if skipped:
            return replace(composition, parts=parts, notes=(*composition.notes, unit.message))
        decisive = composition if composition.outcome == worst((composition.outcome, unit.outcome)) else unit
        return replace(decisive, parts=parts, searched=composition.searched)

    def _replay(self, survey: Survey, search: Search, evidence: Evidence) -> Verdict:
        if evidence.details["part"] != "unit":
            return super()._replay(survey, search, evidence)
        unit = self._unit(survey)
        return replace(unit, message=HOLDS_NOW) if unit.outcome == "passed" else unit

    def _unit(self, survey: Survey) -> Verdict:
        bench = survey.bench
        for mode in MODES:
            bench.load(Setting(mode=mode))
            for batch in (1, 3):
                x, _ = bench.subject.inputs.draw(batch, 0, seed=0)
                try:
                    y = bench.forward(bench.prepare(x))
                except (CompnetsError, Inapplicable) as error:
                    return Verdict("inconclusive", f"the unit was not checked: {error}")
                if y.numel():
                    found = Counterexample(
                        "unit",
                        "f([]) = []",
                        0,
                        batch,
                        mode,
                        "initial",
                        bench.precision,
                        None,
                        None,
                        [show_input(x)],
                    )
                    message = f"the empty input gave an output of shape {list(y.shape)}"
                    return Verdict("falsified", message, found, Evidence({"x": x}, {"part": "unit"}))
        return Verdict("passed")


def _sides(model: Model, example: Example) -> tuple[Tensor, Tensor]:
    u, v = (part.contiguous() for part in example.x.tensor_split([example.cut], dim=1))
    return model(example.x), torch.cat([model(u), model(v)], dim=1)
