"""The law checks that ran in the current pytest test. The plugin reads them without importing torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from compnets.engine.results.result import Report
    from compnets.engine.sandbox.options import RequiredProof

RESULTS: list[str] = []  # each in JSON
OPTIONS: dict[str, RequiredProof] = {"require_proof": False}  # what pytest's command line asks of every check


def strictest(own: RequiredProof) -> RequiredProof:
    """Of what one check requires and what the command line does."""
    return max(own, OPTIONS["require_proof"], key=[False, "bounded", "proved", True].index)


def settle(report: Report) -> None:
    """Record the results, and end the test as they say: it fails, is an expected failure, or goes on."""
    __tracebackhide__ = True
    RESULTS.extend(result._as_property() for result in report.results)
    report.raise_for_failure()
    if reason := report.results[0].expected_failure:
        import pytest

        pytest.xfail(reason)
