"""The top of a report: each paper's headline claims, with a forest plot of claimed against measured."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Row = Mapping[str, Any]

# Claims have units of their own, so each is drawn in multiples of its claimed effect, between these two.
_LEAST, _MOST = -0.75, 2.0
_UNCHOSEN = 8  # claims to show for a paper that marks none as a headline


@dataclass(frozen=True)
class Forest:
    """Places on one row of the plot, in percent of its width."""

    nothing: float
    claimed: float
    tolerated: tuple[float, float]
    measured: float | None
    interval: tuple[float, float] | None
    off_scale: bool


@dataclass(frozen=True)
class Paper:
    title: str
    headlines: list[Row]
    tally: Mapping[str, int]  # of the verdicts on its own claims


def papers(claims: Mapping[str, Row]) -> list[Paper]:
    """From each experiment's `claims.json`. One that names no paper stands under its own name."""
    rows: dict[str, list[Row]] = {}
    for name, judged in claims.items():
        results = [row for row in judged["claims"] if row["kind"] in ("paper", "question")]
        rows.setdefault(judged.get("paper") or name, []).extend(results)
    found = []
    for title, own in rows.items():
        headlines = [row for row in own if row.get("headline")] or own[:_UNCHOSEN]
        tally = Counter(row["verdict"] for row in own if row["kind"] == "paper")
        found += [Paper(title, headlines, dict(tally.most_common()))] if headlines else []
    return found


def forest(claim: Row) -> Forest:
    nothing, figure, margin = claim.get("no_effect", 0.0), claim["figure"], claim["margin"]
    unit = figure - nothing or 2 * margin or 1  # a claim of no effect is drawn in multiples of its margin

    def place(value: float) -> float:
        multiple = min(max((value - nothing) / unit, _LEAST), _MOST)
        return round(100 * (multiple - _LEAST) / (_MOST - _LEAST), 1)

    def span(first: float, second: float) -> tuple[float, float]:
        return min(place(first), place(second)), max(place(first), place(second))

    measured, low, high = claim["measured"], claim["low"], claim["high"]
    return Forest(
        nothing=place(nothing),
        claimed=place(figure),
        tolerated=span(figure - margin, figure + margin),
        measured=None if measured is None else place(measured),
        interval=None if low is None or high is None else span(low, high),
        off_scale=measured is not None and not _LEAST <= (measured - nothing) / unit <= _MOST,
    )
