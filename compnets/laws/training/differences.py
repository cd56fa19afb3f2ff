"""The slope of a loss in one direction, by backward and by the forward's own differences.

A difference quotient is trusted only as far as it agrees with itself: from the left and from the right, which
a kink or a tie sets apart, and at two steps, which rounding, a jump or chaos sets apart.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from compnets.engine.judge.judge import MARGIN, REORDERING
from compnets.engine.law import (
    Tensors,
)
from compnets.engine.sandbox.calling import as_real

SHORTER = 0.3  # the second step, as a share of the first
STEADY = 0.01  # a quotient that moves by more than this share of itself says nothing


@dataclass(frozen=True)
class Loss:
    value: float
    size: float  # of the outputs behind it, which sets its rounding
    gradients: Tensors | None = None


Evaluate = Callable[[Tensors, bool], Loss]  # at a point, and whether with gradients


@dataclass(frozen=True)
class Ruler:
    step: float
    eps: float  # of the arithmetic
    floor: float  # slopes that are within this share of each other agree
    resolution: float  # and slopes that noise hides to more than this share were not compared


# Near the cube root of each precision, where the errors of rounding and of curvature are equal. The fine
# floor allows for constants that a backward has to float32's digits.
FINE = Ruler(1e-6, torch.finfo(torch.float64).eps, floor=1e-5, resolution=1e-3)
COARSE = Ruler(1e-3, torch.finfo(torch.float32).eps, floor=3e-3, resolution=3e-2)


@dataclass(frozen=True)
class Slopes:
    status: Literal["held", "violated", "unresolved", "not finite", "inapplicable"]
    backward: float = 0.0
    forward: float = 0.0
    noise: float = 0.0


def slopes(evaluate: Evaluate, point: Tensors, direction: Tensors, ruler: Ruler) -> Slopes:
    base = evaluate(point, True)
    if not math.isfinite(base.value):
        return Slopes("not finite")
    assert base.gradients is not None
    products = (as_real(base.gradients[name]) * as_real(each) for name, each in direction.items())
    terms = [product.cpu().double() for product in products]  # Apple's GPUs have no float64
    backward = sum(float(term.sum()) for term in terms)
    # The sum may cancel by chance, so its terms say how large a slope is to be expected.
    scale = math.hypot(*(float(term.norm()) for term in terms))

    def one_sided(step: float) -> float:
        moved = {name: point[name] + step * each for name, each in direction.items()}
        return (evaluate(point | moved, False).value - base.value) / step

    right, left = one_sided(ruler.step), one_sided(-ruler.step)
    forward = (left + right) / 2
    gap, rounding = abs(backward - forward), REORDERING * ruler.eps * base.size / ruler.step
    if not math.isfinite(gap):
        return Slopes("unresolved")
    if max(scale, abs(forward)) <= rounding:
        return Slopes("inapplicable")  # nothing depends on this direction
    if gap <= ruler.floor * scale:
        return Slopes("held", backward, forward, gap)
    shorter = (one_sided(SHORTER * ruler.step) + one_sided(-SHORTER * ruler.step)) / 2
    noise = max(abs(right - left), abs(forward - shorter), rounding)
    if gap > MARGIN * noise and noise <= max(STEADY * abs(forward), MARGIN * rounding):
        return Slopes("violated", backward, forward, noise)
    return Slopes("held" if gap <= ruler.resolution * scale else "unresolved", backward, forward, gap)
