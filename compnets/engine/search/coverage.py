"""Counting what a search really compared, and deciding whether that is enough for a pass."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

import torch

from compnets._support.errors import CompnetsError
from compnets._support.tensors import all_finite
from compnets.engine.judge.cases import VARIANT, Trial
from compnets.engine.judge.comparison import Pair
from compnets.engine.judge.judge import REORDERING
from compnets.engine.judge.judgement import Judgement
from compnets.engine.probe.profile import Profile
from compnets.engine.sandbox.sandbox import Inapplicable, Mode, Sandbox, Setting
from compnets.engine.search.shapes import Shapes
from compnets.subjects.display import show_input
from compnets.subjects.domains import Tokens
from compnets.subjects.leaves import Tensors

CONSTANT = "the output does not depend on the input, so nothing was tested"
REASONS = {
    "not finite": "the output is NaN or infinite",
    "unresolved": "the two sides differ, but not reproducibly: the model is chaotic, or has "
    "randomness or state that seeding does not control",
    "lossy": "the two sides agree in float64, but the model casts to half precision inside, "
    "and that alone makes them differ by several percent or more",
    "unexplained": "the two sides differ under equal seeds and agree only with every random draw frozen, so "
    "one of them uses its random numbers in another way. If that is meant, check eval mode alone",
    "inapplicable": "the comparison was empty or did not apply",
}
# An output responds to its input if it changes by a share between these, according to its precision.
LEAST_RESPONSE, MOST_RESPONSE = 2e-6, 0.02


class Coverage:
    def __init__(self, profile: Profile, shapes: Shapes) -> None:
        self._profile, self._shapes = profile, shapes
        self._cells: dict[tuple[Mode, str], Counter[str]] = defaultdict(Counter)
        self._lengths: set[int] = set()
        self._batches: set[int] = set()
        self._responsive: set[Mode] = set()
        tables = [(leaf.name, tokens.size) for leaf, tokens in profile.signature.of_kind(Tokens)]
        along = [table for table in tables if shapes.axis in profile.signature.axes[table[0]]]
        self._token_leaf, vocabulary = [*along, *tables, ("", 0)][0]
        self._tokens = torch.zeros(vocabulary, dtype=torch.bool)
        self._rounding = self._scale = 0.0
        self._frozen = 0
        self._rules_out_a_pass: str | None = None

    def add(self, trial: Trial, judgement: Judgement) -> None:
        status = judgement.status
        if status == "inapplicable":
            return
        self._cells[trial.mode, trial.weights.kind][status] += 1
        if status != "held":
            self._rules_out_a_pass = self._rules_out_a_pass or self._obstacle(trial, judgement)
            return
        batch, length = self._shapes.measure(trial.case)
        self._lengths.add(length)
        self._batches.add(batch)
        self._frozen += judgement.frozen
        compared = judgement.comparison
        if compared and (judgement.noise > self._rounding or not self._scale):
            self._rounding, self._scale = max(judgement.noise, self._rounding), compared.worst.scale
        if self._token_leaf:
            ids = trial.case.x[self._token_leaf].long()
            self._tokens[ids[(ids >= 0) & (ids < len(self._tokens))]] = True  # a placeholder may lie outside
        names = {name.partition(VARIANT)[0] for name in compared.pairs} if compared else set()
        if trial.mode not in self._responsive and responds(self._profile.sandbox, trial, names):
            self._responsive.add(trial.mode)

    def shortfall(self, modes: tuple[Mode, ...]) -> str | None:
        """Why finding no counterexample is not a pass, if it is not."""
        if self._rules_out_a_pass:
            return self._rules_out_a_pass
        for (mode, weights), counts in self._cells.items():
            if 2 * counts["held"] <= counts.total():
                status = max(REASONS, key=counts.__getitem__)
                cases = f"{counts[status]} of {counts.total()} cases in {mode} mode at {weights} weights"
                return f"in {cases}, {REASONS[status]}"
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
        weights = {kind for _, kind in held} if self._profile.sandbox.movable else {"initial"}
        searched = {
            "cases": counts["held"],
            "lengths": sorted(self._lengths),
            "batch_sizes": sorted(self._batches),
            "modes": sorted({mode for mode, _ in held}),
            "weights": sorted(weights),
            "rounding": self._rounding,
            "scale": self._scale,
            "unresolved": counts["unresolved"],
            "not_finite": counts["not finite"],
            "frozen": self._frozen,
        }
        if self._token_leaf:
            searched |= {"tokens": int(self._tokens.sum()), "vocab": len(self._tokens)}
        return searched | self._shapes.names()

    def _obstacle(self, trial: Trial, judgement: Judgement) -> str | None:
        """Some cases may be left out if most others held. These may not."""
        status, where = judgement.status, f"in {trial.mode} mode at {trial.weights.kind} weights"
        if status == "not finite" and not trial.weights.strength:
            shown = show_input(self._profile.signature, trial.case.x)
            return f"{REASONS[status]} in {trial.mode} mode at the initial weights, on {shown}"
        if status in ("lossy", "unexplained") and judgement.comparison:
            length = self._shapes.measure(trial.case)[1]
            return f"{REASONS[status]}: by {judgement.comparison.error:.2g} at length {length}, {where}"
        return None


def responds(sandbox: Sandbox, trial: Trial, names: Collection[str] = ()) -> bool:
    """Whether the trial's two inputs give outputs, among those named, that differ by more than rounding."""
    sandbox.load(Setting(trial.weights, trial.mode))
    case = trial.case
    try:
        first, second = (
            sandbox.forward(sandbox.prepare(_present(x)), case.seed) for x in (case.x, case.other)
        )
    except (CompnetsError, Inapplicable):
        return False
    shared = [name for name in first if name in second]
    compared = [name for name in shared if name in names] or shared
    pairs = [Pair(first[name].detach(), second[name].detach()) for name in compared]
    return all_finite(first) and all_finite(second) and any(map(_differs, pairs))


def _present(values: Tensors) -> Tensors:
    return {name: x.nan_to_num(0.0) if x.is_floating_point() else x for name, x in values.items()}


def _differs(pair: Pair) -> bool:
    eps = torch.finfo(pair.left.dtype).eps if pair.left.is_floating_point() else 0.0
    return not pair.same_shape or pair.exceeds(min(max(REORDERING * eps, LEAST_RESPONSE), MOST_RESPONSE))
