"""Claims as data, and the verdict that a run gives each."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal

from compnets._support.errors import USER_FAULTS, CompnetsError, describe, unknown
from compnets._support.files import write_json
from compnets.protocols.findings import Findings
from compnets.protocols.statistics import Interval, at_least, at_most
from compnets.report.tables import render_table, write_table

CLAIMS_FORMAT = 1

_VERDICTS = {True: "reproduced", False: "not reproduced", None: "inconclusive"}


@dataclass(frozen=True)
class Claim:
    """That a measure is at least, at most or about `figure`, give or take `margin`.

    `measure` is given the findings of the runs that `needs` names, and returns an `Interval`, an exact
    number, or None if they do not settle it. A claim of kind "paper" that fails is a result. A "guarantee"
    of our own, or a "control", that fails means that the harness is wrong.
    """

    name: str
    statement: str
    _: KW_ONLY
    needs: Sequence[str]
    measure: Callable[..., Interval | float | None]
    figure: float
    margin: float = 0.0
    direction: Literal["at least", "at most", "about"] = "at least"
    kind: Literal["paper", "guarantee", "control"] = "paper"
    controls: Sequence[str] = ()
    command: str = ""  # what would test it, for a scale at which it does not run

    def __post_init__(self) -> None:
        if self.direction not in ("at least", "at most", "about"):
            raise unknown("direction", self.direction, ("at least", "at most", "about"))
        if self.kind not in ("paper", "guarantee", "control"):
            raise unknown("kind", self.kind, ("paper", "guarantee", "control"))
        if isinstance(self.needs, str) or isinstance(self.controls, str) or not self.needs:
            raise CompnetsError("needs and controls are lists of names, and needs has at least one")


@dataclass(frozen=True)
class Verdicts:
    """One row a claim. `faults` says why the run cannot be trusted, and is empty if it can."""

    rows: list[dict[str, Any]]
    faults: list[str]

    def __str__(self) -> str:
        shown = ("claim", "kind", "verdict", "expected", "measured", "low", "high", "note")
        table = render_table([{key: row[key] for key in shown} for row in self.rows])
        return "\n".join([table, *(f"FAILED: {fault}" for fault in self.faults)])


def judge_claims(
    claims: Sequence[Claim], runs: Mapping[str, Findings], *, scale: str, out: str | os.PathLike[str]
) -> Verdicts:
    """Give each claim its verdict at this scale, and write them to `claims.json` in `out`."""
    rows = {claim.name: _judge(claim, runs) | {"scale": scale} for claim in claims}
    if len(rows) != len(claims):
        raise CompnetsError("two claims share a name")
    for claim in claims:
        for control in claim.controls:
            if control not in rows:
                raise unknown("control", control, rows)
            if rows[control]["verdict"] != "reproduced" and rows[claim.name]["verdict"] != "not run":
                rows[claim.name] |= {
                    "verdict": "inconclusive",
                    "note": f"its control {control} is {rows[control]['verdict']}",
                }
    faults = [f"{name}: {findings.message}" for name, findings in runs.items() if findings.outcome == "error"]
    for name, row in rows.items():
        if row.pop("broken") or (row["kind"] != "paper" and row["verdict"] not in ("reproduced", "not run")):
            faults.append(f"the {row['kind']} {name} is {row['verdict']}: {row['note'] or row['statement']}")
    if all(row["verdict"] == "not run" for row in rows.values()):
        faults.append("no claim was tested")
    verdicts = Verdicts(list(rows.values()), faults)
    write_table(Path(out), "claims", verdicts.rows)
    write_json(
        Path(out) / "claims.json",
        {"format": CLAIMS_FORMAT, "scale": scale, "claims": verdicts.rows, "faults": faults},
    )
    return verdicts


def _judge(claim: Claim, runs: Mapping[str, Findings]) -> dict[str, Any]:
    expected = f"{claim.direction} {claim.figure:g}" + (f", margin {claim.margin:g}" if claim.margin else "")
    row = {
        "claim": claim.name,
        "kind": claim.kind,
        "statement": claim.statement,
        "verdict": "inconclusive",
        "expected": expected,
    }
    blank = {
        "measured": None,
        "low": None,
        "high": None,
        "figure": claim.figure,
        "margin": claim.margin,
        "note": "",
        "broken": False,
    }
    if missing := [name for name in claim.needs if name not in runs]:
        note = (
            f"run it with: {claim.command}" if claim.command else f"{missing[0]} does not run at this scale"
        )
        return row | blank | {"verdict": "not run", "note": note}
    if failed := [
        name for name in claim.needs if any(cell["status"] != "finished" for cell in runs[name].cells)
    ]:
        return row | blank | {"note": f"cells of {failed[0]} crashed or diverged"}
    try:
        value = claim.measure(*(runs[name] for name in claim.needs))
    except USER_FAULTS as error:
        return row | blank | {"note": f"its measure raised {describe(error)}", "broken": True}
    interval = value if isinstance(value, Interval) or value is None else Interval(*[float(value)] * 3)
    if interval is None or math.isnan(interval.estimate):
        return row | blank | {"note": "the run does not settle it"}
    sides = [at_least(interval, claim.figure - claim.margin)] if claim.direction != "at most" else []
    sides += [at_most(interval, claim.figure + claim.margin)] if claim.direction != "at least" else []
    holds = False if False in sides else None if None in sides else True
    return row | blank | interval.columns("measured") | {"verdict": _VERDICTS[holds]}
