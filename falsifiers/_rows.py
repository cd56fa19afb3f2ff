"""Picking figures out of findings."""

from collections.abc import Mapping, Sequence
from typing import Any

from compnets.protocols import Findings, Interval

Row = Mapping[str, Any]


def select(rows: Sequence[Row], **wanted: object) -> list[Row]:
    if not (found := [row for row in rows if all(row[key] == value for key, value in wanted.items())]):
        raise LookupError(f"no row has {wanted}")
    return found


def one(rows: Sequence[Row], **wanted: object) -> Row:
    (row,) = select(rows, **wanted)
    return row


def interval(row: Row, column: str) -> Interval | None:
    return None if row["low"] is None else Interval(row[column], row["low"], row["high"])


def share_certified(findings: Findings) -> float:
    row = one(findings.tables["models"], model="projected")
    return float(row["certified"] / row["seeds"])
