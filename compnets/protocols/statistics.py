"""Every interval that a protocol reports. Seeds are the unit of replication."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from compnets._support.errors import CompnetsError

ALPHA = 0.05


class Interval(NamedTuple):
    """An estimate and its confidence limits, which are infinite when the data set none."""

    estimate: float
    low: float
    high: float

    def columns(self, name: str) -> dict[str, float | None]:
        """As cells of a table. JSON has no infinity, so a missing limit is None."""
        keys = (name, "low", "high")
        return {key: value if math.isfinite(value) else None for key, value in zip(keys, self, strict=True)}


def clopper_pearson(successes: int, trials: int, alpha: float = ALPHA) -> Interval:
    """The exact two-sided interval for a proportion."""
    if not 0 <= successes <= trials or not trials:
        raise CompnetsError(f"{successes} of {trials} is not a proportion")
    failures = trials - successes
    low = special.betaincinv(successes, failures + 1, alpha / 2) if successes else 0.0
    high = special.betaincinv(successes + 1, failures, 1 - alpha / 2) if failures else 1.0
    return Interval(successes / trials, float(low), float(high))


def mean_interval(values: Sequence[float], comparisons: int = 1, alpha: float = ALPHA) -> Interval:
    """Student's interval, widened by Bonferroni's rule so that `comparisons` of them hold together."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return Interval(mean, -math.inf, math.inf)
    half = _quantile(len(values), comparisons, alpha) * float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return Interval(mean, mean - half, mean + half)


def paired_interval(
    first: Sequence[float], second: Sequence[float], *, comparisons: int = 1, alpha: float = ALPHA
) -> Interval:
    """The interval for the mean of `first - second`, paired by seed. One seed gives no limits."""
    if len(first) != len(second) or not len(first):
        raise CompnetsError(
            f"a paired interval needs one value a seed on each side, not {len(first)} and {len(second)}"
        )
    return mean_interval([a - b for a, b in zip(first, second, strict=True)], comparisons, alpha)


def ratio_interval(part: Sequence[float], whole: Sequence[float], comparisons: int = 1) -> Interval | None:
    """Fieller's interval for a ratio of paired means, or None if the whole cannot be told from zero."""
    count = len(part)
    if count < 2:
        return None
    x, y = float(np.mean(part)), float(np.mean(whole))
    spread = np.cov(part, whole) / count * _quantile(count, comparisons, ALPHA) ** 2
    a, b, c = y * y - spread[1, 1], x * y - spread[0, 1], x * x - spread[0, 0]
    if a <= 0:
        return None
    root = math.sqrt(max(b * b - a * c, 0.0))
    return Interval(x / y, float((b - root) / a), float((b + root) / a))


def at_least(interval: Interval, bound: float) -> bool | None:
    """Whether the value is at least `bound`. None if the interval straddles it."""
    return True if interval.low >= bound else False if interval.high < bound else None


def at_most(interval: Interval, bound: float) -> bool | None:
    return at_least(Interval(-interval.estimate, -interval.high, -interval.low), -bound)


def _quantile(count: int, comparisons: int, alpha: float) -> float:
    return float(special.stdtrit(count - 1, 1 - alpha / (2 * comparisons)))
