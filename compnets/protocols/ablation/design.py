"""An ablation's arms, and the contrasts between their scores."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

FULL, BASELINE, CONTROL = "full", "baseline", "control"

Scores = NDArray[np.float64]  # one a seed
Contrast = tuple[str, str, Scores]  # the component, the measure and its value for each seed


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
    own_loop: bool = False


def arm_name(removed: Sequence[str], components: Sequence[str]) -> str:
    if len(removed) in (0, len(components)):
        return BASELINE if removed else FULL
    if len(removed) == len(components) - 1 > 2:
        return "only " + next(name for name in components if name not in removed)
    return "without " + " and ".join(name for name in components if name in removed)


def contrasts_of(
    names: Sequence[str], scores: Mapping[str, Scores], *, factorial: bool, alone: bool = False
) -> list[Contrast]:
    """Every contrast that the arms allow, from scores in which higher is better."""

    def score(removed: Sequence[str]) -> Scores:
        return scores[arm_name(removed, names)]

    def subsets(others: Sequence[str]) -> list[tuple[str, ...]]:
        sizes = range(len(others) + 1) if factorial else [0]
        return [subset for size in sizes for subset in combinations(others, size)]

    contrasts: list[Contrast] = []
    for name in names:
        others = [other for other in names if other != name]
        # Shapley's weights, so that the contributions in a factorial design add up to the whole gain.
        weights = [1 / math.comb(len(others), len(subset)) for subset in subsets(others)]
        gains = [score(subset) - score((*subset, name)) for subset in subsets(others)]
        contrasts.append((name, "contribution", np.average(gains, axis=0, weights=weights)))
        if (in_eval := scores.get(f"{name} bypassed in eval")) is not None:
            contrasts.append((name, "eval-only drop", scores[FULL] - in_eval))
            contrasts.append((name, "learned dependence", score((name,)) - in_eval))
        if alone:
            contrasts.append((name, "alone", score(others) - scores[BASELINE]))
    for a, b in combinations(names, 2) if factorial else ():
        rest = subsets([name for name in names if name not in (a, b)])
        joint = [score(s) - score((*s, a)) - score((*s, b)) + score((*s, a, b)) for s in rest]
        contrasts.append((f"{a} with {b}", "interaction", np.mean(joint, axis=0)))
    if len(names) > 1 and BASELINE in scores:
        contrasts.append(("all", "gain over baseline", scores[FULL] - scores[BASELINE]))
    if CONTROL in scores:
        contrasts.append(("all", "gain over control", scores[FULL] - scores[CONTROL]))
    return contrasts
