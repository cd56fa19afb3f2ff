"""Wedges of circles, and any presentation's complex: a circle a generator, and a disc a relator."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from compnets.algebra.presentations import Presentation
from compnets.algebra.words import Word
from compnets.spaces import readers
from compnets.spaces.space import Points, Space, along, polar, walk

_DEEPEST = 0.4  # how far into a disc a generator may lean

_BEND = 0.7  # just under 1/sqrt(2), so that a bent point stays inside its disc


class Wedge(Space):
    """Unit circles in R^3 that touch the y axis at the origin. The first two are the paper's."""

    dim, freedom = 3, 1
    centres: Tensor

    def __init__(self, presentation: Presentation) -> None:
        super().__init__(presentation)
        count = len(presentation.generators)
        self.title = f"wedge of {count} circles"
        self.constant("centres", torch.from_numpy(readers.wedge_centres(count)).float())

    def loops(self, generators: Tensor, wiggle: Tensor) -> Tensor:
        angle = walk(wiggle.new_full((1,), math.tau), wiggle)[..., :-1, :]
        upwards = nn.functional.pad(angle.sin(), (1, 1))
        return self.centres[generators].unsqueeze(-2) * (1 - angle.cos()) + upwards

    def read(self, curve: Points, tolerance: float) -> Word | None:
        return readers.wedge(curve, tolerance, len(self.centres))

    def outline(self) -> list[Points]:
        return _plain_loops(self)


class Complex(Space):
    """With k generators and m relators it lies in R^(2k + 3m). A surface of genus g is one such.

    Circle i is (1 - cos, sin) in coordinates 2i and 2i + 1. The point of a disc at radius r and angle t is
    r times its edge's point at t, plus (1 - r) (1, r cos t, r sin t) in three coordinates of its own.
    """

    freedom = 2  # along the circle, and sideways into the first or the second disc side that is glued to it
    letters: Tensor
    sides: Tensor

    def __init__(self, presentation: Presentation, title: str = "presentation complex") -> None:
        super().__init__(presentation)
        relators, self._count = presentation.relators, len(presentation.generators)
        self.title, self.dim = title, 2 * self._count + 3 * len(relators)
        longest = max(map(len, relators))
        self.constant("letters", torch.tensor([r + (0,) * (longest - len(r)) for r in relators]))
        glued = [(self.letters.abs() == i + 1).nonzero()[:2].tolist() for i in range(self._count)]
        self.constant("sides", torch.tensor([each + [[-1, 0]] * (2 - len(each)) for each in glued]))

    def loops(self, generators: Tensor, wiggle: Tensor) -> Tensor:
        coordinates = walk(wiggle.new_tensor([math.tau, 0]), wiggle)[..., :-1, :]
        return self._beside(generators.unsqueeze(-1).expand(coordinates.shape[:-1]), coordinates)

    def disc(self, relator: Word, wiggle: Tensor, place: Tensor, bend: Tensor) -> Tensor:
        """Its outer half straightens the generators onto their circles, and its inner half is the disc."""
        letters = torch.tensor(relator, device=place.device)
        ends = wiggle.new_tensor([math.tau, 0])
        radius, around = polar(place, len(relator))

        def edge(wiggle: Tensor) -> tuple[Tensor, Tensor]:
            paths = walk(ends, wiggle)[letters.abs() - 1]
            return along(torch.where(letters[:, None, None] > 0, paths, paths.flip(1)), around)

        (side, learned), (_, straight) = edge(wiggle), edge(torch.zeros_like(wiggle))
        collar = self._beside(letters[side].abs() - 1, torch.lerp(straight, learned, 2 * radius - 1))
        inside = 2 * place + (1 - 2 * radius) * _BEND * bend.tanh()
        index = torch.full_like(side, self.presentation.relators.index(relator))
        return torch.where(radius >= 0.5, collar, self._in_disc(index, *polar(inside, len(relator))))

    def read(self, curve: Points, tolerance: float) -> Word | None:
        return readers.presentation_complex(curve, tolerance, self._count, self.presentation.relators)

    def picture(self, curve: Points) -> Points:
        """The circles as the petals of a flower, with the discs above it."""
        turns = math.tau * np.arange(self._count) / self._count
        out, across = np.exp(1j * turns), 1j * np.exp(1j * turns) * min(1, 2 / self._count)
        flat = curve[:, : 2 * self._count] @ np.stack([out, across], axis=1).ravel()
        return np.stack([flat.real, flat.imag, curve[:, 2 * self._count :: 3].sum(1)], axis=1)

    def outline(self) -> list[Points]:
        return _plain_loops(self)

    def _on_circle(self, generator: Tensor, angle: Tensor) -> Tensor:
        plane = nn.functional.one_hot(generator, self._count).unsqueeze(-1)
        return (plane * torch.stack([1 - angle.cos(), angle.sin()], dim=-1).unsqueeze(-2)).flatten(-2)

    def _beside(self, generator: Tensor, coordinates: Tensor) -> Tensor:
        angle, lean = coordinates.unbind(-1)
        # At a lean of 0 the gradient is the first side's, so a loop can leave its circle.
        relator, side = self.sides[generator, (lean < 0).long()].unbind(-1)
        size = torch.where(lean < 0, -lean, lean).tanh()
        depth = (_DEEPEST * size * (angle / 2).sin().abs() * (relator >= 0)).unsqueeze(-1)
        relator, part = relator.clamp(min=0), angle / math.tau % 1
        around = side + torch.where(self.letters[relator, side] > 0, part, 1 - part)
        return self._assemble(self._on_circle(generator, angle), relator, 1 - depth, around)

    def _in_disc(self, relator: Tensor, radius: Tensor, around: Tensor) -> Tensor:
        side = around.floor().long().minimum((self.letters[relator] != 0).sum(-1) - 1)
        letter = self.letters[relator, side]
        edge = self._on_circle(letter.abs() - 1, math.tau * (around - side) * letter.sign())
        return self._assemble(edge, relator, radius, around)

    def _assemble(self, edge: Tensor, relator: Tensor, radius: Tensor, around: Tensor) -> Tensor:
        turn = (math.tau * around / (self.letters != 0).sum(-1)[relator]).unsqueeze(-1)
        own = (1 - radius) * torch.cat([torch.ones_like(turn), radius * turn.cos(), radius * turn.sin()], -1)
        slot = nn.functional.one_hot(relator, len(self.letters)).unsqueeze(-1)
        return torch.cat([radius * edge, (slot * own.unsqueeze(-2)).flatten(-2)], dim=-1)


def _plain_loops(space: Space) -> list[Points]:
    count = len(space.presentation.generators)
    loops = space.loops(torch.arange(count), torch.zeros(count, 64, space.freedom))
    return list(torch.cat([loops, loops[:, :1]], dim=1).double().numpy())
