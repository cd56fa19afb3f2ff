"""Every interval that a protocol reports. Seeds are the unit of replication."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from scipy import special

from compnets._support.errors import CompnetsError

ALPHA = 0.05
_POWER = 0.8  # the chance of a verdict with the number of seeds that is advised
FEWEST_SEEDS = 3  # with two, an interval is 13 standard errors wide on each side
_MOST_SEEDS = 1000  # past this, advice on seeds is of no use
_MOST_EXAMPLES = 10_000  # in a test set whose accuracies are still recognised as fractions
_LATER_LOOKS = 0.2  # the share of ALPHA that all unplanned looks after the first may add to it

# The shares of the error rate that this look at the data has, and that the next would have.
_shares: ContextVar[tuple[float, float]] = ContextVar("shares", default=(1.0, 1.0))


class Interval(NamedTuple):
    """An estimate and its confidence limits, which are infinite when the data set none.

    >>> Interval(0.5, 0.25, math.inf).columns("gain")
    {'gain': 0.5, 'low': 0.25, 'high': None}
    """

    estimate: float
    low: float
    high: float

    def columns(self, name: str) -> dict[str, float | None]:
        """As cells of a table. JSON has no infinity, so a missing limit is None."""
        keys = (name, "low", "high")
        return {key: value if math.isfinite(value) else None for key, value in zip(keys, self, strict=True)}


def clopper_pearson(successes: int, trials: int, alpha: float = ALPHA) -> Interval:
    """The exact two-sided interval for a proportion.

    >>> round(clopper_pearson(250, 250).low, 4)
    0.9854
    """
    if not 0 <= successes <= trials or not trials:
        raise CompnetsError(f"{successes} of {trials} is not a proportion")
    failures, alpha = trials - successes, alpha * _shares.get()[0]
    low = special.betaincinv(successes, failures + 1, alpha / 2) if successes else 0.0
    high = special.betaincinv(successes + 1, failures, 1 - alpha / 2) if failures else 1.0
    return Interval(successes / trials, float(low), float(high))


def mean_interval(
    values: Sequence[float], comparisons: int = 1, alpha: float = ALPHA, *, least_spread: float = 0.0
) -> Interval:
    """Student's interval, widened by Bonferroni's rule so that `comparisons` of them hold together."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return Interval(mean, -math.inf, math.inf)
    spread = max(float(np.std(values, ddof=1)), least_spread)
    half = _quantile(len(values), comparisons, alpha) * spread / math.sqrt(len(values))
    return Interval(mean, mean - half, mean + half)


def paired_interval(
    first: Sequence[float], second: Sequence[float], *, comparisons: int = 1, alpha: float = ALPHA
) -> Interval:
    """The interval for the mean of `first - second`, paired by seed. One seed gives no limits.

    >>> [round(each, 2) for each in paired_interval([81, 84, 83], [71, 75, 72])]
    [10.0, 7.52, 12.48]
    """
    if len(first) != len(second) or not len(first):
        raise CompnetsError(
            f"a paired interval needs one value a seed on each side, not {len(first)} and {len(second)}"
        )
    return mean_interval([a - b for a, b in zip(first, second, strict=True)], comparisons, alpha)


def welch_interval(
    samples: Sequence[Sequence[float]],
    weights: Sequence[float],
    comparisons: int = 1,
    *,
    least_spread: float = 0.0,
) -> Interval:
    """The interval for a weighted sum of the means of independent samples, by Welch and Satterthwaite."""
    mean = float(np.dot(weights, [np.mean(sample) for sample in samples]))
    counts = np.array([len(sample) for sample in samples])
    if counts.min() < 2:
        return Interval(mean, -math.inf, math.inf)
    spreads = np.maximum([np.std(sample, ddof=1) for sample in samples], least_spread)
    variances = np.square(weights * spreads) / counts
    if not variances.any():
        return Interval(mean, mean, mean)
    freedom = 1 / np.sum((variances / variances.sum()) ** 2 / (counts - 1))
    half = _quantile(freedom + 1, comparisons, ALPHA) * math.sqrt(variances.sum())
    return Interval(mean, mean - half, mean + half)


def rounding_of(scores: Sequence[float]) -> float:
    """The standard deviation that rounding alone gives each score.

    Scores lie on a grid: two decimals, or the right answers out of 127. A few differences on a grid are
    often equal by chance, and would then give an interval of no width.

    >>> round(rounding_of([0.71, 0.74, 0.8]) * 12**0.5, 6)
    0.01
    """
    with np.errstate(over="ignore"):
        # A tracker writes a float32's 0.71 as 0.7099999785.
        written = [Decimal(str(np.float32(x)) if float(np.float32(x)) == x else f"{x:.15g}") for x in scores]
    step = 10.0 ** min(0, *(int(each.normalize().as_tuple().exponent) for each in written))
    examples = 1
    for score in scores:
        fraction = Fraction(score).limit_denominator(_MOST_EXAMPLES)
        examples = math.lcm(examples, fraction.denominator)
        if examples > _MOST_EXAMPLES or not math.isclose(fraction, score, rel_tol=1e-7):
            return step / math.sqrt(12)
    return max(step, 1 / examples) / math.sqrt(12)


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


def seeds_to_settle(interval: Interval, bound: float, seeds: int, comparisons: int = 1) -> int:
    """About how many seeds would put the interval on one side of `bound`, if its mean and spread stay."""
    if seeds < 2 or math.isinf(interval.high):
        return max(FEWEST_SEEDS, seeds + 1)
    spread = (interval.high - interval.estimate) / _quantile(seeds, comparisons, ALPHA) * math.sqrt(seeds)
    now, later = _shares.get()
    for count in range(seeds + 1, _MOST_SEEDS):
        errors = _quantile(count, comparisons, ALPHA * later / now) + float(
            special.stdtrit(count - 1, _POWER)
        )
        if errors * spread / math.sqrt(count) <= abs(interval.estimate - bound):
            return count
    return max(_MOST_SEEDS, seeds + 1)


def more_seeds(count: int) -> str:
    """What to do next about an interval that straddles its bound."""
    if count >= _MOST_SEEDS:
        return f"The estimate is so near the bound that even {_MOST_SEEDS:,} seeds may not settle it."
    return f"About {count} seeds in all would settle it, if the estimates hold."


def look_counts(seeds: int, most: int) -> list[int]:
    """The numbers of seeds at which a run looks for a verdict. Each look costs width, so they double."""
    counts = [seeds]
    while counts[-1] < most:
        counts.append(min(2 * counts[-1], most))
    return counts


def share_of_look(number: int) -> float:
    """The share of the error rate for a look that was not planned, when seeds are added after a result.

    The first look cannot know that there will be others, and has it all. The shares of the later ones add up
    to `_LATER_LOOKS`, however many there are, since 1/2 + 1/6 + 1/12 + ... is 1.

    >>> [round(ALPHA * share_of_look(number), 5) for number in (1, 2, 3, 4)]
    [0.05, 0.005, 0.00167, 0.00083]
    """
    return 1.0 if number == 1 else _LATER_LOOKS / (number * (number - 1))


@contextmanager
def allowing_for_looks(share: float, next_share: float) -> Iterator[None]:
    """Intervals take `share` of the error rate, and advice on seeds is for a look with `next_share`."""
    token = _shares.set((share, next_share))
    try:
        yield
    finally:
        _shares.reset(token)


def _quantile(count: float, comparisons: int, alpha: float) -> float:
    return float(special.stdtrit(count - 1, 1 - alpha * _shares.get()[0] / (2 * comparisons)))
