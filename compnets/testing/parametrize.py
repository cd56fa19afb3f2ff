"""One pytest test for each law."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from compnets._support.errors import CompnetsError
from compnets.engine.law import Law
from compnets.engine.results.result import Report
from compnets.engine.sandbox.options import Options, RequiredProof
from compnets.laws.check import applicable_laws, check
from compnets.laws.choice import Laws, as_law, named_laws
from compnets.subjects.subject import Subject, target_of
from compnets.testing.ledger import settle, strictest


@dataclass(frozen=True)
class LawCase:
    """One law on one subject."""

    subject: Subject
    law: Law
    _seed: int | None
    _effort: float
    _require_proof: RequiredProof = False

    def run(self) -> Report:
        """Check the law, and fail the test unless it passed."""
        __tracebackhide__ = True
        strict = strictest(self._require_proof)
        report = check(self.subject, [self.law], seed=self._seed, effort=self._effort, require_proof=strict)
        settle(report)
        return report

    def __repr__(self) -> str:
        return f"{self.subject.name}-{self.law.name}"


def parametrize_with_laws(
    subject: Subject | list[Subject] | tuple[Subject, ...],
    laws: Laws | None = None,
    *,
    seed: int | None = None,
    effort: float = 1.0,
    expected_failures: Mapping[str, str] | None = None,
    require_proof: RequiredProof = False,
) -> Any:
    """Decorate `def test_laws(case): case.run()`. `expected_failures` replaces the subjects' own.

    Where laws are named or declared, no model is built until its test runs. With `require_proof`, or
    pytest's `--compnets-require-proof`, a law that is not `proved` fails its test.

    >>> import compnets, torch
    >>> @compnets.parametrize_with_laws(compnets.Subject(torch.nn.Tanh(), compnets.features(2)), ["causal"])
    ... def test_laws(case):
    ...     case.run()
    """
    import pytest

    subjects = list(subject) if isinstance(subject, list | tuple) else [subject]
    if expected_failures is not None:
        subjects = [
            replace(each, expected_failures=expected_failures, _target=target_of(each)) for each in subjects
        ]
    laws = list(laws) if isinstance(laws, Iterable) and not isinstance(laws, str) else laws
    cases = [
        LawCase(each, law, seed, effort, require_proof) for each in subjects for law in _laws_of(each, laws)
    ]
    if not cases:  # pytest would skip the test, and the run would pass
        raise CompnetsError("parametrize_with_laws needs at least one subject and one law")
    return pytest.mark.parametrize("case", cases, ids=[repr(case) for case in cases])


def _laws_of(subject: Subject, laws: Laws | None) -> list[Law]:
    named = named_laws(subject, laws)
    return [as_law(name) for name in applicable_laws(subject, Options())] if named is None else named
