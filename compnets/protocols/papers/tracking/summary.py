"""From the cells of a held-out pair run to its tables and its verdict."""

from collections.abc import Mapping, Sequence
from typing import Any

from compnets._support.outcome import Outcome, worst
from compnets.protocols.papers.tracking.arm import Arm
from compnets.protocols.papers.tracking.diagnostics import MEASURES
from compnets.protocols.runner.experiment import Results
from compnets.protocols.verdicts.findings import Findings, Plot
from compnets.protocols.verdicts.statistics import Interval, clopper_pearson, mean_interval
from compnets.tasks.split import Split

LEARNED = 0.99  # of fresh words from the training distribution
_LEAKS = (
    "training words with a held-out pattern",
    "test words without every pattern",
    "test words that are training words",
)

Cells = Mapping[int, Mapping[str, Any]]
Row = dict[str, Any]


def summarise(arms: Mapping[str, Arm], dropped: int, results: Results) -> Findings:
    finished = {name: cells for name, cells in results.items() if cells}
    split = next(iter(arms.values())).split
    every_cell = [cell for cells in finished.values() for cell in cells.values()]
    models = [_model_row(name, arms[name], cells) for name, cells in finished.items()]
    rows = [row for name, cells in finished.items() for row in _horizon_rows(name, arms[name], cells)]
    audit = {check: sum(cell["audit"][check] for cell in every_cell) for check in every_cell[0]["audit"]}
    audit |= {"rows of the file dropped for a held-out pattern": dropped} if dropped else {}
    first = next(iter(finished.values())).values()
    tables: dict[str, Sequence[Row]] = {
        "models": [{key: value for key, value in row.items() if key != "reason"} for row in models],
        "baselines": _baselines(split, finished),
        "audit": [{"check": check, "count": count} for check, count in audit.items()],
        "specificity": [
            {
                "change": change,
                **_clipped(mean_interval([cell["specificity"][change] for cell in first])).columns("rate"),
            }
            for change in every_cell[0]["specificity"]
        ],
        "diagnostics": [
            row for name, cells in finished.items() for row in _diagnostic_rows(name, arms[name], cells)
        ],
        "seeds": [
            {
                "model": name,
                "seed": seed,
                "supervision": arms[name].supervision,
                "validation": _validation(cell),
                "horizon": test["horizon"],
                "accuracy": test["correct"] / test["total"],
                "certified": cell["certified"],
                "search": cell["search"],
            }
            for name, cells in finished.items()
            for seed, cell in cells.items()
            for test in cell["horizons"]
        ],
    }
    outcome = worst(row["outcome"] for row in models)
    message = f"{split.group.name} without {split}. " + " ".join(
        f"{row['model']}: {row['reason']}" for row in models
    )
    if leaks := [f"{audit[check]} {check}" for check in _LEAKS if audit[check]]:
        outcome, message = "error", f"The split leaks, so no score counts: {', '.join(leaks)}."
    plots = [
        Plot(
            "Accuracy against horizon, with 95% intervals",
            "horizon",
            "accuracy",
            by="model",
            tables=["rows", "baselines"],
            log_x=True,
        )
    ]
    for name, length in dict.fromkeys(
        (row["model"], row["length"]) for row in tables["diagnostics"] if row["temperature"]
    ):
        plots.append(
            Plot(
                f"{name} at length {length:,}: diagnostics against temperature",
                "temperature",
                "value",
                by="measure",
                tables=["diagnostics"],
                where={"model": name, "length": length},
            )
        )
    counterexamples = [
        {"model": name, "seed": seed, "length": len(found["word"]), **found, "found": cell["search"]}
        for name, cells in finished.items()
        for seed, cell in cells.items()
        if (found := cell["counterexample"])
    ]
    certified = {name: sum(cell["certified"] for cell in cells.values()) for name, cells in results.items()}
    return Findings(
        outcome,
        message,
        rows,
        tables=tables,
        plots=plots,
        counterexamples=counterexamples,
        extra={"certified": certified},
    )


def _validation(cell: Mapping[str, Any]) -> float:
    return float(cell["validation"][0] / cell["validation"][1])


def _model_row(name: str, arm: Arm, cells: Cells) -> Row:
    learned = [cell for cell in cells.values() if _validation(cell) >= LEARNED]
    exact = [
        cell
        for cell in learned
        if not cell["counterexample"] and all(h["correct"] == h["total"] for h in cell["horizons"])
    ]
    certified, seeds = sum(cell["certified"] for cell in cells.values()), len(cells)
    validation = sum(map(_validation, cells.values())) / seeds
    outcome: Outcome
    if len(exact) < len(learned):
        outcome, reason = (
            "falsified",
            f"{len(learned) - len(exact)} of {seeds} seeds learned the training distribution "
            "and still answered wrongly.",
        )
    elif len(learned) < seeds:
        outcome = "inconclusive"
        reason = (
            f"{seeds - len(learned)} of {seeds} seeds did not learn the training distribution (mean "
            f"accuracy {validation:.0%} there) on the {arm.budget.name} budget."
        )
    else:
        proof = (
            f"{certified} of {seeds} seeds are certified at every length"
            if certified
            else "as a black box it was searched, not certified"
        )
        outcome, reason = "passed", f"every test word was right, and {proof}."
        if certified:
            reach = min(max(arm.horizons), arm.forward_limit)
            reason += f" This is its automaton, which its forward matched on words of up to {reach:,} tokens."
    budget = arm.budget
    return {
        "model": name,
        "outcome": outcome,
        "supervision": arm.supervision,
        "budget": f"{budget.name}: {budget.words} x {budget.length}, {budget.steps} steps",
        "validation": validation,
        "seeds": seeds,
        "learned": len(learned),
        "exact": len(exact),
        "certified": certified,
        "exact_rate_low": clopper_pearson(len(exact), seeds).low,
        "reason": reason,
    }


def _horizon_rows(name: str, arm: Arm, cells: Cells) -> list[Row]:
    rows = []
    for index, horizon in enumerate(arm.horizons):
        correct, total = (
            sum(cell["horizons"][index][key] for cell in cells.values()) for key in ("correct", "total")
        )
        row = {"model": name, "horizon": horizon, "correct": correct, "total": total}
        rows.append(
            row
            | clopper_pearson(correct, total).columns("accuracy")
            | {"supervision": arm.supervision, "budget": arm.budget.name}
        )
    return rows


def _baselines(split: Split, finished: Mapping[str, Cells]) -> list[Row]:
    # Every model of a seed gets the same test words, so each seed counts once at each horizon.
    tests = {
        (test["horizon"], seed): test
        for cells in finished.values()
        for seed, cell in cells.items()
        for test in cell["horizons"]
    }
    rows: list[Row] = []
    for horizon in sorted({horizon for horizon, _ in tests}):
        correct, total = (
            sum(test[key] for test in tests.values() if test["horizon"] == horizon)
            for key in ("letter_counts", "total")
        )
        rows.append({"model": "chance", "horizon": horizon, "accuracy": split.chance(horizon)})
        rows.append(
            {
                "model": "letter counts",
                "horizon": horizon,
                **clopper_pearson(correct, total).columns("accuracy"),
                "correct": correct,
                "total": total,
            }
        )
    return sorted(rows, key=lambda row: row["model"])


def _diagnostic_rows(name: str, arm: Arm, cells: Cells) -> list[Row]:
    rows = []
    for readings in zip(*(cell["diagnostics"] for cell in cells.values()), strict=True):
        for measure in MEASURES:
            if None not in (values := [reading[measure] for reading in readings]):
                where = {
                    "model": name,
                    "supervision": arm.supervision,
                    "length": readings[0]["length"],
                    "temperature": readings[0]["temperature"],
                }
                rows.append(where | {"measure": measure} | _clipped(mean_interval(values)).columns("value"))
    return rows


def _clipped(interval: Interval) -> Interval:
    """Rates lie between 0 and 1."""
    return Interval(interval.estimate, max(interval.low, 0.0), min(interval.high, 1.0))
