"""From the scores of an ablation's arms to each component's effect, the audit and the verdict."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from compnets._support.errors import CompnetsError
from compnets._support.outcome import Outcome, worst
from compnets.protocols.ablation.audit import audit
from compnets.protocols.ablation.design import BASELINE, FULL, Design, Scores, contrasts_of
from compnets.protocols.runner.experiment import Results
from compnets.protocols.verdicts.audit import Arms, Check, remarks
from compnets.protocols.verdicts.findings import Findings, Plot
from compnets.protocols.verdicts.statistics import (
    FEWEST_SEEDS,
    Interval,
    at_least,
    mean_interval,
    more_seeds,
    ratio_interval,
    seeds_to_settle,
)

OUTCOMES: dict[str, Outcome] = {
    "above margin": "passed",
    "below margin": "falsified",
    "negative": "falsified",
    "inconclusive": "inconclusive",
}
_DECISIVE = {"contribution": "{} contributes", "gain over control": "the full model beats the control by"}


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
    checks = audit(design, _as_observed(cells) if design.own_loop else cells)
    # Arms that were not matched support no verdict; a bypass that changed nothing, none on its component.
    failed = [row for row in checks if row["ok"] is False]
    for row in effects:
        if any(failure["component"] in (None, row["component"]) for failure in failed):
            row["verdict"] = "inconclusive"
    outcome, message, needed = _verdict(design, effects, checks, len(seeds))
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
        tables={"arms": arms, "audit": checks, "seeds": by_seed, "curves": curves}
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
        extra={"seeds_needed": needed},
    )


def effects_of(design: Design, scores: Mapping[str, Scores]) -> list[dict[str, Any]]:
    """Every contrast, from scores in which higher is better. Their intervals hold together at 95%."""
    names, total = design.components, scores[FULL] - scores[BASELINE]
    contrasts = contrasts_of(names, scores, factorial=design.factorial, alone=design.alone)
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
                "verdict": against_margin(interval, design.margin),
                **shares,
            }
        )
    return rows


def require_margin(margin: object) -> None:
    if not (isinstance(margin, Real) and 0 < float(margin) < math.inf):
        raise CompnetsError(
            f"margin is the smallest effect that matters, and must be above 0, not {margin!r}"
        )


def against_margin(interval: Interval, margin: float) -> str:
    reaches = at_least(interval, margin)
    if reaches is None:
        return "inconclusive"
    if reaches:
        return "above margin"
    return "negative" if interval.high <= -margin else "below margin"


def _as_observed(cells: Arms) -> Arms:
    """A cell that the first release stored holds no observations, and so vouches for nothing."""
    blind = {"saw_start": False, "saw_every_step": False, "saw_every_batch": False, "partial": True}
    return {arm: [{"observed": blind, **cell} for cell in each] for arm, each in cells.items()}


def _verdict(
    design: Design, effects: Sequence[Mapping[str, Any]], checks: Sequence[Check], seeds: int
) -> tuple[Outcome, str, int | None]:
    """The outcome, its sentences, and how many seeds would settle it if only seeds are lacking."""
    if seeds < 2:
        advice = f"one seed cannot tell an effect from chance. Run at least {FEWEST_SEEDS}."
        return "inconclusive", advice, FEWEST_SEEDS
    decisive = [row for row in effects if row["measure"] in _DECISIVE]
    outcome = worst(OUTCOMES[row["verdict"]] for row in decisive)
    sentences = [f"With a margin of {design.margin:g} over {seeds} seeds,", *remarks(checks)]
    for row in decisive:
        what = _DECISIVE[row["measure"]].format(row["component"])
        sentences.append(
            f"{what} {row['effect']:.3g} ({row['low']:.3g} to {row['high']:.3g}): {row['verdict']}."
        )
    if outcome != "inconclusive" or any(row["ok"] is False for row in checks):
        return outcome, " ".join(sentences), None
    unclear = [Interval(r["effect"], r["low"], r["high"]) for r in decisive if r["verdict"] == "inconclusive"]
    needed = max(seeds_to_settle(interval, design.margin, seeds, len(effects)) for interval in unclear)
    return outcome, " ".join([*sentences, more_seeds(needed)]), needed
