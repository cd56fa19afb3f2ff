"""One self-contained page for a check: each subject against each law, and a picture of each failure."""

from typing import Any

from compnets.engine.results.result import Report
from compnets.report.checks import details, grid, tally, verdict
from compnets.report.sides import sides_of
from compnets.report.templates import render

_FAILING, _EXPECTED, _HOLDING = "What fails the check", "Expected failures", "What holds"
_SECTIONS = {"expected failure": _EXPECTED, "proved": _HOLDING, "bounded": _HOLDING, "passed": _HOLDING}


def render_check_page(title: str, report: Report) -> str:
    sections: dict[str, list[dict[str, Any]]] = {_FAILING: [], _EXPECTED: [], _HOLDING: []}
    for number, result in enumerate(report.results, 1):
        sides = sides_of(result.counterexample) if result.counterexample else None
        entry = {"number": number, "result": result, "details": details(result), "sides": sides}
        sections[_SECTIONS.get(verdict(result), _FAILING)].append(entry)
    laws, cells = grid(report)
    return render(
        "check_page.html",
        title=title,
        report=report,
        tally=tally(report),
        laws=laws,
        cells=cells,
        sections=sections,
        verdict=verdict,
        number=_number,
    )


def _number(value: float | None, digits: int) -> str:
    return "not finite" if value is None else f"{value:.{digits}g}"
