"""Three checks of whether an experiment could have answered its question: convergence, oracle and room.

A claim gives each as a function of its findings. Each check returns the reason why no verdict may be given,
or an empty string.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from statistics import fmean

import numpy as np

from compnets._support.errors import CompnetsError, require_number

Curve = Sequence[Sequence[float]]  # [step, score] pairs, from before training to its end

_FEWEST_POINTS = 4
_GRID = 64  # steps at which a curve is read, since its own points need not be evenly spaced


@dataclass(frozen=True)
class Curves:
    """How the arms learned, for a claim about converged scores. Each arm has one curve a seed.

    A curve is a list of `[step, score]` that starts before training. The claim's measure rises as `first`
    improves, and falls as `second` does. An arm is still improving if, on average over its seeds, the last
    quarter of its training scored better than the quarter before by more than `tolerance`.

    >>> rising, flat = [[0, 0.5], [1, 0.6], [2, 0.7], [3, 0.8]], [[0, 0.5], [1, 0.5], [2, 0.5], [3, 0.5]]
    >>> curves = Curves(first=[rising], second=[flat], tolerance=0.01, higher_is_better=True)
    >>> curves.objection(first_loses=False, second_loses=True)
    ''
    >>> curves.objection(first_loses=True, second_loses=False)
    'the arm that falls short was still improving when it stopped (by 0.075 in its last quarter)'
    """

    _: KW_ONLY
    first: Sequence[Curve] = ()
    second: Sequence[Curve] = ()
    tolerance: float
    higher_is_better: bool

    def __post_init__(self) -> None:
        require_number("tolerance", self.tolerance, 0)
        if not (len(self.first) or len(self.second)):
            raise CompnetsError("Curves needs the curves of at least one arm")
        for curve in (*self.first, *self.second):
            _require_curve(curve)

    def objection(self, *, first_loses: bool, second_loses: bool) -> str:
        """An arm loses if the verdict could change were that arm to improve."""
        sides = ((self.first, first_loses), (self.second, second_loses))
        learners = [arm for arm, _ in sides if len(arm) and self._gain(arm) > self.tolerance]
        if not learners:
            return "no arm improved in training, so nothing was tested"
        for arm in (arm for arm, loses in sides if len(arm) and loses):
            if (late := self._late_gain(arm)) > self.tolerance:
                return (
                    "the arm that falls short was still improving when it stopped "
                    f"(by {late:.3g} in its last quarter)"
                )
            # A flat arm may be on a plateau before it learns, so it must have had as long as the other.
            if self._gain(arm) <= self.tolerance and _steps(arm) < _steps(learners[0]):
                return "the arm that falls short learned nothing, in fewer steps than the other had"
        return ""

    def _gain(self, arm: Sequence[Curve]) -> float:
        """From the start to the end."""
        return self._signed(fmean(curve[-1][1] - curve[0][1] for curve in arm))

    def _late_gain(self, arm: Sequence[Curve]) -> float:
        gains = []
        for curve in arm:
            steps, scores = np.asarray(curve, dtype=float).T
            places = steps[0] + (steps[-1] - steps[0]) * (np.arange(_GRID) + 0.5) / _GRID
            quarters = np.interp(places, steps, scores).reshape(4, -1).mean(1)
            gains.append(quarters[3] - quarters[2])
        return self._signed(fmean(gains))

    def _signed(self, change: float) -> float:
        return change if self.higher_is_better else -change


def _require_curve(curve: Curve) -> None:
    try:
        points = np.asarray(curve, dtype=float)
    except (TypeError, ValueError):
        points = np.zeros(0)
    if points.ndim != 2 or points.shape[1] != 2 or len(points) < _FEWEST_POINTS:
        raise CompnetsError(f"an arm is a list of curves, each of {_FEWEST_POINTS} or more [step, score]")
    if not np.isfinite(points).all() or (np.diff(points[:, 0]) <= 0).any():
        raise CompnetsError("a curve's scores must be finite, and its steps must rise")


def _steps(arm: Sequence[Curve]) -> float:
    return fmean(curve[-1][0] for curve in arm)


@dataclass(frozen=True)
class Oracle:
    """The score of the right answer, and the scores of the arms and the trivial baselines by name.

    The right answer must beat at least one of the others, and lose to none.

    >>> Oracle(right=3.4, others={"trained": 1.9, "zeros": 3.8}, higher_is_better=False).objection()
    'the metric is at fault: it scores trained (1.9) better than the right answer (3.4)'
    """

    _: KW_ONLY
    right: float
    others: Mapping[str, float]
    higher_is_better: bool

    def __post_init__(self) -> None:
        if not self.others or not all(map(math.isfinite, (self.right, *self.others.values()))):
            raise CompnetsError("an oracle needs a finite score for the right answer, and for some others")

    def objection(self) -> str:
        sign = 1 if self.higher_is_better else -1
        leads = {name: sign * (self.right - score) for name, score in self.others.items()}
        best = min(leads, key=leads.__getitem__)
        if leads[best] < 0:
            return (
                f"the metric is at fault: it scores {best} ({self.others[best]:.3g}) "
                f"better than the right answer ({self.right:.3g})"
            )
        if not any(leads.values()):
            return "the metric is at fault: it gives every answer the score of the right one"
        return ""


@dataclass(frozen=True)
class Room:
    """The score of the strongest trivial baseline, and the best score that an arm could have.

    For a claim about what a model loses without some part, the ceiling is the whole model's score.

    >>> Room(trivial=0.46, ceiling=1).objection_to_difference(0.64)
    'there is no room for an effect of 0.64 between the trivial baseline (0.46) and the ceiling (1)'
    """

    _: KW_ONLY
    trivial: float
    ceiling: float

    def __post_init__(self) -> None:
        if math.isnan(self.trivial) or math.isnan(self.ceiling):
            raise CompnetsError("the trivial baseline and the ceiling must be numbers, not NaN")

    def objection_to_difference(self, size: float) -> str:
        return self._unless(size <= abs(self.ceiling - self.trivial), f"an effect of {size:.3g}")

    def objection_to_ratio(self, factor: float) -> str:
        """`factor` is at least 1."""
        low, high = sorted((self.trivial, self.ceiling))
        return self._unless(factor * low <= high, f"a factor of {factor:.3g}")

    def objection_to_score(self, least: float, most: float) -> str:
        """For a claim that one score lies between `least` and `most`."""
        low, high = sorted((self.trivial, self.ceiling))
        return self._unless(least <= high and most >= low, "the claimed score")

    def _unless(self, fits: bool, effect: str) -> str:
        if fits:
            return ""
        return (
            f"there is no room for {effect} between the trivial baseline ({self.trivial:.3g}) "
            f"and the ceiling ({self.ceiling:.3g})"
        )
