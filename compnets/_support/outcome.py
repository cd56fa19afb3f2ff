"""The four outcomes that laws and falsifiers share."""

from collections.abc import Iterable
from typing import Literal

Outcome = Literal["passed", "falsified", "inconclusive", "error"]

EXIT_STATUS: dict[Outcome, int] = {"passed": 0, "falsified": 1, "error": 2, "inconclusive": 3}

_WORST_FIRST: tuple[Outcome, ...] = ("error", "falsified", "inconclusive", "passed")


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    """The outcome of several checks together. No check at all is not a pass."""
    return min(outcomes, key=_WORST_FIRST.index, default="inconclusive")
