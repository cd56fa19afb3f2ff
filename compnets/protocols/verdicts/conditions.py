"""The conditions under which a paper made its claim. It is judged under those, or not at all."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from compnets._support.errors import CompnetsError

REQUIRED = ("model", "data", "start", "budget", "metric", "baselines")

Row = Mapping[str, Any]

_SAME = {True: "yes", False: "no", None: "as far as the paper says"}


@dataclass(frozen=True)
class Condition:
    """One part of an experiment, as the paper has it and as we ran it.

    `what` is "model" (with its size), "data", "start", "budget", "metric", "baselines", or a further name of
    your own. `same` is False if anything that the paper states differs, and that includes supervision or
    fitting that the paper lacks. It is None if nothing differs, but the paper is silent on a part or
    withholds it. Then `ours` says what we chose.

    >>> Condition("budget", paper="500 epochs", ours="8 epochs", same=False).same
    False
    """

    what: str
    _: KW_ONLY
    paper: str
    ours: str
    same: bool | None

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) and text.strip() for text in (self.what, self.paper, self.ours)):
            raise CompnetsError("a condition says in words what it is, what the paper has, and what we ran")
        if not isinstance(self.same, bool | None):
            raise CompnetsError(f"same is True, False or None, not {self.same!r}")


def checked(conditions: object) -> list[Condition]:
    if not (isinstance(conditions, list | tuple) and all(isinstance(c, Condition) for c in conditions)):
        raise CompnetsError("conditions is a list of Condition, or a function of the findings that gives one")
    return list(conditions)


def omissions(conditions: Sequence[Condition]) -> str:
    """Which of the six are not listed, or nothing."""
    listed = {condition.what for condition in conditions}
    if missing := [what for what in REQUIRED if what not in listed]:
        return f"its conditions do not compare our {_joined(missing)} with the paper's"
    return ""


def departures(conditions: Sequence[Condition]) -> str:
    """Which conditions differ from the paper's, or nothing."""
    if different := dict.fromkeys(each.what for each in conditions if each.same is False):
        return f"it departs from the paper in its {_joined(list(different))}"
    return ""


def by_conditions(claims: Sequence[Row]) -> list[list[Row]]:
    """Stored claims in groups that share their conditions. Those that list none are left out."""
    groups: dict[str, list[Row]] = {}
    for claim in claims:
        if claim.get("conditions"):
            groups.setdefault(repr(claim["conditions"]), []).append(claim)
    return list(groups.values())


def condition_rows(conditions: Sequence[Row]) -> list[Row]:
    """Stored conditions, as a table for people."""
    return [
        {
            "condition": each["what"],
            "the paper": each["paper"],
            "ours": each["ours"],
            "same": _SAME[each["same"]],
        }
        for each in conditions
    ]


def _joined(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} and {names[-1]}"
