"""Counting what a search really compared, and deciding whether that is enough for a pass."""

from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.bench import Bench, Inapplicable, Mode, Setting
from compnets.engine.clause import Trial
from compnets.engine.comparison import Comparison, is_finite
from compnets.engine.judge import Finding
from compnets.report.laws import show_input

CONSTANT = "the output does not depend on the input, so nothing was tested"
REASONS = {
    "not finite": "the output is NaN or infinite",
    "unresolved": "the two sides differ, but not reproducibly: the model is chaotic, or has "
    "randomness or state that seeding does not control",
    "lossy": "the two sides agree in float64, but the model casts to half precision inside, "
    "and that alone makes them differ by several percent or more",
    "inapplicable": "the comparison was empty or did not apply",
}


class Coverage:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._cells: dict[tuple[Mode, str], Counter[str]] = defaultdict(Counter)
        self._lengths: set[int] = set()
        self._batches: set[int] = set()
        self._responsive: set[Mode] = set()
        inputs = bench.subject.inputs
        self._tokens = torch.zeros(inputs.size, dtype=torch.bool) if inputs.kind == "tokens" else None
        self._rounding = 0.0
        self._lossy: tuple[Trial, Finding] | None = None
        self._not_finite: Trial | None = None

    def add(self, trial: Trial, finding: Finding) -> None:
        if finding.status == "inapplicable":
            return
        example = trial.example
        self._cells[trial.mode, trial.weights.kind][finding.status] += 1
        if finding.status == "not finite" and not trial.weights.strength:
            self._not_finite = self._not_finite or trial
        if finding.status == "lossy":
            self._lossy = self._lossy or (trial, finding)
        if finding.status != "held":
            return
        self._lengths.add(example.length)
        self._batches.add(example.batch)
        self._rounding = max(self._rounding, finding.noise)
        if self._tokens is not None:
            self._tokens[example.x] = True
        if trial.mode not in self._responsive and responds(self._bench, trial):
            self._responsive.add(trial.mode)

    def shortfall(self, modes: tuple[Mode, ...]) -> str | None:
        """Why finding no counterexample is not a pass, if it is not."""
        if trial := self._not_finite:
            where = f"in {trial.mode} mode at the initial weights, on {show_input(trial.example.x)}"
            return f"{REASONS['not finite']} {where}"
        if self._lossy and (gap := self._lossy[1].comparison):
            trial = self._lossy[0]
            return (
                f"{REASONS['lossy']}: by {gap.error:.2g} at length {trial.example.length}, at "
                f"{trial.weights.kind} weights"
            )
        for (mode, weights), counts in self._cells.items():
            if 2 * counts["held"] <= counts.total():
                status = max(REASONS, key=counts.__getitem__)
                return (
                    f"in {counts[status]} of {counts.total()} cases in {mode} mode at {weights} "
                    f"weights, {REASONS[status]}"
                )
        for mode in modes:
            if not any(cell[0] == mode for cell in self._cells):
                return f"no case could be checked in {mode} mode: {REASONS['inapplicable']}"
            if mode not in self._responsive:
                return f"in {mode} mode {CONSTANT}"
        return None

    def searched(self) -> dict[str, Any]:
        counts = sum(self._cells.values(), Counter[str]())
        if not counts["held"]:
            return {"cases": 0}
        held = [cell for cell, tally in self._cells.items() if tally["held"]]
        weights = {kind if self._bench.trainable else "initial" for _, kind in held}
        tokens = (
            {} if self._tokens is None else {"tokens": int(self._tokens.sum()), "vocab": len(self._tokens)}
        )
        return {
            "cases": counts["held"],
            "lengths": sorted(self._lengths),
            "batch_sizes": sorted(self._batches),
            "modes": sorted({mode for mode, _ in held}),
            "weights": sorted(weights),
            **tokens,
            "rounding": self._rounding,
            "unresolved": counts["unresolved"],
            "not_finite": counts["not finite"],
        }


def responds(bench: Bench, trial: Trial) -> bool:
    """Whether the trial's two inputs give outputs that differ by more than rounding."""
    bench.load(Setting(trial.weights, trial.mode))
    try:
        first, second = (
            bench.forward(bench.prepare(x), trial.seed).detach()
            for x in (trial.example.x, trial.example.other)
        )
    except (CompnetsError, Inapplicable):
        return False
    return is_finite(first) and is_finite(second) and _differ(first, second)


def _differ(first: Tensor, second: Tensor) -> bool:
    pair = Comparison(first, second, [])
    eps = torch.finfo(first.dtype).eps if first.is_floating_point() else 0.0
    return not pair.same_shape or pair.exceeds(min(max(16 * eps, 2e-6), 0.02))
