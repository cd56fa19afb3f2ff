"""`[tool.compnets]` as pytest tests, one for each target and law. It imports torch only once it collects."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from compnets._support.errors import USER_FAULTS, CheckFailure, CompnetsError
from compnets.testing.ledger import settle, strictest
from compnets.testing.settings import read_project

if TYPE_CHECKING:
    from compnets.engine.results.result import Result
    from compnets.subjects.subject import Subject
    from compnets.testing.gate import Gate


class ProjectFile(pytest.File):
    def collect(self) -> list[pytest.Collector]:
        try:
            with chdir(self.path.parent):
                return list(self._targets())
        except CompnetsError as error:
            raise self.CollectError(str(error)) from error

    def _targets(self) -> Iterator[Target]:
        from compnets.testing.gate import Gate

        names: list[str] = []
        for settings in read_project(self.path):
            repeats = names.count(settings.target)  # with other settings; tests need ids of their own
            names.append(settings.target)
            name = f"{settings.target}-{repeats + 1}" if repeats else settings.target
            gate = Gate(replace(settings, require_proof=strictest(settings.require_proof)))
            yield Target.from_parent(self, name=name, gate=gate)


class Target(pytest.Collector):
    """Its model is held only while its tests run."""

    def __init__(self, *, gate: Gate, **node: Any) -> None:
        super().__init__(**node)
        self._gate = gate
        self._subject: Subject | None = None

    def collect(self) -> list[pytest.Item]:
        with chdir(self.path.parent):
            names = self._gate.names if self._gate.laws else self._own_laws()
        return [LawTest.from_parent(self, name=name) for name in dict.fromkeys(names)]

    def check(self, name: str) -> Iterator[Result]:
        from compnets.engine.results.result import Result
        from compnets.laws.check import isolated, results
        from compnets.laws.defaults import usual_law

        gate = self._gate
        try:
            subject = self._subject = self._subject or gate.subject()
            laws = [law for law in gate.laws_of(subject) or [usual_law(name, subject)] if law.name == name]
        except USER_FAULTS as error:
            yield gate.error(name, error)
            return
        events = isolated(partial(results, subject, laws, gate.options), subject, laws, [name], gate.options)
        yield from (each for each in events if isinstance(each, Result))

    def teardown(self) -> None:
        self._subject = None

    def _own_laws(self) -> list[str]:
        from compnets.laws.check import applicable_laws

        try:
            subject = self._gate.subject()
            laws = self._gate.laws_of(subject)
        except USER_FAULTS:  # each test then meets the same error, and reports it
            return self._gate.names
        names = [law.name for law in laws] if laws else applicable_laws(subject, self._gate.options)
        return [*names, *self._gate.settings.expected_failures]


class LawTest(pytest.Item):
    parent: Target

    def runtest(self) -> None:
        from compnets.engine.results.result import Report

        with chdir(self.path.parent):
            report = Report(tuple(self.parent.check(self.name)))
        settle(report)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, CheckFailure):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.name} of {self.parent.name}"
