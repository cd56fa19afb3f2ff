"""What a law hands back to `check`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from compnets._support.outcome import Outcome
from compnets.engine.results.result import Counterexample, Evidence, Proof

HOLDS_NOW = "the saved case no longer fails; run `compnets check` to search for others"


@dataclass(frozen=True)
class Witness:
    """All that is needed to run a failing case again."""

    tensors: Mapping[str, Tensor]
    details: Mapping[str, Any]


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    message: str = ""
    counterexample: Counterexample | None = None
    witness: Witness | None = None
    parts: Mapping[str, str] = field(default_factory=dict)
    searched: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    proof: Proof | None = None
    not_checked: tuple[str, ...] = ()
    variant: str = ""

    @property
    def evidence(self) -> Evidence | None:
        if self.proof and self.outcome == "passed":
            return "proved" if self.proof.every_size else "bounded"
        kinds: dict[Outcome, Evidence] = {"passed": "searched", "falsified": "counterexample"}
        return kinds.get(self.outcome)
