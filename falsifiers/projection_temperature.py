"""Gate C: the tracker's diagnostics as its projection softens.

Temperature has the units of a carrier's distances, and the paper's carrier is withheld. So the claims compare
the two ends of the sweep, and none names a threshold. Softening a readout alone could never change its
answer, so this is the tracker whose projection feeds its next step.
"""

from functools import partial

from compnets.models import TRACKERS
from compnets.protocols import Claim, Findings, HeldOutPair, Interval
from falsifiers._rows import interval, select

PROPERTIES = "tracker"

LENGTHS = {"smoke": [64], "quick": [512], "desk": [2048], "paper": [2048, 8192]}
COLD, HOT = 0.25, 3.0


def runs(scale: str) -> dict[str, HeldOutPair]:
    seeds = {"smoke": 2, "quick": 3}.get(scale, 5)
    model = {"projected": TRACKERS["projected"]}
    return {"sweep": HeldOutPair(model, horizons=[63], diagnostics=LENGTHS[scale], seeds=seeds)}


def _at(temperature: float, measure: str, run: Findings) -> Interval | None:
    """At the longest length of the run."""
    return interval(select(run.tables["diagnostics"], temperature=temperature, measure=measure)[-1], "value")


def _degrade_together(run: Findings) -> bool:
    """Whether the first temperature at which accuracy falls below a half has also spoiled the others."""
    accuracies = select(run.tables["diagnostics"], measure="accuracy", length=max(run.config["diagnostics"]))
    collapsed = [row["temperature"] for row in accuracies if row["value"] < 1 / 2]
    if not collapsed:
        return False
    others = (_at(min(collapsed), measure, run) for measure in ("homomorphism error", "state drift"))
    return all(each is not None and each.low > 1 / 2 for each in others)


CLAIMS = [
    *(
        Claim(
            name,
            f"At the {'lowest' if temperature == COLD else 'highest'} temperature {statement}",
            source="Gate C; §6.3",
            needs=["sweep"],
            measure=partial(_at, temperature, measure),
            figure=figure,
            margin=0.05,
            direction="at least" if is_floor else "at most",
        )
        for name, statement, temperature, measure, figure, is_floor in (
            ("cold-is-exact", "the final token is right", COLD, "accuracy", 1, True),
            ("cold-composes", "the homomorphism error is near zero", COLD, "homomorphism error", 0, False),
            ("cold-stays", "the state does not drift", COLD, "state drift", 0, False),
            ("cold-separates", "commutators are far from the identity", COLD, "commutator gap", 1, True),
            ("hot-is-chance", "accuracy is near chance", HOT, "accuracy", 0.06, False),
            ("hot-does-not-compose", "the homomorphism error is large", HOT, "homomorphism error", 0.5, True),
            ("hot-drifts", "the state has drifted", HOT, "state drift", 0.5, True),
            ("hot-merges", "the commutator gap has all but closed", HOT, "commutator gap", 0, False),
        )
    ),
    Claim(
        "degrade-together",
        "Where accuracy collapses, the homomorphism error and the drift have risen with it",
        source="Gate C; §6.3",
        needs=["sweep"],
        measure=_degrade_together,
        figure=1,
    ),
]
