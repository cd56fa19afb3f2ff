"""Shows what passing laws searched, and fails a gate in which no check ran. It imports no torch."""

from collections.abc import Generator
from functools import partial

import pytest

from compnets.testing.ledger import OPTIONS, RESULTS


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("compnets").addoption(
        "--compnets-require",
        action="append",
        default=[],
        metavar="LAW",
        help=(
            "fail the run unless a check of this law passed in it; skipped and deselected tests do not count"
        ),
    )
    parser.getgroup("compnets").addoption(
        "--compnets-require-proof", action="store_true", help="fail each law that was only searched"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.add_cleanup(partial(OPTIONS.update, dict(OPTIONS)))
    OPTIONS["require_proof"] = config.getoption("compnets_require_proof")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Tally(config.getoption("compnets_require")))


@pytest.hookimpl(hookwrapper=True)  # `wrapper` would break every run under pluggy 1.0
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    RESULTS.clear()
    yield
    # A report's properties are the one thing that xdist carries from a worker to the controller.
    item.user_properties.extend(("compnets", result) for result in RESULTS)


class _Tally:
    def __init__(self, required: list[str]) -> None:
        self._missing = list(required)
        self._passes: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "call" or not report.passed:
            return
        for key, result in report.user_properties:
            if key == "compnets" and isinstance(result, dict) and result["outcome"] == "passed":
                self._passes.append(result["text"])
                self._missing = [law for law in self._missing if law != result["law"]]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._missing and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._passes and terminalreporter.verbosity >= 0:
            terminalreporter.section("laws")
            for text in self._passes:
                terminalreporter.line(text)
        for law in self._missing:
            terminalreporter.line(f"compnets: no check of {law!r} passed in this run", red=True)
