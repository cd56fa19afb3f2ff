"""Claims as data, and the verdict that a run gives each.

An experiment that could not have seen an effect has not refuted it. So a claim about a difference gets a
verdict only under three conditions: the better arm beats the trivial baselines, the arms pass their audit,
and, to refute it, the same run detects a planted effect of about the claimed size.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from compnets._support.errors import USER_FAULTS, CompnetsError, describe, unknown
from compnets._support.files import write_json
from compnets._support.tables import render_table, write_table
from compnets.protocols.verdicts.findings import Findings
from compnets.protocols.verdicts.statistics import Interval, at_least, at_most, paired_interval

CLAIMS_FORMAT = 1

Direction = Literal["at least", "at most", "about"]
Kind = Literal["paper", "question", "guarantee", "control"]
Measure = Callable[..., Interval | float | None]
Row = dict[str, Any]

REPRODUCED, NOT_REPRODUCED, NOT_TESTABLE = "reproduced", "not reproduced", "not testable at this scale"
INCONCLUSIVE, NOT_RUN = "inconclusive", "not run"

_VERDICTS = {True: REPRODUCED, False: NOT_REPRODUCED, None: INCONCLUSIVE}
_OWN_WORDS = {  # only a paper's claim can be reproduced
    "question": {REPRODUCED: "yes", NOT_REPRODUCED: "no"},
    "guarantee": {REPRODUCED: "holds", NOT_REPRODUCED: "fails"},
    "control": {REPRODUCED: "holds", NOT_REPRODUCED: "fails"},
}
_SIZE_FACTOR = 2  # a planted effect within this factor of the claimed one is "about" its size
_TRIVIAL_ARM = "constant guess"  # of an ablation


@dataclass(frozen=True)
class Claim:
    """That a measure is at least, at most or about `figure`, give or take `margin`.

    `measure` is given the findings of the runs that `needs` names, and returns an `Interval`, an exact
    number, or None if they do not settle it. A "paper" claim or a "question" of our own that fails is a
    result. A "guarantee" or a "control" that fails means that the harness is wrong.

    A claim about a difference gives more functions of the same findings. `competence` is the better arm's
    lead over the strongest trivial baseline. `positive_control` is a planted effect, measured as the claim
    is. `audit` lists the ways in which the arms were not matched.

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

    def __post_init__(self) -> None:
        if self.direction not in get_args(Direction):
            raise unknown("direction", self.direction, get_args(Direction))
        if self.kind not in get_args(Kind):
            raise unknown("kind", self.kind, get_args(Kind))
        if isinstance(self.needs, str) or isinstance(self.controls, str) or not self.needs:
            raise CompnetsError("needs and controls are lists of names, and needs has at least one")
        for name in ("competence", "positive_control", "audit"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise CompnetsError(f"{name} is a function of the same findings as measure")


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
    rows = {claim.name: _judge(claim, runs) | {"scale": scale} for claim in claims}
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


def _judge(claim: Claim, runs: Mapping[str, Findings]) -> Row:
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
        return row | _measured(claim, [runs[name] for name in claim.needs])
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
        **dict.fromkeys(("competent", "control_detected", "audit_holds", "lead", "planted")),
        "broken": False,
    }


def _measured(claim: Claim, runs: Sequence[Findings]) -> Row:
    """The measure, the conditions, and the verdict that they allow."""
    value = _as_interval(claim.measure(*runs))
    holds = None if value is None else _satisfies(value, claim)
    row: Row = {"note": "the run does not settle it"} if value is None else value.columns("measured")
    is_difference, unmet = _is_difference(claim, runs), []
    if is_difference:
        lead = _as_interval(claim.competence(*runs)) if claim.competence else _lead_in_ablations(runs)
        planted = _as_interval(claim.positive_control(*runs)) if claim.positive_control else None
        incompetence, blindness = _incompetence(lead), _blindness(planted, claim)
        row |= {"competent": not incompetence, "control_detected": not blindness}
        row |= {"lead": lead and lead.columns("lead"), "planted": planted and planted.columns("effect")}
        # An effect that was seen needs no control. One that was not does, also where that is the claim.
        saw_effect = holds and not _satisfies(Interval(*[claim.no_effect] * 3), claim)
        unmet += [incompetence] if saw_effect else [incompetence, blindness]
    if is_difference or claim.audit:
        mismatches = _mismatches(claim, runs)
        row["audit_holds"] = not mismatches
        unmet += [f"the audit fails: {mismatch}" for mismatch in mismatches]
    if any(unmet):
        return row | {"verdict": NOT_TESTABLE, "note": "; ".join(filter(None, unmet))}
    return row | {"verdict": _VERDICTS[holds]}


def _as_interval(value: Interval | float | None) -> Interval | None:
    if value is None:
        return None
    interval = value if isinstance(value, Interval) else Interval(*[float(value)] * 3)
    return None if math.isnan(interval.estimate) else interval


def _satisfies(value: Interval, claim: Claim) -> bool | None:
    """None if the interval straddles a bound."""
    sides = []
    if claim.direction != "at most":
        sides.append(at_least(value, claim.figure - claim.margin))
    if claim.direction != "at least":
        sides.append(at_most(value, claim.figure + claim.margin))
    if False in sides:
        return False
    return None if None in sides else True


def _is_difference(claim: Claim, runs: Sequence[Findings]) -> bool:
    if claim.difference is not None:
        return claim.difference
    if claim.competence or claim.positive_control:
        return True
    return claim.kind in ("paper", "question") and any(run.experiment == "ablation" for run in runs)


def _lead_in_ablations(runs: Sequence[Findings]) -> Interval | None:
    """The best arm's lead over an ablation's own trivial score; of several ablations, the least."""
    leads = []
    for run in runs:
        if run.experiment != "ablation":
            continue
        sign = 1 if run.config["higher_is_better"] else -1
        scores: dict[str, list[float]] = {}
        for row in run.tables.get("seeds", ()):
            scores.setdefault(row["arm"], []).append(sign * row["score"])
        if _TRIVIAL_ARM not in scores:
            return None
        trivial = scores.pop(_TRIVIAL_ARM)
        leads.append(paired_interval(max(scores.values(), key=sum), trivial))
    return min(leads, key=lambda lead: lead.low, default=None)


def _incompetence(lead: Interval | None) -> str:
    """Why the arms are too weak for a verdict, or nothing."""
    if lead is None:
        return "no lead over a trivial baseline was measured"
    if lead.low > 0:
        return ""
    return f"the better arm does not clearly beat the trivial baseline (its lead is {_text(lead)})"


def _blindness(planted: Interval | None, claim: Claim) -> str:
    """Why the run has not shown that it could see an effect of the claimed size, or nothing."""
    if planted is None:
        return "no positive control was measured"
    size = max(abs(claim.figure - claim.no_effect), claim.margin)
    low, high = planted.low - claim.no_effect, planted.high - claim.no_effect
    if not (low > 0 or high < 0):
        return f"the positive control was not detected ({_text(planted)})"
    effect = planted.estimate - claim.no_effect
    if effect * (claim.figure - claim.no_effect) < 0:
        return f"the positive control has the wrong sign ({_text(planted)})"
    if abs(effect) < size / _SIZE_FACTOR:
        return f"the positive control is much smaller than the claimed effect ({_text(planted)})"
    # A large control still counts if its interval is narrow enough to have shown the claimed size.
    if size and abs(effect) > size * _SIZE_FACTOR and (high - low) / 2 > size:
        return f"the positive control is too large and too noisy to vouch for this size ({_text(planted)})"
    return ""


def _mismatches(claim: Claim, runs: Sequence[Findings]) -> list[str]:
    """What the claim's own audit found, and what the runs' did of all their arms."""
    own = claim.audit(*runs) if claim.audit else []
    if not isinstance(own, list | tuple):
        raise CompnetsError(f"an audit returns a list of what failed, not {own!r}")
    found = list(own)
    for run in runs:
        if run.outcome == "error":
            found.append(run.message)
        for check in run.tables.get("audit", ()):
            if check.get("ok") is False and check.get("component") is None:
                found.append(f"it is not true that {check.get('check')}")
    return list(dict.fromkeys(found))


def _text(interval: Interval) -> str:
    if not math.isfinite(interval.high - interval.low):
        return f"{interval.estimate:.3g}, from too few seeds for an interval"
    return f"{interval.estimate:.3g}, from {interval.low:.3g} to {interval.high:.3g}"
