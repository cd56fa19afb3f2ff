"""From the scores of an ablation's arms to each component's effect, the audit and the verdict."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from compnets._support.outcome import Outcome, worst
from compnets.protocols.experiment import Results
from compnets.protocols.findings import Findings, Plot
from compnets.protocols.statistics import Interval, at_least, mean_interval, ratio_interval

FULL, BASELINE, CONTROL = "full", "baseline", "control"
_TOLERANCE = 0.05  # how closely parameters and compute must match

Scores = NDArray[np.float64]  # one a seed


@dataclass(frozen=True)
class Design:
    components: tuple[str, ...]
    margin: float
    sign: int
    factorial: bool
    match: str
    target_loss: float | None
    costs: Mapping[str, Mapping[str, int]]
    own_control: bool
    test_overlap: float | None = None
    alone: bool = False


def arm_name(removed: Sequence[str], components: Sequence[str]) -> str:
    if len(removed) in (0, len(components)):
        return BASELINE if removed else FULL
    if len(removed) == len(components) - 1 > 2:
        return "only " + next(name for name in components if name not in removed)
    return "without " + " and ".join(name for name in components if name in removed)


def summarise(design: Design, results: Results) -> Findings:
    seeds = [seed for seed in results[FULL] if all(seed in arm for arm in results.values())]
    if not seeds:
        return Findings("inconclusive", "no seed finished in every arm.")
    cells = {arm: [by_seed[seed] for seed in seeds] for arm, by_seed in results.items()}
    scores = {arm: np.array([cell["score"] for cell in each]) for arm, each in cells.items()}
    for name in design.components:
        scores[f"{name} bypassed in eval"] = np.array(
            [cell["bypasses"][name]["score"] for cell in cells[FULL]]
        )
    scores["constant guess"] = np.array([cell["constant"] for cell in cells[FULL]])

    effects = effects_of(design, {arm: design.sign * values for arm, values in scores.items()})
    audit = _audit(design, cells)
    # Arms that were not matched support no verdict; a bypass that changed nothing, none on its component.
    failed = [row for row in audit if not row["ok"]]
    for row in effects:
        if any(failure["component"] in (None, row["component"]) for failure in failed):
            row["verdict"] = "inconclusive"
    outcome, message = _verdict(design, effects, failed, len(seeds))
    arms = [
        {"arm": arm, **mean_interval(values.tolist()).columns("score"), "seeds": len(seeds)}
        | {
            "parameters": design.costs.get(arm, {}).get("parameters"),
            "steps": max(c["steps"] for c in cells[arm]) if arm in cells else None,
        }
        for arm, values in scores.items()
    ]
    curves = [
        {"arm": arm, "step": step, "loss": loss}
        for arm, each in cells.items()
        for step, loss in each[0]["losses"]
    ]
    measured = [
        {"arm": arm, "seed": seed, "step": step, **(row if isinstance(row, dict) else {"value": row})}
        for arm, each in cells.items()
        for seed, cell in zip(seeds, each, strict=True)
        for step, row in cell.get("measured", ())
    ]
    by_seed = [
        {"arm": arm, "seed": seed, "score": float(value)}
        for arm, values in scores.items()
        for seed, value in zip(seeds, values, strict=True)
    ]
    return Findings(
        outcome,
        message,
        effects,
        tables={"arms": arms, "audit": audit, "seeds": by_seed, "curves": curves}
        | ({"measured": measured} if measured else {}),
        plots=[
            Plot(
                "Effects, with simultaneous 95% intervals",
                "component",
                "effect",
                by="measure",
                guides={"margin": design.margin, "no effect": 0.0},
            ),
            Plot("Score of each arm, with 95% intervals", "arm", "score", tables=["arms"]),
            Plot(f"Training loss, seed {seeds[0]}", "step", "loss", by="arm", tables=["curves"]),
        ],
    )


def effects_of(design: Design, scores: Mapping[str, Scores]) -> list[dict[str, Any]]:
    """Every contrast, from scores in which higher is better. Their intervals hold together at 95%."""
    names = design.components

    def score(removed: Sequence[str]) -> Scores:
        return scores[arm_name(removed, names)]

    def subsets(others: Sequence[str]) -> list[tuple[str, ...]]:
        return (
            [subset for n in range(len(others) + 1) for subset in combinations(others, n)]
            if design.factorial
            else [()]
        )

    total = scores[FULL] - scores[BASELINE]
    contrasts: list[tuple[str, str, Scores]] = []
    for name in names:
        others = [other for other in names if other != name]
        # Shapley's weights, so that the contributions in a factorial design add up to the whole gain.
        weights = [1 / math.comb(len(others), len(subset)) for subset in subsets(others)]
        gains = [score(subset) - score((*subset, name)) for subset in subsets(others)]
        in_eval = scores[f"{name} bypassed in eval"]
        contrasts += [
            (name, "contribution", np.average(gains, axis=0, weights=weights)),
            (name, "eval-only drop", scores[FULL] - in_eval),
            (name, "learned dependence", score((name,)) - in_eval),
        ]
        contrasts += [(name, "alone", score(others) - scores[BASELINE])] if design.alone else []
    for a, b in combinations(names, 2) if design.factorial else ():
        rest = subsets([name for name in names if name not in (a, b)])
        joint = [score(s) - score((*s, a)) - score((*s, b)) + score((*s, a, b)) for s in rest]
        contrasts.append((f"{a} with {b}", "interaction", np.mean(joint, axis=0)))
    if len(names) > 1:
        contrasts.append(("all", "gain over baseline", total))
    if CONTROL in scores:
        contrasts.append(("all", "gain over control", scores[FULL] - scores[CONTROL]))

    rows = []
    for name, measure, values in contrasts:
        interval = mean_interval(values.tolist(), len(contrasts))
        share = (
            ratio_interval(values.tolist(), total.tolist(), len(names)) if measure == "contribution" else None
        )
        shares = dict(zip(("share", "share_low", "share_high"), share or (None,) * 3, strict=True))
        rows.append(
            {
                "component": name,
                "measure": measure,
                **interval.columns("effect"),
                "verdict": _against_margin(interval, design.margin),
                **shares,
            }
        )
    return rows


def _against_margin(interval: Interval, margin: float) -> str:
    reaches = at_least(interval, margin)
    if reaches is None:
        return "inconclusive"
    if reaches:
        return "above margin"
    return "negative" if interval.high <= -margin else "below margin"


def _audit(design: Design, cells: Mapping[str, Sequence[Mapping[str, Any]]]) -> list[dict[str, Any]]:
    full, costs = cells[FULL], design.costs

    def differing(
        same: Callable[[Mapping[str, Any], Mapping[str, Any]], bool], skip: str | None = None
    ) -> list[str]:
        return [arm for arm, each in cells.items() if arm != skip and not all(map(same, each, full))]

    def same_data(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
        return a["test_data"] == b["test_data"] and all(
            a["data"][s] == b["data"][s] for s in a["data"].keys() & b["data"].keys()
        )

    def same_compute(arm: str) -> bool:
        return math.isclose(
            cells[arm][0]["steps"] * costs[arm]["flops"],
            full[0]["steps"] * costs[FULL]["flops"],
            rel_tol=_TOLERANCE,
        )

    faults = {
        "arms start from the same weights": differing(
            lambda a, b: a["initial_weights"] == b["initial_weights"], CONTROL if design.own_control else None
        ),
        "arms see the same data in the same order": differing(same_data),
    }
    if design.match == "steps":
        faults["arms take the same number of steps"] = differing(lambda a, b: a["steps"] == b["steps"])
    elif design.match == "compute":
        faults["arms use the same compute, within 5%"] = [arm for arm in cells if not same_compute(arm)]
    else:
        faults["arms reach the target loss"] = differing(
            lambda a, _: a["training_loss"] <= design.target_loss
        )
    if CONTROL in cells:
        matched = math.isclose(costs[CONTROL]["parameters"], costs[FULL]["parameters"], rel_tol=_TOLERANCE)
        faults["the control has the full model's parameters, within 5%"] = [] if matched else [CONTROL]
    if design.test_overlap is not None:
        check = f"most test inputs are new ({design.test_overlap:.0%} are in the training set)"
        faults[check] = ["the data"] if design.test_overlap > 0.5 else []
    replicates = len({(cell["initial_weights"], cell["checksum"]) for cell in full}) == len(full)
    faults["seeds differ in their weights or their data"] = [] if replicates else [FULL]
    audit = [
        {"check": check, "component": None, "ok": not arms, "failed_in": ", ".join(arms)}
        for check, arms in faults.items()
    ]
    for name in design.components:
        changed = all(cell["bypasses"][name]["changed"] for cell in full)
        audit.append(
            {
                "check": "the bypass changes the output",
                "component": name,
                "ok": changed,
                "failed_in": "" if changed else FULL,
            }
        )
    return audit


def _verdict(
    design: Design, effects: Sequence[Mapping[str, Any]], failed: Sequence[Mapping[str, Any]], seeds: int
) -> tuple[Outcome, str]:
    if seeds < 2:
        return "inconclusive", "one seed cannot tell an effect from chance."
    outcomes: list[Outcome] = []
    sentences = [
        f"audit failed ({row['component'] or row['failed_in']}): it is not true that {row['check']}."
        for row in failed
    ]
    for row in effects:
        if row["measure"] in ("contribution", "gain over control"):
            outcomes.append(
                "passed"
                if row["verdict"] == "above margin"
                else "inconclusive"
                if row["verdict"] == "inconclusive"
                else "falsified"
            )
            what = (
                f"{row['component']} contributes"
                if row["measure"] == "contribution"
                else "the full model beats the control by"
            )
            sentences.append(
                f"{what} {row['effect']:.3g} ({row['low']:.3g} to {row['high']:.3g}): {row['verdict']}."
            )
    return worst(outcomes), " ".join([f"With a margin of {design.margin:g} over {seeds} seeds,", *sentences])
