"""Picking figures out of findings."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from compnets.protocols import Findings, Interval, paired_interval

Row = Mapping[str, Any]
Results = Mapping[str, Mapping[int, Row]]


def select(rows: Sequence[Row], **wanted: object) -> list[Row]:
    if not (found := [row for row in rows if all(row[key] == value for key, value in wanted.items())]):
        raise LookupError(f"no row has {wanted}")
    return found


def one(rows: Sequence[Row], **wanted: object) -> Row:
    (row,) = select(rows, **wanted)
    return row


def interval(row: Row, column: str) -> Interval | None:
    return None if row["low"] is None else Interval(row[column], row["low"], row["high"])


def over_seeds(values: Sequence[float]) -> Interval:
    return paired_interval(values, [0.0] * len(values))


def as_rate(rate: Interval) -> Interval:
    """Student's interval knows no bounds, and a rate lies between 0 and 1."""
    if not math.isfinite(rate.high - rate.low):
        return rate
    return Interval(rate.estimate, max(rate.low, 0.0), min(rate.high, 1.0))


def ratio(above: Sequence[float], below: Sequence[float]) -> Interval:
    """The geometric mean of the seeds' ratios."""
    logs = paired_interval([math.log(value) for value in above], [math.log(value) for value in below])
    return Interval(*(math.exp(value) if value < 700 else math.inf for value in logs))


def by_seed(findings: Findings, column: str, **wanted: object) -> list[float]:
    return [row[column] for row in select(findings.tables["seeds"], **wanted)]


def difference(findings: Findings, column: str, first: Row, second: Row) -> Interval:
    """`column` in the rows that match `first`, less that in those that match `second`, paired by seed."""
    return paired_interval(by_seed(findings, column, **first), by_seed(findings, column, **second))


def seed_rows(results: Results, *names: str) -> list[Row]:
    """A row for each cell. An arm called "a/b" fills the two columns `names`."""
    return [
        dict(zip(names, arm.split("/"), strict=True))
        | {"seed": seed}
        | {key: value for key, value in cell.items() if not isinstance(value, list | dict)}
        for arm, cells in results.items()
        for seed, cell in cells.items()
    ]


def effect(component: str, measure: str, findings: Findings) -> Interval | None:
    """One contrast of an ablation, unless its audit failed."""
    sound = all(row["ok"] for row in findings.tables["audit"] if row["component"] in (None, component))
    return interval(one(findings.rows, component=component, measure=measure), "effect") if sound else None


def audit_table(checks: Mapping[str, tuple[Sequence[Row], str]]) -> list[Row]:
    """Each check names some rows and a column, which must have one value in all the rows of a seed."""
    table: list[Row] = []
    for check, (rows, column) in checks.items():
        seeds = {row["seed"] for row in rows}
        table.append({"check": check, "ok": len({(row["seed"], row[column]) for row in rows}) == len(seeds)})
    return table


def averaged(rows: Sequence[Row], keys: Sequence[str], column: str, *, rate: bool = False) -> list[Row]:
    """One row for each value of `keys`: `column`'s interval over seeds, and the mean of other numbers."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    table: list[Row] = []
    for values, group in groups.items():
        spread = over_seeds([row[column] for row in group])
        numbers = [name for name, value in group[0].items() if isinstance(value, int | float)]
        others = [name for name in numbers if name not in (*keys, column, "seed")]
        table.append(
            dict(zip(keys, values, strict=True))
            | (as_rate(spread) if rate else spread).columns(column)
            | {name: statistics.mean(row[name] for row in group) for name in others}
        )
    return table


def share_certified(findings: Findings) -> float:
    row = one(findings.tables["models"], model="projected")
    return float(row["certified"] / row["seeds"])
