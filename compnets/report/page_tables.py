"""A table as a page shows it: plain headings, no empty column, and each interval beside its estimate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from compnets._support.tables import Rows, columns, is_numeric, show

MOST_ROWS = 500

_HEADINGS = {
    "ok": "Holds",
    "exact_rate_low": "Share of exact seeds, at least",
    "from_prefix": "Loss from the prefix alone",
    "teacher_forced": "Teacher-forced loss",
    "apart": "Mean difference a token",
    "unigram": "Unigram loss",
    "chamfer": "Chamfer error",
    "chamfer_to_mean": "Chamfer error to the mean loop",
    "ordered": "Ordered error",
    "validation": "Validation accuracy",
    "shortcut": "Best shortcut",
    "start": "Score at the start",
    "data": "Checksum of the data",
}


@dataclass(frozen=True)
class Column:
    key: str
    heading: str
    numeric: bool
    limits: tuple[str, str] | None  # the keys of its interval

    def interval(self, row: Mapping[str, Any]) -> str:
        low, high = (row.get(key) for key in self.limits or ("", ""))
        if low is None or high is None or low == high:
            return ""
        return f"{show(low)} to {show(high)}"


def page_columns(rows: Rows) -> list[Column]:
    names = columns(rows)
    limits = _limits(names)
    folded = {key for pair in limits.values() for key in pair}
    return [
        Column(name, heading(name), is_numeric(rows, name), limits.get(name))
        for name in names
        if name not in folded and any(show(row.get(name)) for row in rows)
    ]


def heading(name: str) -> str:
    words = name.replace("_", " ")
    return _HEADINGS.get(name, words[:1].upper() + words[1:])


def within_bounds(rows: Rows, metric: object) -> Rows:
    """Student's interval knows no bounds, and an accuracy lies between 0 and 1.

    `metric` is the name of what the run calls a score.
    """
    limits = _limits(columns(rows))
    rates = [name for name in limits if name == "accuracy" or (name == "score" and metric == "accuracy")]
    clipped = [dict(row) for row in rows]
    for name in rates:
        for row in clipped:
            numbers = [key for key in limits[name] if isinstance(row.get(key), float)]
            if isinstance(row.get(name), int | float) and 0 <= row[name] <= 1:  # else it is in percent
                row |= {key: min(max(row[key], 0.0), 1.0) for key in numbers}
    return clipped


def _limits(names: list[str]) -> dict[str, tuple[str, str]]:
    """`low` and `high` belong to the column before them, and `x_low` and `x_high` to `x`."""
    found = {}
    for name, *following in zip(names, [*names[1:], ""], [*names[2:], "", ""], strict=False):
        if following == ["low", "high"]:
            found[name] = ("low", "high")
        elif f"{name}_low" in names and f"{name}_high" in names:
            found[name] = (f"{name}_low", f"{name}_high")
    return found
