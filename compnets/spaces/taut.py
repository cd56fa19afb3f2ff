"""Pulling a path tight among discs without changing its class. Points are complex numbers."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Path = NDArray[np.complex128]

_ROUNDS = 40  # of tightening, at most
_SETTLED = 1e-4  # the share of its length that a round must save for another to follow
_REACH = 160  # vertices that one shortcut may skip
_SHARP = math.radians(3)  # a corner that is worth rounding off
_HALVINGS = 8  # of a corner's angle, which take a full reversal below that
_CUT = 0.49  # of the shorter side; under a half, so that the cuts of neighbouring corners never meet
_RETREAT, _RETREATS = 0.7, 30  # a blocked cut shrinks by this factor, until it is too small to matter
_STEP = 0.35  # of the local scale: the longest step of a resampled path
_LEAST_STEPS = 16  # spread evenly, so that a long straight gets some
_SKIRT = 0.25  # of a margin, outside the berth: room for a lasso's chords
_TINY = 1e-300  # keeps a step of no length from dividing by zero
_PIECE = 0.12  # of the local scale: the resolution at which corners are cut


@dataclass(frozen=True)
class Discs:
    """Obstacles, each inside a larger disc of radius `berths` that paths keep out of. Those do not meet."""

    centres: Path
    radii: NDArray[np.float64]
    berths: NDArray[np.float64]

    def distances(self, starts: Any, ends: Any) -> NDArray[np.float64]:
        """[segments, discs]: from each segment to each centre."""
        offset, step = self.centres - np.asarray(starts)[..., None], np.asarray(ends - starts)[..., None]
        nearest = ((offset * step.conj()).real / np.maximum(np.abs(step) ** 2, _TINY)).clip(0, 1)
        return np.asarray(np.abs(offset - nearest * step))

    def scale(self, points: Path) -> NDArray[np.float64]:
        """The length of the shortest tangent to an obstacle: steps well below it follow every bend."""
        return np.asarray(np.sqrt((np.abs(points[:, None] - self.centres) ** 2 - self.radii**2).min(1)))

    def lasso(self, index: int) -> Path:
        """From 0 straight to one disc, once anticlockwise round it, and back, skirting the discs between."""
        heading = self.centres[index] / abs(self.centres[index])
        centres, wide = self.centres / heading, self.berths + _SKIRT * (self.berths - self.radii)
        tether = [np.zeros(1, complex)]
        for other in np.argsort(centres.real):
            centre = centres[other]
            if other != index and 0 < centre.real < centres[index].real and abs(centre.imag) < wide[other]:
                half = math.acos(abs(centre.imag) / wide[other])
                side = -1 if centre.imag > 0 else 1
                tether.append(
                    self._arc(other, centre, wide[other], side * (math.pi / 2 + half), -2 * side * half)
                )
        out = np.concatenate(tether)
        ring = self._arc(index, centres[index], wide[index], math.pi, math.tau)
        return np.asarray(np.concatenate([out, ring, out[::-1]]) * heading)

    def tighten(self, path: Path) -> Path:
        """Cut corners through triangles that are clear of every berth, from each end in turn."""
        length = math.inf
        for _ in range(_ROUNDS):
            for _ in range(2):
                path = self._round_off(self._shortcut(self._shortcut(self._divide(path))))[::-1]
            length, before = float(np.abs(np.diff(path)).sum()), length
            if length >= before * (1 - _SETTLED):
                break
        return path

    def steps_needed(self, path: Path) -> int:
        return math.ceil(float(self._effort(self._divide(path))[-1]))

    def resample(self, path: Path, steps: int) -> Path:
        """Steps that are short on bends and long on straights."""
        path = self._divide(path)
        effort = self._effort(path)
        return np.asarray(np.interp(np.linspace(0, effort[-1], steps + 1), effort, path))

    def _effort(self, path: Path) -> NDArray[np.float64]:
        lengths = np.abs(np.diff(path))
        density = 1 / (_STEP * self.scale((path[1:] + path[:-1]) / 2)) + _LEAST_STEPS / lengths.sum()
        return np.concatenate([[0], (lengths * density).cumsum()])

    def _arc(self, index: int, centre: complex, radius: float, start: float, sweep: float) -> Path:
        step = math.acos(self.berths[index] / radius)  # so that no chord enters the berth
        turns = np.linspace(start, start + sweep, int(abs(sweep) / step) + 2)
        return np.asarray(centre + radius * np.exp(1j * turns))

    def _divide(self, path: Path) -> Path:
        while True:
            middles = (path[1:] + path[:-1]) / 2
            long = np.flatnonzero(np.abs(np.diff(path)) > _PIECE * self.scale(middles))
            if not len(long):
                return path
            path = np.insert(path, long + 1, middles[long])

    def _shortcut(self, path: Path) -> Path:
        kept = [0]
        while kept[-1] < len(path) - 1:
            start, ahead = path[kept[-1]], path[kept[-1] + 1 :][:_REACH]
            blocked = self._blocked(start, ahead[:-1], ahead[1:])
            kept.append(kept[-1] + 1 + int(np.append(blocked, True).argmax()))
        return path[kept]

    def _round_off(self, path: Path) -> Path:
        """Replace each sharp corner by two blunter ones, as far apart as there is room for."""
        for _ in range(_HALVINGS):
            steps = np.diff(path)
            sharp = np.flatnonzero(np.abs(np.angle(steps[1:] * steps[:-1].conj())) > _SHARP)
            back, forth, corners = -steps[sharp], steps[sharp + 1], path[sharp + 1]
            reach = _CUT * np.minimum(np.abs(back), np.abs(forth))
            back, forth = back * reach / np.abs(back), forth * reach / np.abs(forth)
            for _ in range(_RETREATS):
                if not (blocked := self._blocked(corners + back, corners, corners + forth)).any():
                    break
                shrink = np.where(blocked, _RETREAT, 1)
                back, forth = shrink * back, shrink * forth
            cut = sharp[~blocked] + 1
            path[cut] += back[~blocked]
            path = np.insert(path, cut + 1, (corners + forth)[~blocked])
        return path

    def _blocked(self, start: Any, corner: Path, end: Path) -> NDArray[np.bool_]:
        """Whether going straight from start to end, and not by the corner, would touch or skip a berth."""
        a, b = (corner - start)[:, None], (end - start)[:, None]
        centres = self.centres - np.asarray(start)[..., None]
        sides = np.stack([_cross(a, centres), _cross(b - a, centres - a), _cross(-b, centres - b)])
        encloses = (sides > 0).all(0) | (sides < 0).all(0)
        return np.asarray((encloses | (self.distances(start, end) < self.berths)).any(1))


def _cross(a: Path, b: Path) -> NDArray[np.float64]:
    return np.asarray((a.conj() * b).imag)
