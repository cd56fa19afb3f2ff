"""Gate C: the diagnostics of Gate B's own trackers as their projection softens.

A temperature has the units of a carrier's distances, and the paper's carrier is withheld. Our scale is not
the paper's, so these are our own questions, about the two ends of the sweep and what degrades together.
"""

from functools import partial
from typing import Any

from compnets.protocols import Claim, Condition, Findings, HeldOutPair, Interval
from falsifiers import _gate_b
from falsifiers._conditions import chosen, followed, unless
from falsifiers._rows import interval, select

PROPERTIES = "tracker"

LENGTHS = [2048, 8192]
COLD, HOT = 0.25, 3.0


def runs(scale: str) -> dict[str, HeldOutPair]:
    lengths, seeds = ([64], 2) if scale == "smoke" else (LENGTHS, _gate_b.SEEDS)
    return {"sweep": _gate_b.tracker_study(horizons=[63], diagnostics=lengths, seeds=seeds)}


def _conditions(run: Findings) -> list[Condition]:
    metric = chosen(
        "metric",
        "Four diagnostics at temperatures from 0.25 to 3, at 2,048 and 8,192 tokens. The distances and the "
        "constraint behind the drift are not disclosed.",
        "A temperature is a multiple of our training temperature. The homomorphism error is the share of "
        "words uv whose label is not the product of the labels of u and v. The drift is the mean of 1 less "
        "the largest entry in the identity's row. The commutator gap is a total variation, from 0 to 1. A "
        "row shows the length that is worse for its claim.",
    )
    lengths = run.config["diagnostics"]
    return [
        *_gate_b.softened(run)[:4],
        unless(lengths != LENGTHS, metric, f"The diagnostics at {lengths} tokens."),
        followed("baselines", "None: the tracker is compared with itself."),
    ]


def _at(temperature: float, measure: str, is_floor: bool, run: Findings) -> Interval | None:
    rows = select(run.tables["diagnostics"], temperature=temperature, measure=measure)
    worst = min if is_floor else max
    return interval(worst(rows, key=lambda row: row["value"]), "value")


def _degrade_together(run: Findings) -> bool:
    """Whether the first temperature at which accuracy falls below a half has also spoiled the others."""
    longest = select(run.tables["diagnostics"], length=max(run.config["diagnostics"]))
    collapsed = [row["temperature"] for row in select(longest, measure="accuracy") if row["value"] < 1 / 2]
    if not collapsed:
        return False
    values = {row["measure"]: row["value"] for row in select(longest, temperature=min(collapsed))}
    return bool(min(values["homomorphism error"], values["state drift"]) > 1 / 2)


def _claim(name: str, statement: str, measure: Any, figure: float, **more: Any) -> Claim:
    usual: dict[str, Any] = {"kind": "question", "needs": ["sweep"], "conditions": _conditions}
    return Claim(name, f"As in Gate C, {statement}?", measure=measure, figure=figure, **usual | more)


def _sweep(runs: dict[str, Findings]) -> list[dict[str, Any]]:
    table: dict[float, dict[str, Any]] = {}
    for run in runs.values():
        for row in select(run.tables["diagnostics"], length=max(run.config["diagnostics"])):
            table.setdefault(row["temperature"], {"T": row["temperature"]})[row["measure"]] = row["value"]
    return list(table.values())


TABLES = {"The sweep at the longer length. In the paper, accuracy has collapsed by T = 0.5": _sweep}

CLAIMS = [
    *(
        _claim(
            name,
            f"{statement} at T = {temperature:g}",
            partial(_at, temperature, measure, is_floor),
            figure,
            margin=0.05,
            direction="at least" if is_floor else "at most",
        )
        for name, statement, temperature, measure, figure, is_floor in (
            ("cold-is-exact", "is the final label right", COLD, "accuracy", 1, True),
            ("cold-composes", "is the homomorphism error near zero", COLD, "homomorphism error", 0, False),
            ("cold-stays", "is the drift near zero", COLD, "state drift", 0, False),
            ("cold-separates", "are commutators far from the identity", COLD, "commutator gap", 1, True),
            ("hot-is-chance", "is accuracy near chance", HOT, "accuracy", 0.06, False),
            ("hot-merges", "has the commutator gap all but closed", HOT, "commutator gap", 0, False),
        )
    ),
    _claim(
        "degrade-together",
        "have the homomorphism error and the drift both passed a half where accuracy first falls below a "
        "half",
        _degrade_together,
        1,
    ),
]
