"""What a check returns."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from compnets._support.errors import CheckFailure
from compnets._support.outcome import Outcome, worst
from compnets.engine.results.text import render_result

RESULTS_FORMAT = 2

Evidence = Literal["proved", "bounded", "searched", "counterexample"]


@dataclass(frozen=True)
class Counterexample:
    """The smallest failing case found. docs/formats.md describes each field.

    >>> import compnets, torch
    >>> subject = compnets.Subject(torch.nn.Softmax(dim=1), compnets.features(4))
    >>> found = compnets.check(subject, "causal").results[0].counterexample
    >>> found.length, found.batch, found.submodule_class
    (2, 1, 'Softmax')
    """

    part: str
    equation: str
    length: int
    batch: int
    mode: str
    weights: str
    precision: str
    error: float | None
    noise: float | None
    inputs: list[str] = field(default_factory=list)
    cut: int | None = None
    warm_up: int = 0
    position: list[int] | None = None
    left: float | None = None
    right: float | None = None
    dead: list[str] = field(default_factory=list)
    channels: dict[str, str] = field(default_factory=dict)
    word: list[int] | None = None
    submodule: str | None = None
    before: str | None = None
    file: str | None = None
    replay: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    output: str | None = None
    element: str | None = None
    submodule_class: str | None = None
    source: str | None = None
    line: int | None = None
    picture: dict[str, Any] | None = None
    half: str = ""


@dataclass(frozen=True)
class Proof:
    """In each of `modes`, the law holds for every input and every weight.

    With `every_size`, that is at every size and mask. Without, it is at each of `shapes`.

    >>> import compnets, torch
    >>> subject = compnets.Subject(torch.nn.Linear(4, 4), compnets.features(4, max_len=8))
    >>> proof = compnets.check(subject, "causal", effort=0.1).results[0].proof
    >>> proof.every_size, proof.modes
    (True, ['eval', 'train'])
    """

    shapes: list[dict[str, int]]
    assumes: list[str]
    modes: list[str]
    every_size: bool = False
    device: str | None = None  # that it ran on, if that was recorded
    halves: list[str] = field(default_factory=list)  # settings in half precision in which it holds too

    def __getitem__(self, key: str) -> Any:
        """As in the JSON."""
        return vars(self)[key]


@dataclass(frozen=True)
class Result:
    """One law's outcome on one subject.

    >>> import compnets, torch
    >>> subject = compnets.Subject(torch.nn.Softmax(dim=1), compnets.features(4))
    >>> (result,) = compnets.check(subject, "causal").results
    >>> result.law, result.outcome, result.evidence
    ('causal', 'falsified', 'counterexample')
    """

    subject: str
    law: str
    outcome: Outcome
    message: str = ""
    counterexample: Counterexample | None = None
    parts: Mapping[str, str] = field(default_factory=dict)
    searched: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    seed: int = 0
    expected_failure: str | None = None  # the reason that the subject gives
    evidence: Evidence | None = None
    proof: Proof | None = None
    not_checked: tuple[str, ...] = ()  # a sentence for each thing that was left out
    variant: str = ""  # which form of the law it is, such as the side of the padding

    @property
    def _standing(self) -> Outcome:
        """The outcome for a gate: an expected failure passes it, and fails it once the law holds."""
        swapped: dict[Outcome, Outcome] = {"falsified": "passed", "passed": "falsified"}
        return swapped.get(self.outcome, self.outcome) if self.expected_failure else self.outcome

    def _as_property(self) -> str:
        """For JUnit XML: the JSON of `check --json`, with the terminal's text."""
        return json.dumps(asdict(self) | {"text": str(self)})

    def __str__(self) -> str:
        return render_result(asdict(self))


@dataclass(frozen=True)
class Report:
    """The results of a check, in the order of its laws. It is true only if all passed.

    >>> import compnets, torch
    >>> subject = compnets.Subject(torch.nn.Linear(4, 4), compnets.features(4, max_len=8))
    >>> report = compnets.check(subject, ["deterministic", "live"], effort=0.1)
    >>> report.outcome, len(report.results), bool(report)
    ('passed', 2, True)
    """

    results: tuple[Result, ...]

    @property
    def outcome(self) -> Outcome:
        return worst(result._standing for result in self.results)

    def raise_for_failure(self) -> None:
        """Raise `CheckFailure` unless every law passed or failed as expected. Inconclusive is no pass."""
        __tracebackhide__ = True
        if self.outcome != "passed":
            failures = [str(result) for result in self.results if result._standing != "passed"]
            raise CheckFailure("\n".join(failures) or "no law was checked")

    def to_dict(self) -> dict[str, Any]:
        """What `compnets check --json` writes."""
        return {
            "format": RESULTS_FORMAT,
            "outcome": self.outcome,
            "results": [asdict(r) for r in self.results],
        }

    def __bool__(self) -> bool:
        return self.outcome == "passed"  # or `assert check(...)` would always pass

    def __str__(self) -> str:
        return "\n".join(map(str, self.results)) or "no law was checked"
