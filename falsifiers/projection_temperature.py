"""Gate C: the tracker's diagnostics as its projection softens.

Temperature has the units of a carrier's distances, and the paper's carrier is withheld. So the claims at
a named temperature test whether ours happens to behave alike, and those on the trend test the mechanism.
"""

from functools import partial
from typing import Literal

from compnets.models import TRACKERS
from compnets.protocols import Claim, Findings, HeldOutPair, Interval
from falsifiers._rows import interval, select

PROPERTIES = "tracker"

LENGTHS = {"smoke": [64], "quick": [2048], "paper": [2048, 8192]}


def runs(scale: str) -> dict[str, HeldOutPair]:
    return {
        "sweep": HeldOutPair(
            {"projected": TRACKERS["projected"]},
            horizons=[63],
            diagnostics=LENGTHS[scale],
            seeds=2 if scale == "smoke" else 5,
        )
    }


def _at(temperature: float, measure: str, findings: Findings) -> Interval | None:
    """At the longest length of the run."""
    return interval(
        select(findings.tables["diagnostics"], temperature=temperature, measure=measure)[-1], "value"
    )


def _claim(
    name: str,
    statement: str,
    temperature: float,
    measure: str,
    figure: float,
    direction: Literal["at least", "at most"],
) -> Claim:
    return Claim(
        name,
        statement,
        needs=["sweep"],
        measure=partial(_at, temperature, measure),
        figure=figure,
        margin=0.05,
        direction=direction,
    )


CLAIMS = [
    _claim("cold-is-exact", "At T = 0.25 the final token is right", 0.25, "accuracy", 1, "at least"),
    _claim(
        "cold-composes",
        "At T = 0.25 the homomorphism error is near zero",
        0.25,
        "homomorphism error",
        0,
        "at most",
    ),
    _claim("cold-stays", "At T = 0.25 the state does not drift", 0.25, "state drift", 0, "at most"),
    _claim(
        "cold-separates",
        "At T = 0.25 commutators are far from the identity",
        0.25,
        "commutator gap",
        1,
        "at least",
    ),
    _claim("collapse-at-half", "Accuracy has collapsed by T = 0.5", 0.5, "accuracy", 0.04, "at most"),
    _claim("soft-fails", "At T = 1 the final token is wrong", 1.0, "accuracy", 0.06, "at most"),
    _claim("hot-is-chance", "At T = 3 accuracy is near chance", 3.0, "accuracy", 0.06, "at most"),
    _claim(
        "hot-does-not-compose",
        "At T = 3 the homomorphism error is large",
        3.0,
        "homomorphism error",
        0.5,
        "at least",
    ),
    _claim("hot-drifts", "At T = 3 the state has drifted", 3.0, "state drift", 0.5, "at least"),
    _claim(
        "hot-merges",
        "At T = 3 the commutator gap has decayed by half or more",
        3.0,
        "commutator gap",
        0.5,
        "at most",
    ),
]
