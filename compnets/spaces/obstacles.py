"""The plane with round obstacles. Each generator goes once anticlockwise round its own."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.algebra.presentations import Presentation
from compnets.algebra.words import Word
from compnets.spaces import readers
from compnets.spaces.space import Points, Space, walk
from compnets.spaces.taut import Discs, Path

_NARROWEST = 1e-4  # gap, as a share of the larger radius beside it
_FINEST = 1e-11  # gap or radius, as a share of the largest coordinate
_STRIDES = 12  # of a point towards its goal; each is short enough to cross no obstacle
_STRIDE_SHARE = 0.9  # of the room that a step has, so that rounding never takes it the whole way
_REACH = 4  # a radian of wiggle moves a point's goal by this many steps of its track
_MARGIN = 0.15  # round an obstacle, as a share of its radius, but at most a third of the gap to the next
_FLOOR = 0.25  # the share of that margin which training may not enter
_NUDGE = 1e-3  # of the least margin
_TINY = 1e-30  # keeps a step of no length from dividing by zero


class Obstacle(NamedTuple):
    name: str
    centre: tuple[float, float]
    radius: float


class Obstacles(Space):
    """Points are float64, so that map coordinates keep their precision."""

    dim, freedom = 2, 2
    base: Tensor
    centres: Tensor
    floors: Tensor
    tracks: Tensor

    def __init__(
        self, base: tuple[float, float], obstacles: Sequence[Obstacle], tracks: Tensor | None = None
    ) -> None:
        super().__init__(Presentation(tuple(each.name for each in obstacles)))
        self.title = f"plane with {len(obstacles)} obstacle{'s' * (len(obstacles) > 1)}"
        self._base, self._obstacles = base, list(obstacles)
        radii = np.array([each.radius for each in obstacles])
        margins = np.minimum(_MARGIN * radii, _gaps(base, obstacles) / 3)
        centres = np.array([complex(*each.centre) for each in obstacles]) - complex(*base)
        # Classes are told apart from a hair off the base, so that no obstacle is exactly behind another.
        self._nudge = _NUDGE * margins.min() * np.exp(1j)
        self._discs = Discs(centres, radii, radii + margins)
        self.constant("base", torch.tensor(base, dtype=torch.float64))
        self.constant("centres", torch.view_as_real(torch.from_numpy(centres)))
        self.constant("floors", torch.from_numpy(radii + _FLOOR * margins))
        # Kept with the weights, so that a saved model's paths never depend on a later planner.
        self.register_buffer("tracks", self._plan() if tracks is None else tracks)
        self.points = self.tracks.shape[1] - 1
        for number, track in enumerate(self.tracks, 1):
            sound = not track[[0, -1]].any() and self._room(track).min() > 0
            if not sound or self.read((self.base + track).numpy(), 0) != (number,):
                raise CompnetsError(f"found no safe loop round {obstacles[number - 1].name!r}")

    def loops(self, generators: Tensor, wiggle: Tensor) -> Tensor:
        """Each point strides from its track towards its goal, never further than its two steps have room."""
        path = self.tracks[generators]  # [..., points + 1, 2]
        step = torch.linalg.vector_norm(path.diff(dim=-2), dim=-1).mean(-1)[..., None, None]
        goal = path + _REACH * step * walk(wiggle.new_zeros(2), wiggle)
        for _ in range(_STRIDES):
            room = self._room(path).clamp(min=0)
            beside = _STRIDE_SHARE * room[..., 1:].minimum(room[..., :-1])
            allowed = torch.nn.functional.pad(beside, (1, 1)).unsqueeze(-1)  # the two ends stay at the base
            wanted = torch.linalg.vector_norm(goal - path, dim=-1, keepdim=True)
            path = path + (goal - path) * allowed / wanted.maximum(allowed).clamp(min=_TINY)
        return self.base + path[..., :-1, :]

    def read(self, curve: Points, tolerance: float) -> Word | None:
        centres = np.array([each.centre for each in self._obstacles])
        viewpoint = np.add(self._base, [self._nudge.real, self._nudge.imag])
        return readers.obstacles(curve, centres, self._discs.radii, viewpoint)

    def shortest(self, word: Word) -> Points:
        """The tight path in a reduced word's class, which need not pass the base between letters."""
        lassos = {abs(x): self._lasso(abs(x) - 1) for x in set(word)}
        path = np.concatenate([[0j], *(lassos[abs(x)][:: 1 if x > 0 else -1][1:] for x in word)])
        if word:
            path = self._discs.tighten(path)
            path = self._discs.resample(path, self._discs.steps_needed(path))[:-1]
        curve: Points = np.stack([path.real, path.imag], axis=1) + self._base
        if self.read(curve, 0) != word:
            raise CompnetsError("found no safe tight path in this class; decode the word instead")
        return curve

    def outline(self) -> list[Points]:
        turns = np.linspace(0, math.tau, 97)
        circle = np.stack([np.cos(turns), np.sin(turns)], axis=1)
        return [each.centre + each.radius * circle for each in self._obstacles]

    def spec(self) -> dict[str, Any]:
        return {"space": "obstacles", "base": self._base, "obstacle": [o._asdict() for o in self._obstacles]}

    def _lasso(self, index: int) -> Path:
        seen = Discs(self._discs.centres - self._nudge, self._discs.radii, self._discs.berths)
        return self._discs.tighten(np.concatenate([[0], seen.lasso(index) + self._nudge, [0]]))

    def _plan(self) -> Tensor:
        paths = [self._lasso(index) for index in range(len(self._obstacles))]
        needed = max(map(self._discs.steps_needed, paths))
        steps = Space.points * math.ceil(needed / Space.points)
        return torch.view_as_real(torch.from_numpy(np.stack([self._discs.resample(p, steps) for p in paths])))

    def _room(self, path: Tensor) -> Tensor:
        """[..., steps]: how far each step of a path is from the nearest obstacle's floor."""
        offset, step = self.centres - path[..., :-1, None, :], path.diff(dim=-2).unsqueeze(-2)
        nearest = ((offset * step).sum(-1) / step.square().sum(-1).clamp(min=_TINY)).clamp(0, 1)
        distances: Tensor = torch.linalg.vector_norm(offset - nearest.unsqueeze(-1) * step, dim=-1)
        return (distances - self.floors).amin(-1)


def _gaps(base: tuple[float, float], obstacles: Sequence[Obstacle]) -> Points:
    """From each obstacle to its nearest neighbour or the base. Refuses a scene with no way between."""
    finest = _FINEST * max(abs(x) for point in (base, *(each.centre for each in obstacles)) for x in point)
    gaps = np.array([math.dist(base, each.centre) - each.radius for each in obstacles])
    for each, gap in zip(obstacles, gaps, strict=True):
        if gap <= max(_NARROWEST * each.radius, finest):
            raise CompnetsError(
                f"the base point {list(base)} is {'inside' if gap < 0 else 'on the edge of'} the obstacle "
                f"{each.name!r}, which has centre {list(each.centre)} and radius {each.radius:g}"
            )
        if each.radius <= finest:
            raise CompnetsError(f"the obstacle {each.name!r} is too small beside coordinates this large")
    for (i, a), (j, b) in combinations(enumerate(obstacles), 2):
        gap = math.dist(a.centre, b.centre) - a.radius - b.radius
        if gap <= max(_NARROWEST * max(a.radius, b.radius), finest):
            raise CompnetsError(
                f"the obstacles {a.name!r} and {b.name!r} {'overlap' if gap < 0 else 'touch'}, so no path "
                f"parts them: their centres are {math.dist(a.centre, b.centre):g} apart, and their radii add "
                f"up to {a.radius + b.radius:g}"
            )
        gaps[[i, j]] = np.minimum(gaps[[i, j]], gap)
    return gaps
