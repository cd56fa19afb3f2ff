"""What a geometry gives a compiled decoder: safe loops, a disc for each relation, and a class reader."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from compnets.algebra.presentations import Presentation
from compnets.algebra.rewriting import Move
from compnets.algebra.words import Word

Points = NDArray[np.float64]

_WIGGLE = 0.5  # radians; twice this, after the mean is taken out, and a plain step stay below pi/2


class Space(nn.Module, ABC):
    """Nothing here is learned. A `wiggle` [..., points, freedom] of any values gives a valid loop."""

    title: str
    dim: int  # of the points
    freedom: int  # of a wiggle
    points = 32  # for each letter
    bend_dim = 2  # of a disc's displacement
    unit = 1.0  # of length, in which tolerances are measured
    reach = 0.15  # in those units, how far off the space a curve may lie and still be given its class

    def __init__(self, presentation: Presentation) -> None:
        super().__init__()
        self.presentation = presentation

    @abstractmethod
    def loops(self, generators: Tensor, wiggle: Tensor) -> Tensor:
        """[..., points, dim] based loops in these generators' classes, without their last point."""

    @abstractmethod
    def read(self, curve: Points, tolerance: float) -> Word | None:
        """The class of a closed curve, or None if it is off the space or too coarse to tell."""

    def disc(self, relator: Word, wiggle: Tensor, place: Tensor, bend: Tensor) -> Tensor:
        """The points at `place` [..., 2] of a unit disc whose edge is the relator's loop.

        `wiggle` shapes all the generators, and `bend` [..., bend_dim] moves the disc's inside.
        """
        raise NotImplementedError("this space has no relations")

    def picture(self, curve: Points) -> Points:
        """Two or three coordinates to plot."""
        return curve[:, :3]

    def outline(self) -> list[Points]:
        """Curves that show the space behind a plot."""
        return []

    def spec(self) -> dict[str, Any]:
        """What makes this space again, as in a TOML file."""
        return {"presentation": str(self.presentation)}

    def constant(self, name: str, value: Tensor) -> None:
        self.register_buffer(name, value, persistent=False)


def walk(ends: Tensor, wiggle: Tensor) -> Tensor:
    """The [..., N + 1, F] coordinates of a path from 0 to `ends` [..., F], in N steps.

    `wiggle` [..., N, F] shapes the steps. Its mean is taken out, so the path arrives, and it is bounded, so
    that no step reaches pi/2 and the class can be read back from the points whatever the weights.
    """
    bounded = _WIGGLE * wiggle.tanh()
    steps = ends.unsqueeze(-2) / wiggle.shape[-2] + bounded - bounded.mean(-2, keepdim=True)
    return nn.functional.pad(steps.cumsum(-2), (0, 0, 1, 0))


def sweep(move: Move, times: Tensor, points: int) -> Tensor:
    """[times, points * sides, 2] places in the unit disc, on paths between the move's two arcs of its edge.

    They are blended in the relator's polygon, not in the disc, so that they leave the corners at full speed.
    """
    sides = len(move.old) + len(move.new)
    corners = sides * math.ceil(3 / sides)
    wedge = math.tau / corners
    progress = torch.arange(sides * points).to(times) / (sides * points)

    def unit(turn: Tensor) -> Tensor:
        return torch.polar(torch.ones_like(turn), turn * wedge)

    def arc(letters: int) -> Tensor:
        around = (move.corner + move.sense * letters * progress) * corners / sides
        return unit(around.floor()) * (1 - around % 1) + unit(around.floor() + 1) * (around % 1)

    blend = arc(len(move.old)) * (1 - times[:, None]) + arc(-len(move.new)) * times[:, None]
    middle = (blend.angle() / wedge).floor() + 0.5
    local = blend * unit(-middle)
    radius = local.real / math.cos(wedge / 2)
    aside = local.imag / (2 * math.sin(wedge / 2) * radius.clamp(min=1e-12))
    return torch.view_as_real(radius * unit(middle + aside))


def polar(place: Tensor, sides: int) -> tuple[Tensor, Tensor]:
    """The radius, and the way round the edge from 0 to `sides`."""
    around = torch.atan2(place[..., 1], place[..., 0]) / math.tau % 1
    return torch.linalg.vector_norm(place, dim=-1, keepdim=True).clamp(max=1), around * sides


def along(paths: Tensor, around: Tensor) -> tuple[Tensor, Tensor]:
    """For `paths` [sides, N + 1, F] laid end to end: the side at each place, and the coordinates there."""
    sides, steps = len(paths), paths.shape[1] - 1
    index = (around * steps).floor().long().clamp(0, sides * steps - 1)
    side, step, rest = index // steps, index % steps, (around * steps - index).unsqueeze(-1)
    return side, torch.lerp(paths[side, step], paths[side, step + 1], rest)
