"""The two sides of a failed equation, and their difference, as three grids of shaded cells."""

import math
from dataclasses import dataclass

from compnets.engine.results.result import Counterexample

Plane = list[list[float | None]]  # None is a value that is not finite

_FAINTEST = 0.15  # of a difference that is not zero, so that a small one still shows


@dataclass(frozen=True)
class Square:
    value: float | None
    shade: float  # from 0 to 1
    is_worst: bool


@dataclass(frozen=True)
class Panel:
    title: str
    rows: list[list[Square]]
    largest: float  # the size that is shaded fully


@dataclass(frozen=True)
class Sides:
    panels: list[Panel]
    row_labels: list[str]
    caption: str


def sides_of(found: Counterexample) -> Sides | None:
    """None for a failure with no two sides, such as a dead tensor."""
    if found.position is None:
        return None
    left: Plane = [[found.left]]
    right: Plane = [[found.right]]
    worst, labels = (0, 0), [""]
    index = [str(at) for at in found.position]
    if found.picture:  # the first release kept the worst element alone
        left, right = found.picture["left"], found.picture["right"]
        starts = dict(zip(found.picture["dims"], found.picture["starts"], strict=True))
        spans = dict(zip(reversed(starts), (len(left[0]), len(left)), strict=False))
        offsets = [0, 0, *(found.position[dim] - start for dim, start in starts.items())]
        worst = (offsets[-2], offsets[-1])
        for dim, start in starts.items():
            index[dim] = f"{start}:{start + spans[dim]}"
        if len(starts) == 2:
            labels = [str(found.picture["starts"][0] + row) for row in range(len(left))]
    gaps = [[_gap(*pair) for pair in zip(*rows, strict=True)] for rows in zip(left, right, strict=True)]
    largest = max(_largest(left), _largest(right))
    panels = [
        _panel("Left side", left, largest, worst),
        _panel("Right side", right, largest, worst),
        _panel("Difference", gaps, _largest(gaps), worst, _FAINTEST),
    ]
    output = "output" if found.output in (None, "return") else found.output
    return Sides(panels, labels, f"{output}[{', '.join(index)}]")


def _gap(left: float | None, right: float | None) -> float | None:
    if left is None or right is None:
        return 0.0 if left is right else None  # a logit that both sides mask agrees
    return left - right if math.isfinite(left - right) else None


def _largest(plane: Plane) -> float:
    return max((abs(value) for row in plane for value in row if value is not None), default=0.0)


def _panel(title: str, plane: Plane, largest: float, worst: tuple[int, int], faintest: float = 0) -> Panel:
    def shade(value: float | None) -> float:
        return round(max(abs(value) / largest, faintest), 2) if value else 0

    rows = [
        [Square(value, shade(value), (row, column) == worst) for column, value in enumerate(values)]
        for row, values in enumerate(plane)
    ]
    return Panel(title, rows, largest)
