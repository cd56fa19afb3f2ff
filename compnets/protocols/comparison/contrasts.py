"""Intervals for weighted sums of arms: paired where the arms share seeds, and Welch's where they do not."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from compnets._support.errors import CompnetsError
from compnets.protocols.ablation.design import arm_name, contrasts_of
from compnets.protocols.ablation.effects import against_margin
from compnets.protocols.verdicts.statistics import Interval, mean_interval, seeds_to_settle, welch_interval

Scores = Mapping[str, Mapping[Any, float]]  # by arm, then by seed
Weights = Mapping[str, float]  # by arm

_MOST_COMPONENTS = 8


class Effect(NamedTuple):
    interval: Interval
    paired: Sequence[Any] | None  # the seeds, or None for Welch's interval
    seeds: int  # of the smallest arm
    varies: bool

    def columns(self, margin: float) -> dict[str, Any]:
        verdict = against_margin(self.interval, margin) if self.varies else "inconclusive"
        method = "Welch" if self.paired is None else "paired"
        return self.interval.columns("effect") | {"verdict": verdict, "method": method, "seeds": self.seeds}

    def seeds_needed(self, margin: float, comparisons: int) -> int:
        return seeds_to_settle(self.interval, margin, self.seeds, comparisons)


def effect_of(scores: Scores, weights: Weights, comparisons: int) -> Effect:
    arms = [scores[arm] for arm in weights]
    fewest = min(map(len, arms))
    if not fewest:
        return Effect(Interval(np.nan, -np.inf, np.inf), None, 0, varies=False)
    # If no score moves with the seed, the seed most likely never reached the training.
    varies = any(len(set(arm.values())) > 1 for arm in arms)
    shared = sorted((seed for seed in arms[0] if all(seed in arm for arm in arms)), key=str)
    # A few seeds in common by chance are not worth the loss of most of the runs.
    if 2 * len(shared) > fewest and len(shared) >= min(2, fewest):
        values = [float(np.dot(list(weights.values()), [arm[seed] for arm in arms])) for seed in shared]
        return Effect(mean_interval(values, comparisons), shared, len(shared), varies)
    samples = [sorted(arm.values()) for arm in arms]
    return Effect(welch_interval(samples, list(weights.values()), comparisons), None, fewest, varies)


def component_contrasts(
    names: Sequence[str], removed: Mapping[str, tuple[str, ...]]
) -> list[tuple[str, str, Weights]]:
    """The ablation's contrasts: factorial if every combination was run, or else leave-one-out."""
    if len(names) > _MOST_COMPONENTS:
        raise CompnetsError(f"at most {_MOST_COMPONENTS} components can be compared, not {len(names)}")
    arms: dict[str, str] = {}  # from the ablation's name of an arm to the table's
    for arm, lacking in removed.items():
        if (other := arms.setdefault(arm_name(lacking, names), arm)) != arm:
            raise CompnetsError(f"the arms {other} and {arm} have the same components; pick one with --where")
    subsets = [subset for size in range(len(names) + 1) for subset in combinations(names, size)]
    if lacking_arms := [each for each in subsets if len(each) < 2 and arm_name(each, names) not in arms]:
        wanted = f"all but {lacking_arms[0][0]}" if lacking_arms[0] else "every component"
        raise CompnetsError(f"the components' effects need runs with {wanted} on, and there are none")
    # Each contrast is linear in the scores, so on unit vectors it gives its own weights.
    units = dict(zip(arms, np.eye(len(arms)), strict=True))
    return [
        (name, measure, {arm: float(w) for arm, w in zip(arms.values(), weights, strict=True) if w})
        for name, measure, weights in contrasts_of(names, units, factorial=len(arms) == len(subsets))
    ]
