"""What came of one trial."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from compnets.engine.judge.cases import Trial
from compnets.engine.judge.comparison import Comparison
from compnets.engine.sandbox.places import Place
from compnets.engine.sandbox.rewriter import NONE_SPARED, Spared

# lossy: only a cast to half precision parts the sides. unresolved: they differ, but not reproducibly.
# unexplained: they agree only with random draws frozen, and we cannot say why.
Status = Literal["held", "violated", "lossy", "unresolved", "unexplained", "not finite", "inapplicable"]


@dataclass(frozen=True)
class Arithmetic:
    """How the two sides are computed."""

    wide: bool = False  # in float64
    rewritten: bool = False  # each operator is watched and, if wide, the model's own casts are overridden
    quantile: float | None = None  # at which random draws are frozen
    spared: Spared = NONE_SPARED  # from that
    jitter: float = 0.0
    jitter_seed: int = 0


@dataclass(frozen=True)
class Judgement:
    status: Status
    comparison: Comparison | None = None
    output: str | None = None  # the leaf, and the position in it, of the worst gap
    position: tuple[int, ...] | None = None
    noise: float = 0.0  # beside a violation; for a trial that held, the gap that was put down to rounding
    precision: str = ""
    arithmetic: Arithmetic = Arithmetic()
    frozen: bool = False  # it held with the random draws frozen, and not under equal seeds alone
    message: str = ""
    place: Place | None = None  # of the fault, where judging has already found it
    fields: Mapping[str, Any] = field(default_factory=dict)  # of the counterexample, from a clause's own test


Violation = tuple[Trial, Judgement]
