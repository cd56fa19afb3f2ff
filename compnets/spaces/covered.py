"""Tori, the Klein bottle and the projective plane, each traced in a flat cover and then embedded."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compnets.algebra.presentations import Presentation
from compnets.algebra.words import Word
from compnets.spaces import readers
from compnets.spaces.readers import Radii
from compnets.spaces.space import Points, Space, along, polar, walk


class Covered(Space):
    """Generator i runs from 0 to `ends[i]`, and then the coordinates are multiplied by `flips[i]`."""

    ends: Tensor
    flips: Tensor

    def __init__(self, presentation: Presentation, ends: Tensor, flips: Tensor) -> None:
        super().__init__(presentation)
        self.freedom = ends.shape[1]
        self.constant("ends", ends)
        self.constant("flips", flips)

    @abstractmethod
    def embed(self, coordinates: Tensor) -> Tensor: ...

    def loops(self, generators: Tensor, wiggle: Tensor) -> Tensor:
        return self.embed(walk(self.ends[generators], wiggle)[..., :-1, :])

    def corners(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Where in the cover each prefix of [..., T] tokens ends, and the signs of the axes there."""
        ends, flips = torch.cat([self.ends, -self.flips * self.ends]), self.flips.repeat(2, 1)
        signs = torch.nn.functional.pad(flips[tokens].cumprod(-2), (0, 0, 1, 0), value=1)
        steps = signs[..., :-1, :] * ends[tokens]
        return torch.nn.functional.pad(steps.cumsum(-2), (0, 0, 1, 0)), signs

    def disc(self, relator: Word, wiggle: Tensor, place: Tensor, bend: Tensor) -> Tensor:
        radius, edge, corners = self._edge(relator, wiggle, place)
        cone = torch.lerp(corners[:-1].mean(0), edge, radius)
        return self.embed(cone + (1 - radius**2) * math.pi * bend.tanh())

    def _edge(self, relator: Word, wiggle: Tensor, place: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = [x - 1 if x > 0 else len(self.ends) - x - 1 for x in relator]
        corners, signs = self.corners(torch.tensor(tokens, device=wiggle.device))
        paths = walk(self.ends, wiggle)
        lifts = [
            corners[i] + signs[i] * paths[x - 1]
            if x > 0
            else corners[i + 1] + signs[i + 1] * paths[-x - 1].flip(0)
            for i, x in enumerate(relator)
        ]
        radius, around = polar(place, len(relator))
        return radius, along(torch.stack(lifts), around)[1], corners

    def outline(self) -> list[Points]:
        if self.freedom != 2:
            return []
        grid = torch.cartesian_prod(*[torch.linspace(0, math.tau, 49)] * 2).view(49, 49, 2)
        return [self.embed(line).double().numpy() for line in (*grid[::3], *grid.transpose(0, 1)[::6])]


class Tubular(Covered):
    """A space that can be a tube round a ring, and so has radii."""

    radii = Radii()
    reach = 0.9 * radii.tube  # nearly to the middle of the tube, where the way round it is lost

    def resize(self, radii: Radii) -> None:
        self.radii, self.unit = radii, radii.tube / Radii().tube

    def spec(self) -> dict[str, Any]:
        return super().spec() | ({} if self.radii == Radii() else {"radii": list(self.radii)})


class Torus(Tubular):
    """The 2-torus lies in R^3. Any other has a unit circle for each generator, in a plane of its own."""

    def __init__(self, presentation: Presentation) -> None:
        n = len(presentation.generators)
        super().__init__(presentation, math.tau * torch.eye(n), torch.ones(n, n))
        self.title, self.dim, self.bend_dim = f"{n}-torus", 3 if n == 2 else 2 * n, n

    def embed(self, coordinates: Tensor) -> Tensor:
        if self.freedom != 2:
            return torch.stack([coordinates.cos(), coordinates.sin()], dim=-1).flatten(-2)
        hole, tube = coordinates.unbind(-1)
        ring = self.radii.ring + self.radii.tube * tube.cos()
        return torch.stack([ring * hole.cos(), ring * hole.sin(), self.radii.tube * tube.sin()], dim=-1)

    def read(self, curve: Points, tolerance: float) -> Word | None:
        return readers.torus(curve, tolerance, self.radii)

    def picture(self, curve: Points) -> Points:
        return curve if self.dim <= 3 else curve @ np.random.default_rng(0).normal(size=(self.dim, 3))


class KleinBottle(Tubular):
    """In R^4. One generator goes round the tube. The other goes round the ring, and reverses the tube."""

    title, dim = "Klein bottle", 4

    def __init__(self, presentation: Presentation, tube_then_ring: Sequence[int]) -> None:
        order = list(tube_then_ring)
        super().__init__(
            presentation, math.tau * torch.eye(2)[order], torch.tensor([[1.0, 1], [-1, 1]])[order]
        )
        self._letters = [index + 1 for index in order]

    def embed(self, coordinates: Tensor) -> Tensor:
        tube, turn = coordinates.unbind(-1)
        ring, height = self.radii.ring + self.radii.tube * tube.cos(), self.radii.tube * tube.sin()
        twisted = [height * (turn / 2).cos(), height * (turn / 2).sin()]
        return torch.stack([ring * turn.cos(), ring * turn.sin(), *twisted], dim=-1)

    def read(self, curve: Points, tolerance: float) -> Word | None:
        return readers.klein_bottle(curve, tolerance, self.radii, *self._letters)


class ProjectivePlane(Covered):
    """A point of the sphere, at a longitude and a latitude, goes to its Veronese image in R^6."""

    title, dim, bend_dim = "projective plane", 6, 3

    def __init__(self, presentation: Presentation) -> None:
        super().__init__(presentation, torch.tensor([[math.pi, 0]]), torch.tensor([[1.0, -1]]))

    def embed(self, coordinates: Tensor) -> Tensor:
        return _veronese(_on_sphere(coordinates))

    def disc(self, relator: Word, wiggle: Tensor, place: Tensor, bend: Tensor) -> Tensor:
        radius, edge, _ = self._edge(relator, wiggle, place)
        # The cone has its tip at the pole, where all longitudes meet.
        cone = torch.cat([edge[..., :1], radius * edge[..., 1:] + (1 - radius) * math.pi / 2], dim=-1)
        moved = _on_sphere(cone) + (1 - radius**2) * 0.5 * bend.tanh()
        return _veronese(torch.nn.functional.normalize(moved, dim=-1))

    def read(self, curve: Points, tolerance: float) -> Word | None:
        return readers.projective_plane(curve, tolerance)

    def picture(self, curve: Points) -> Points:
        """Steiner's surface, sheared so that its double lines part."""
        return curve[:, 3:] + 0.5 * curve[:, [2, 0, 1]]


def _on_sphere(coordinates: Tensor) -> Tensor:
    east, north = coordinates.unbind(-1)
    return torch.stack([north.cos() * east.cos(), north.cos() * east.sin(), north.sin()], dim=-1)


def _veronese(vector: Tensor) -> Tensor:
    x, y, z = vector.unbind(-1)
    return torch.stack([x * x, y * y, z * z, *(math.sqrt(2) * p for p in (x * y, x * z, y * z))], dim=-1)
