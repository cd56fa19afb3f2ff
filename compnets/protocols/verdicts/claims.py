"""Claims as data, and the verdict that a run gives each.

A claim's measure says on which side of its figure the run fell. That becomes a verdict only if nothing
objects. A paper's claim must have been run under the paper's conditions (conditions.py). A claim about a
difference needs arms that beat the trivial baselines, a passed audit and, to refute it, a planted effect that
was detected (differences.py). Any claim may add checks of convergence, the oracle and room (checks.py).
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from compnets._support.errors import USER_FAULTS, CompnetsError, describe, unknown
from compnets._support.files import write_json
from compnets._support.tables import render_table, write_table
from compnets.protocols.verdicts import differences
from compnets.protocols.verdicts.checks import Curves, Oracle, Room
from compnets.protocols.verdicts.conditions import Condition, checked, departures, omissions
from compnets.protocols.verdicts.findings import Findings
from compnets.protocols.verdicts.statistics import Interval, at_least, at_most

CLAIMS_FORMAT = 1

Direction = Literal["at least", "at most", "about"]
Kind = Literal["paper", "question", "guarantee", "control"]
Measure = Callable[..., Interval | float | None]
Row = dict[str, Any]
Check = TypeVar("Check")

REPRODUCED, NOT_REPRODUCED, NOT_TESTABLE = "reproduced", "not reproduced", "not testable at this scale"
INCONCLUSIVE, NOT_RUN = "inconclusive", "not run"

_VERDICTS = {True: REPRODUCED, False: NOT_REPRODUCED, None: INCONCLUSIVE}
_OWN_WORDS = {  # only a paper's claim can be reproduced
    "question": {REPRODUCED: "yes", NOT_REPRODUCED: "no"},
    "guarantee": {REPRODUCED: "holds", NOT_REPRODUCED: "fails"},
    "control": {REPRODUCED: "holds", NOT_REPRODUCED: "fails"},
}
_FUNCTIONS = ("competence", "positive_control", "audit", "convergence", "oracle", "room")
_UNCHECKED = {  # what a claim about a difference has not shown, if it does not give that function
    "convergence": "The arms may not have converged, so the verdict is about this budget alone.",
    "oracle": "No right answer was scored, so the metric is taken on trust.",
    "room": "The claimed effect was not compared with the room between the trivial baseline and the ceiling.",
}


@dataclass(frozen=True)
class Claim:
    """That a measure is at least, at most or about `figure`, give or take `margin`.

    `measure` is given the findings of the runs that `needs` names, and returns an `Interval`, an exact
    number, or None if they do not settle it. A "paper" claim or a "question" of our own that fails is a
    result. A "guarantee" or a "control" that fails means that the harness is wrong.

    A claim about a difference gives more functions of the same findings. `competence` is the better arm's
    lead over the strongest trivial baseline. `positive_control` is a planted effect, measured as the claim
    is. `audit` lists the ways in which the arms were not matched. `convergence` gives `Curves`, and declares
    that the claim is about converged scores. `oracle` gives an `Oracle`, and `room` gives a `Room`.

    A "paper" claim that names its `source` or its paper must list its six `conditions`, and it gets a
    verdict only if none of them differs. They may be a function of the findings, and so follow the scale.

    >>> import tempfile
    >>> claim = Claim(
    ...     "gain", "The new layer gains 5 points", needs=["run"], figure=0.05,
    ...     measure=lambda run: Interval(0.0, -0.01, 0.01),
    ...     competence=lambda run: Interval(0.0, -0.02, 0.02),
    ... )
    >>> with tempfile.TemporaryDirectory() as out:
    ...     judge_claims([claim], {"run": Findings("passed")}, scale="tiny", out=out).rows[0]["verdict"]
    'not testable at this scale'
    """

    name: str
    statement: str
    _: KW_ONLY
    needs: Sequence[str]
    measure: Measure
    figure: float
    margin: float = 0.0
    direction: Direction = "at least"
    kind: Kind = "paper"
    controls: Sequence[str] = ()
    command: str = ""  # what would test it, for a scale at which it does not run
    source: str = ""  # the paper's section or table
    headline: str = ""  # the claim in plain words, for the overview of a report
    competence: Measure | None = None
    positive_control: Measure | None = None
    audit: Callable[..., Sequence[str]] | None = None
    no_effect: float = 0.0  # what the measure gives when the arms do not differ: 1 for a ratio
    difference: bool | None = None  # by default, if it gives a competence or a control, or reads an ablation
    conditions: Sequence[Condition] | Callable[..., Sequence[Condition]] = ()
    convergence: Callable[..., Curves] | None = None
    oracle: Callable[..., Oracle] | None = None
    room: Callable[..., Room] | None = None

    def __post_init__(self) -> None:
        if self.direction not in get_args(Direction):
            raise unknown("direction", self.direction, get_args(Direction))
        if self.kind not in get_args(Kind):
            raise unknown("kind", self.kind, get_args(Kind))
        if isinstance(self.needs, str) or isinstance(self.controls, str) or not self.needs:
            raise CompnetsError("needs and controls are lists of names, and needs has at least one")
        for name in _FUNCTIONS:
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise CompnetsError(f"{name} is a function of the same findings as measure")
        if not callable(self.conditions):
            checked(self.conditions)


@dataclass(frozen=True)
class Verdicts:
    """One row a claim. `faults` says why the run cannot be trusted, and is empty if it can."""

    rows: list[dict[str, Any]]
    faults: list[str]

    def __str__(self) -> str:
        shown = ("claim", "kind", "verdict", "expected", "measured", "low", "high", "note")
        table = render_table([{key: row[key] for key in shown} for row in as_shown(self.rows)])
        return "\n".join([table, *(f"FAILED: {fault}" for fault in self.faults)])


def as_shown(rows: Sequence[Mapping[str, Any]]) -> list[Row]:
    """Stored rows, with each verdict in the words of its kind: a control holds or fails."""
    return [{**row, "verdict": _in_words(row["kind"], row["verdict"])} for row in rows]


def judge_claims(
    claims: Sequence[Claim],
    runs: Mapping[str, Findings],
    *,
    scale: str,
    out: str | os.PathLike[str],
    paper: str = "",
) -> Verdicts:
    """Give each claim its verdict at this scale, and write them to `claims.json` in `out`.

    A report puts the claims of one `paper` together.

    >>> import tempfile
    >>> claim = Claim("exact", "No word is missed", needs=["run"], measure=lambda run: 0.98, figure=1)
    >>> with tempfile.TemporaryDirectory() as out:
    ...     judge_claims([claim], {"run": Findings("passed")}, scale="tiny", out=out).rows[0]["verdict"]
    'not reproduced'
    """
    rows = {claim.name: _judge(claim, runs, paper) | {"scale": scale} for claim in claims}
    if len(rows) != len(claims):
        raise CompnetsError("two claims share a name")
    for claim in claims:
        for control in claim.controls:
            if control not in rows:
                raise unknown("control", control, rows)
            if rows[control]["verdict"] != REPRODUCED and rows[claim.name]["verdict"] != NOT_RUN:
                note = f"its control {control} {_predicate(rows[control])}"
                rows[claim.name] |= {"verdict": INCONCLUSIVE, "note": note}
    faults = [f"{name}: {findings.message}" for name, findings in runs.items() if findings.outcome == "error"]
    for name, row in rows.items():
        must_hold = row["kind"] in ("guarantee", "control")
        if row.pop("broken") or (must_hold and row["verdict"] not in (REPRODUCED, NOT_RUN)):
            faults.append(f"the {row['kind']} {name} {_predicate(row)}: {row['note'] or row['statement']}")
        row["shown"] = _in_words(row["kind"], row["verdict"])
    if all(row["verdict"] == NOT_RUN for row in rows.values()):
        faults.append("no claim was tested")
    verdicts = Verdicts(list(rows.values()), faults)
    write_table(Path(out), "claims", as_shown(verdicts.rows))
    write_json(
        Path(out) / "claims.json",
        {"format": CLAIMS_FORMAT, "paper": paper, "scale": scale, "claims": verdicts.rows, "faults": faults},
    )
    return verdicts


def _in_words(kind: str, verdict: str) -> str:
    return _OWN_WORDS.get(kind, {}).get(verdict, verdict)


def _predicate(row: Row) -> str:
    words = _in_words(row["kind"], row["verdict"])
    return words if words in ("holds", "fails") else f"is {row['verdict']}"


def _judge(claim: Claim, runs: Mapping[str, Findings], paper: str) -> Row:
    row = _blank_row(claim)
    if missing := [name for name in claim.needs if name not in runs]:
        note = f"it needs the run {missing[0]}, which was not made"
        if claim.command:
            note = f"run it with: {claim.command}"
        return row | {"verdict": NOT_RUN, "note": note}
    for name in claim.needs:
        if any(cell["status"] != "finished" for cell in runs[name].cells):
            return row | {"note": f"cells of {name} crashed or diverged"}
    try:
        return row | _measured(claim, [runs[name] for name in claim.needs], paper)
    except USER_FAULTS as error:
        return row | {"note": f"its measure raised {describe(error)}", "broken": True}


def _blank_row(claim: Claim) -> Row:
    expected = f"{claim.direction} {claim.figure:g}"
    if claim.margin:
        expected += f", margin {claim.margin:g}"
    return {
        "claim": claim.name,
        "kind": claim.kind,
        "statement": claim.statement,
        "verdict": INCONCLUSIVE,
        "expected": expected,
        **dict.fromkeys(("measured", "low", "high")),
        "figure": claim.figure,
        "margin": claim.margin,
        "note": "",
        "needs": list(claim.needs),
        "source": claim.source,
        "headline": claim.headline,
        "no_effect": claim.no_effect,
        "conditions": [] if callable(claim.conditions) else [asdict(each) for each in claim.conditions],
        **dict.fromkeys(("competent", "control_detected", "audit_holds", "lead", "planted")),
        **dict.fromkeys(("converged", "oracle_wins", "has_room")),
        "not_checked": [],
        "broken": False,
    }


def _measured(claim: Claim, runs: Sequence[Findings], paper: str) -> Row:
    """The measure, and the verdict that the conditions and the checks allow."""
    value = _as_interval(claim.measure(*runs))
    holds = None if value is None else _satisfies(value, claim)
    row: Row = {} if value is None else value.columns("measured")
    conditions = checked(claim.conditions(*runs) if callable(claim.conditions) else claim.conditions)
    row["conditions"] = [asdict(each) for each in conditions]

    objections, remarks = [], []
    if claim.kind == "paper" and (claim.source or paper or conditions):
        objections += [omissions(conditions), departures(conditions)]
    else:
        remarks.append(departures(conditions))
    is_difference = _is_difference(claim, runs)
    if is_difference:
        objections += _check_difference(claim, runs, holds, row)
        row["not_checked"] = [text for name, text in _UNCHECKED.items() if getattr(claim, name) is None]
    if is_difference or claim.audit:
        objections += _check_audits(claim, runs, row)
    for key, objection in _checks(claim, runs, value, is_difference).items():
        row[key] = not objection
        objections.append(objection)

    if value is None and not any(objections):
        remarks.append("the run does not settle it")
    verdict = NOT_TESTABLE if any(objections) else _VERDICTS[holds]
    return row | {"verdict": verdict, "note": "; ".join(filter(None, objections + remarks))}


def _check_difference(claim: Claim, runs: Sequence[Findings], holds: bool | None, row: Row) -> list[str]:
    """It notes in `row` what it measured, and returns its objections."""
    lead = _as_interval(claim.competence(*runs)) if claim.competence else differences.lead_in_ablations(runs)
    planted = _as_interval(claim.positive_control(*runs)) if claim.positive_control else None
    incompetence = differences.incompetence(lead)
    blindness = differences.blindness(planted, claim.figure, claim.margin, claim.no_effect)
    row |= {"competent": not incompetence, "control_detected": not blindness}
    row |= {"lead": lead and lead.columns("lead"), "planted": planted and planted.columns("effect")}
    # An effect that was seen needs no control. One that was not does, also where that is the claim.
    if holds and not _satisfies(Interval(*[claim.no_effect] * 3), claim):
        return [incompetence]
    return [incompetence, blindness]


def _check_audits(claim: Claim, runs: Sequence[Findings], row: Row) -> list[str]:
    own = claim.audit(*runs) if claim.audit else []
    if not isinstance(own, list | tuple):
        raise CompnetsError(f"an audit returns a list of what failed, not {own!r}")
    mismatches = dict.fromkeys([*own, *differences.failed_audits(runs)])
    row["audit_holds"] = not mismatches
    return [f"the audit fails: {mismatch}" for mismatch in mismatches]


def _checks(
    claim: Claim, runs: Sequence[Findings], value: Interval | None, is_difference: bool
) -> dict[str, str]:
    """The objection of each check that the claim gives, by its key in the row."""
    found = {}
    least, most = _bounds(claim)
    if claim.convergence and value is not None:
        # The first arm could overturn a verdict that rests on the measure's being below some bound.
        found["converged"] = _given(claim.convergence, Curves, runs).objection(
            first_loses=any(value.estimate <= bound < math.inf for bound in (least, most)),
            second_loses=any(value.estimate >= bound > -math.inf for bound in (least, most)),
        )
    if claim.oracle:
        found["oracle_wins"] = _given(claim.oracle, Oracle, runs).objection()
    if claim.room:
        room = _given(claim.room, Room, runs)
        smallest = min(max(claim.no_effect, least), most)  # the least effect that would bear the claim out
        if not is_difference:
            found["has_room"] = room.objection_to_score(least, most)
        elif claim.no_effect == 1 and smallest > 0:
            found["has_room"] = room.objection_to_ratio(max(smallest, 1 / smallest))
        else:
            found["has_room"] = room.objection_to_difference(abs(smallest - claim.no_effect))
    return found


def _given(function: Callable[..., Check], kind: type[Check], runs: Sequence[Findings]) -> Check:
    if not isinstance(returned := function(*runs), kind):
        raise CompnetsError(f"a check returned {type(returned).__name__}, where {kind.__name__} is needed")
    return returned


def _bounds(claim: Claim) -> tuple[float, float]:
    """The least and the most that the measure may be, if the claim is true."""
    least = -math.inf if claim.direction == "at most" else claim.figure - claim.margin
    most = math.inf if claim.direction == "at least" else claim.figure + claim.margin
    return least, most


def _as_interval(value: Interval | float | None) -> Interval | None:
    if value is None:
        return None
    interval = value if isinstance(value, Interval) else Interval(*[float(value)] * 3)
    return None if math.isnan(interval.estimate) else interval


def _satisfies(value: Interval, claim: Claim) -> bool | None:
    """None if the interval straddles a bound."""
    least, most = _bounds(claim)
    sides = [at_least(value, least), at_most(value, most)]
    if False in sides:
        return False
    return None if None in sides else True


def _is_difference(claim: Claim, runs: Sequence[Findings]) -> bool:
    if claim.difference is not None:
        return claim.difference
    if claim.competence or claim.positive_control:
        return True
    return claim.kind in ("paper", "question") and any(run.experiment == "ablation" for run in runs)
