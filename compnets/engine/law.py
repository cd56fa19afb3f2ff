"""What the engine asks of a law."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from compnets._support.outcome import Outcome
from compnets.engine.result import Counterexample
from compnets.engine.survey import Survey

HOLDS_NOW = "the saved case no longer fails; run `compnets check` to search for others"


@dataclass(frozen=True)
class Search:
    seed: int
    effort: float


@dataclass(frozen=True)
class Evidence:
    """All that is needed to run a failing case again."""

    tensors: Mapping[str, Tensor]
    details: Mapping[str, Any]


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    message: str = ""
    counterexample: Counterexample | None = None
    evidence: Evidence | None = None
    parts: Mapping[str, str] = field(default_factory=dict)
    searched: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


class Law(ABC):
    name: str

    @abstractmethod
    def _search(self, survey: Survey, search: Search) -> Verdict:
        """Look for a counterexample."""

    @abstractmethod
    def _replay(self, survey: Survey, search: Search, evidence: Evidence) -> Verdict:
        """Run a saved counterexample on the model as it is now."""

    def _options(self) -> dict[str, Any]:
        """The arguments that make this law again."""
        return {}

    @classmethod
    def _from_options(cls, options: dict[str, Any]) -> "Law":
        return cls(**options)

    def _reference(self) -> str | None:
        """The name by which another process finds this law."""
        return self.name
