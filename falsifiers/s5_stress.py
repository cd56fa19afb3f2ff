"""Our tracker on groups that are not solvable. Our copy of the paper lacks the appendix on its own test."""

from compnets.models import TRACKERS
from compnets.protocols import Claim, HeldOutPair
from falsifiers._rows import share_certified

PROPERTIES = "tracker"


def runs(scale: str) -> dict[str, HeldOutPair]:
    projected = {"projected": TRACKERS["projected"]}
    if scale == "smoke":
        return {"A5": HeldOutPair(projected, "A5", horizons=[4095], seeds=1)}
    groups = ("A5",) if scale == "quick" else ("A5", "S5")
    return {group: HeldOutPair(projected, group, horizons=[1_048_576]) for group in groups}


CLAIMS = [
    Claim(
        f"certified-{group}",
        f"Every seed of `projected` is certified at every length on {group}",
        kind="guarantee",
        needs=[group],
        measure=share_certified,
        figure=1,
    )
    for group in ("A5", "S5")
]
