"""Intervals for weighted sums of arms: paired where the arms share seeds, and Welch's where they do not."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from compnets._support.errors import CompnetsError
from compnets.protocols.ablation.design import arm_name, contrasts_of
from compnets.protocols.ablation.effects import against_margin
from compnets.protocols.comparison.runs import BlockArm, Runs
from compnets.protocols.verdicts.statistics import Interval, mean_interval, rounding_of, welch_interval

Weights = Mapping[BlockArm, float]

_MOST_COMPONENTS = 8


class Effect(NamedTuple):
    weights: Weights  # positive for the arms that are to win
    sign: int  # -1 where lower scores are better
    interval: Interval
    method: str
    seeds: int  # those that were paired, or else those of the smallest arm

    def doubt(self, runs: Runs, margin: float) -> str | None:
        """Why the interval does not decide, whatever its limits."""
        if not self.seeds:
            return "an arm has no finished run"
        if self.seeds < 2:
            return "one seed cannot tell an effect from chance"
        if all(len(set(runs.scores[group].values())) == 1 for group in self.weights):
            return "every seed has the same scores, so the seeds may not reach the training"
        verdict = against_margin(self.interval, margin)
        if verdict == "inconclusive":
            return None
        # Any lost run stands in the way of a pass. Only one on the baseline's side can have made an arm lose.
        passes = verdict == "above margin"
        nameless = any(not group.arm for group in runs.lost)  # such a run could be any arm's
        if nameless or any(group in runs.lost for group, w in self.weights.items() if passes or w < 0):
            return "the runs that finished may be the lucky ones"
        whole = self.sign * sum(w * fmean(runs.scores[group].values()) for group, w in self.weights.items())
        if (whole >= margin) != passes:
            return f"with the runs that could not be paired it is {whole:.3g}"
        return None


def effect_of(runs: Runs, weights: Weights, sign: int, comparisons: int) -> Effect:
    arms = [runs.scores.get(group, {}) for group in weights]
    factors = [sign * weight for weight in weights.values()]
    fewest = min(map(len, arms))
    if not fewest:
        return Effect(weights, sign, Interval(np.nan, -np.inf, np.inf), "Welch", 0)
    rounding = rounding_of([score for arm in arms for score in arm.values()])
    shared = sorted((seed for seed in arms[0] if all(seed in arm for arm in arms)), key=str)
    # A few seeds in common by chance are not worth the loss of most of the runs.
    if 2 * len(shared) > fewest and len(shared) >= min(2, fewest):
        values = [float(np.dot(factors, [arm[seed] for arm in arms])) for seed in shared]
        interval = mean_interval(values, comparisons, least_spread=rounding * math.hypot(*factors))
        return Effect(weights, sign, interval, "paired", len(shared))
    samples = [sorted(arm.values()) for arm in arms]
    interval = welch_interval(samples, factors, comparisons, least_spread=rounding)
    return Effect(weights, sign, interval, "Welch", fewest)


def pooled(runs: Runs, effects: Sequence[Effect], comparisons: int) -> Effect:
    """The mean effect over these blocks. One seed's runs on two data sets are not independent."""
    weights = {group: w / len(effects) for effect in effects for group, w in effect.weights.items()}
    together = effect_of(runs, weights, effects[0].sign, comparisons)
    if together.method == "paired" or not together.seeds:
        return together
    # The blocks' intervals hold together, and so does their mean, however the blocks depend on each other.
    interval = Interval(*map(fmean, zip(*(effect.interval for effect in effects), strict=True)))
    return together._replace(interval=interval, method="mean of limits", seeds=min(e.seeds for e in effects))


def component_contrasts(
    names: Sequence[str], removed: Mapping[str, tuple[str, ...]]
) -> list[tuple[dict[str, Any], dict[str, float]]]:
    """Labels and weights: of a factorial design if every combination was run, or else of leave-one-out."""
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
        (
            {"component": name, "measure": measure},
            {arm: float(w) for arm, w in zip(arms.values(), weights, strict=True) if w},
        )
        for name, measure, weights in contrasts_of(names, units, factorial=len(arms) == len(subsets))
    ]
