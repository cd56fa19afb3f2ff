"""`[tool.compnets]` as pytest tests, one for each target and law. It imports torch only once it collects."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from compnets._support.errors import CheckFailure, CompnetsError
from compnets.testing.ledger import OPTIONS, settle
from compnets.testing.settings import read_project

if TYPE_CHECKING:
    from compnets.testing.gate import Gate, Loaded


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
            gate = Gate(replace(settings, require_proof=settings.require_proof or OPTIONS["require_proof"]))
            yield Target.from_parent(self, name=name, gate=gate)


class Target(pytest.Collector):
    """Its model is held only while its tests run."""

    loaded: Loaded

    def __init__(self, *, gate: Gate, **node: Any) -> None:
        super().__init__(**node)
        self._gate = gate

    def collect(self) -> list[pytest.Item]:
        from compnets.testing.gate import name_of

        with chdir(self.path.parent):
            laws = self._gate.laws or self._gate.load().laws
        return [LawTest.from_parent(self, name=name) for name in dict.fromkeys(map(name_of, laws))]

    def setup(self) -> None:
        with chdir(self.path.parent):
            self.loaded = self._gate.load()

    def teardown(self) -> None:
        vars(self).pop("loaded", None)


class LawTest(pytest.Item):
    parent: Target

    def runtest(self) -> None:
        from compnets.engine.results.result import Report

        with chdir(self.path.parent):
            report = Report(tuple(self.parent.loaded.check(only=self.name)))
        settle(report)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, CheckFailure):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.name} of {self.parent.name}"
