"""v3 made three changes to v1 at once. Which of them earns its gain on ListOps?

Each arm is trained from scratch, with the rung, the data, the seeds and the search of `cformer-tasks`, whose
v3 it is compared with.
"""

from functools import partial
from typing import Any

from compnets.protocols import Claim, Findings
from falsifiers._ladders import Runs, lead
from falsifiers._rows import audit_table, select
from falsifiers.cformer_tasks import JUMP, LADDERS, LISTOPS_LEAD, WITH_CIRCULATION, difference

PROPERTIES = "cformer"
BUILDS_ON = "cformer-tasks"

NO_CYCLE = "v3 without cycle injection"
_ARMS = {"listops": (NO_CYCLE,), "circulation": (NO_CYCLE,)}
_FIRST_FIX = ("v1.5 without Hodge", "v1.5")
_MORE = {  # what each arm asks
    "v3 in a random basis": "The Hodge projectors beat random ones of their ranks by 3.4 points on ListOps",
    "v3 without separate projections": "Separate projections gain v3 3.4 points on ListOps",
    "v3 without the tile chain": "The chain of tiles gains v3 3.4 points on ListOps",
    "v3 with a tile MLP": "v3 is 3.4 points better on ListOps without an MLP beside its channels",
}


def runs(scale: str) -> Runs:
    found = LADDERS[scale].compare("changes", "ladder", _ARMS, {})
    if scale in ("desk", "paper"):
        found |= LADDERS[scale].compare("first-fix", "ladder", {"listops": _FIRST_FIX}, {})
    if scale == "paper":
        found |= LADDERS[scale].compare("more-changes", "ladder", {"listops": tuple(_MORE)}, {})
    return found


def _unlike_v3(ladder: Findings, listops: Findings, *later: Findings) -> list[str]:
    rows = select(listops.tables["seeds"], model="v3") + select(later[-1].tables["seeds"], task="listops")
    checks = audit_table(
        {f"the arms and v3 differ in their {column}": (rows, column) for column in ("data", "steps")}
    )
    return [check["check"] for check in checks if not check["ok"]]


def _change(name: str, statement: str, first: str, second: str, figure: float, **more: Any) -> Claim:
    settings = {"needs": ["ladder", "listops", "changes"], "audit": _unlike_v3} | more
    return difference(name, statement, "listops", first, second, figure, **settings)


CLAIMS = [
    _change(
        "cycle-causes-jump",
        "Losing the cycle channel is catastrophic on ListOps: it costs at least half the paper's 64 points",
        *("v3", NO_CYCLE, JUMP / 2),
        source="The optimality theorem; the prediction after flaw 2",
        headline="Without the repaired channel, half of those 64 points are lost",
        needs=[*WITH_CIRCULATION, "changes"],
        positive_control=partial(lead, "circulation", "v3", NO_CYCLE),
    ),
    _change(
        "hodge-does-not-help-v1.5",
        "Removing the Hodge decomposition from v1.5 costs nothing on ListOps (it gained 0.6 points)",
        *(*_FIRST_FIX, 0.006),
        margin=LISTOPS_LEAD,
        source="The ablation of the first, wrong fix",
        needs=["ladder", "listops", "first-fix"],
        command="python -m falsifiers cformer-ablation --scale desk",
    ),
    _change(
        "cycle-injection-helps",
        "Cycle injection gains v3 3.4 points on ListOps, as much as its claimed lead",
        *("v3", NO_CYCLE, LISTOPS_LEAD),
        kind="question",
    ),
    *(
        _change(
            arm.removeprefix("v3 ").replace(" ", "-").lower(),
            question,
            *("v3", arm, LISTOPS_LEAD),
            kind="question",
            needs=["ladder", "listops", "more-changes"],
            command="python -m falsifiers cformer-ablation --scale paper --gpu",
        )
        for arm, question in _MORE.items()
    ),
    Claim(
        "arms-matched",
        "The arms have v3's data and steps",
        kind="guarantee",
        needs=["ladder", "listops", "changes"],
        measure=lambda *runs: not _unlike_v3(*runs),
        figure=1,
    ),
]
