"""Runs `[tool.compnets]`, shows what passing laws searched, and fails a gate in which no check ran.

Every pytest run in the environment loads it, so until it is used it imports only pytest and Python's own
modules.
"""

import json
from collections.abc import Generator
from functools import partial
from pathlib import Path

import pytest

from compnets.testing.ledger import OPTIONS, RESULTS

PROJECT_FILE = "pyproject.toml"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("compnets").addoption
    add(
        "--compnets-require",
        action="append",
        default=[],
        metavar="LAW",
        help=(
            "fail the run unless a check of this law passed in it; skipped and deselected tests do not count"
        ),
    )
    add(
        "--compnets-require-proof",
        action="store_true",
        help="fail each law that is not proved for every size",
    )
    add(
        "--compnets-require-proof=bounded",
        action="store_const",
        const="bounded",
        dest="compnets_require_proof",
        help="accept a bounded proof too",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.add_cleanup(partial(OPTIONS.update, dict(OPTIONS)))
    OPTIONS["require_proof"] = config.getoption("compnets_require_proof")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Tally(config.getoption("compnets_require")))


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    """A bare `pytest` runs the gate even where `testpaths` leads it past pyproject.toml."""
    config = session.config
    if config.getoption("file_or_dir") or config.invocation_params.dir != config.rootpath:
        return
    file = config.rootpath / PROJECT_FILE
    is_reached = any(file.is_relative_to(config.rootpath / path) for path in config.args)
    if not is_reached and _has_table(file):
        config.args.append(str(file))


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    """The project's own file, or one that is named. Any other may be a test's data."""
    is_wanted = file_path.parent == parent.config.rootpath or parent.session.isinitpath(file_path)
    if file_path.name == PROJECT_FILE and is_wanted and _has_table(file_path):
        from compnets.testing.collection import ProjectFile

        return ProjectFile.from_parent(parent, path=file_path)
    return None


@pytest.hookimpl(hookwrapper=True)  # `wrapper` would break every run under pluggy 1.0
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    RESULTS.clear()
    yield
    # A report's properties are the one thing that xdist carries from a worker to the controller.
    item.user_properties.extend(("compnets", result) for result in RESULTS)


def _has_table(file: Path) -> bool:
    """Whether the file is there, is TOML, and has `[tool.compnets]`."""
    try:
        if b"compnets" not in file.read_bytes().replace(b"\0", b""):  # UTF-16 has those between the letters
            return False
    except OSError:
        return False
    from compnets.testing.settings import has_table

    return has_table(file)


class _Tally:
    def __init__(self, required: list[str]) -> None:
        self._missing = list(required)
        self._passes: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "call" or not report.passed:
            return
        values = [str(value) for key, value in report.user_properties if key == "compnets"]
        # A user's own test may record a property of the same name.
        for result in (json.loads(value) for value in values if value.startswith('{"subject": ')):
            if result["outcome"] == "passed":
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
