"""A closed curve's homotopy class, from its points alone. No code here is shared with the decoders.

Each reader answers None for a curve that is off its space, or whose steps are too long to follow.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from compnets.algebra.words import Word, inverse, reduced

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_LONGEST_STEP = math.pi / 2  # well short of the half turn at which a step could have gone either way
_LEAST_COSINE = 0.05  # between two lines in a row; near a right angle the lift's sign is a guess
_DEEP = 0.45  # into a disc, from where a point is read by the disc's coordinates and not by the circles'
_TINY = 1e-300  # keeps a step of no length from dividing by zero


class Radii(NamedTuple):
    """Of a torus or a Klein bottle: from the centre to the middle of the tube, and of the tube."""

    ring: float = 2.0  # the paper's
    tube: float = 0.8


def torus(curve: Floats, tolerance: float, radii: Radii) -> Word | None:
    if curve.shape[1] == 3:
        x, y, z = curve.T
        planes = np.stack([x + 1j * y, np.hypot(x, y) - radii.ring + 1j * z], axis=1)
        off = np.abs(planes[:, 1]) - radii.tube
    else:
        planes = curve[:, ::2] + 1j * curve[:, 1::2]
        off = np.abs(planes) - 1
    turns = _turns(np.angle(_closed(planes)))
    if turns is None or np.abs(off).max() > tolerance:
        return None
    return _powers(enumerate(turns, 1))


def klein_bottle(curve: Floats, tolerance: float, radii: Radii, tube: int, ring: int) -> Word | None:
    x, y, z, w = _closed(curve).T
    turn = np.unwrap(np.arctan2(y, x))
    twisted = (z + 1j * w) * np.exp(-0.5j * turn)  # real on the bottle
    section = np.hypot(x, y) - radii.ring + 1j * twisted.real
    angles = np.stack([np.unwrap(np.angle(section)), turn], axis=1)
    off = np.hypot(np.abs(section) - radii.tube, twisted.imag)
    if off.max() > tolerance or np.abs(np.diff(angles, axis=0)).max() >= _LONGEST_STEP:
        return None
    rings = round((turn[-1] - turn[0]) / math.tau)
    return _powers([(tube, round((angles[-1, 0] - (-1) ** rings * angles[0, 0]) / math.tau)), (ring, rings)])


def projective_plane(curve: Floats, tolerance: float) -> Word | None:
    entries = curve / np.sqrt([1, 1, 1, 2, 2, 2])
    values, vectors = np.linalg.eigh(entries[:, [[0, 3, 4], [3, 1, 5], [4, 5, 2]]])
    lines = _closed(vectors[:, :, -1])
    cosines = (lines[1:] * lines[:-1]).sum(1)
    if np.abs(values - [0, 0, 1]).max() > tolerance or np.abs(cosines).min() < _LEAST_COSINE:
        return None
    return (1,) * int((cosines < 0).sum() % 2)


def wedge_centres(count: int) -> Floats:
    turns = math.tau * np.arange(count) / max(count, 4)
    return -np.stack([np.cos(turns), np.zeros(count), np.sin(turns)], axis=1).round(12)


def wedge(curve: Floats, tolerance: float, count: int) -> Word | None:
    outwards = curve @ wedge_centres(count).T
    circle = outwards.argmax(1)
    place = 1 - outwards.max(1) + 1j * curve[:, 1]
    aside = np.linalg.norm(
        curve[:, ::2] - outwards.max(1)[:, None] * wedge_centres(count)[circle, ::2], axis=1
    )
    hops, near = _hops(_closed(circle), np.angle(_closed(place)))
    if np.hypot(np.abs(place) - 1, aside).max() > tolerance or not near.all():
        return None
    return reduced(hops[hops != 0].tolist())


def presentation_complex(
    curve: Floats, tolerance: float, count: int, relators: Sequence[Word]
) -> Word | None:
    """Push each point out from its disc's centre onto the circles, and follow it there."""
    curve = _closed(curve)
    rows = np.arange(len(curve))
    planes = curve[:, : 2 * count].reshape(len(curve), count, 2)
    owns = curve[:, 2 * count :].reshape(len(curve), -1, 3)
    disc = owns[:, :, 0].argmax(1)
    depth = owns[rows, disc, 0].clip(0, 1)
    lengths = np.array([len(relator) for relator in relators])
    around = np.arctan2(owns[rows, disc, 2], owns[rows, disc, 1]) / math.tau % 1 * lengths[disc]
    side = np.minimum(around.astype(int), lengths[disc] - 1)
    letter = np.concatenate(relators)[(lengths.cumsum() - lengths)[disc] + side]

    # Near the circles a disc's own coordinates vanish, and near its centre the circles' do.
    deep, nearest = depth > _DEEP, np.linalg.norm(planes, axis=2).argmax(1)
    seen = planes[rows, nearest] / (1 - np.minimum(depth, 0.5))[:, None]
    circle = np.where(deep, np.abs(letter) - 1, nearest)
    from_disc = np.angle(np.exp(1j * math.tau * (around - side) * np.sign(letter)))
    angle = np.where(deep, from_disc, np.arctan2(seen[:, 1], 1 - seen[:, 0]))

    # Rebuild each point from what was read. Whatever is left over is its distance from the space.
    expected_planes, expected_owns = np.zeros_like(planes), np.zeros_like(owns)
    expected_planes[rows, circle] = (1 - depth)[:, None] * np.stack([1 - np.cos(angle), np.sin(angle)], 1)
    turn = math.tau * around / lengths[disc]
    expected_owns[rows, disc] = (depth * [depth**0, (1 - depth) * np.cos(turn), (1 - depth) * np.sin(turn)]).T
    glued = np.abs(1 - np.exp(1j * from_disc)) * (np.abs(letter) - 1 != circle)
    glued += np.abs(np.exp(1j * angle) - np.exp(1j * from_disc))
    off = [planes - expected_planes, owns - expected_owns, glued * depth * (1 - depth) / lengths[disc]]
    if max(np.abs(each).max() for each in off) > tolerance:
        return None

    hops, near = _hops(circle, angle)
    inside = deep[1:] & deep[:-1] & (disc[1:] == disc[:-1])
    along_the_circles = near & (np.abs(np.diff(depth)) < _DEEP) & ~(deep[1:] & deep[:-1])
    if not (inside | along_the_circles).all():
        return None
    corner = side + (angle * letter < 0)  # the nearer end of the side
    word: list[int] = []
    for step in np.flatnonzero(np.where(inside, np.diff(corner), hops)):
        start, end, relator = corner[step], corner[step + 1], relators[disc[step]]
        if inside[step]:  # within one disc all ways are alike, so go round its edge
            word += relator[start:end] if start <= end else inverse(relator[end:start])
        else:
            word.append(int(hops[step]))
    return reduced(word)


def obstacles(curve: Floats, centres: Floats, radii: Floats, viewpoint: Floats) -> Word | None:
    """Each obstacle casts a ray away from the viewpoint. The word lists the rays that the curve crosses."""
    points = (_closed(curve) - viewpoint) @ [1, 1j]
    crossings = []
    for number, (centre, radius) in enumerate(zip((centres - viewpoint) @ [1, 1j], radii, strict=True), 1):
        turned = (points - centre) * abs(centre) / centre  # the ray is now the positive real axis
        start, step = turned[:-1], np.diff(turned)
        nearest = (-(start * step.conj()).real / np.maximum(np.abs(step) ** 2, _TINY)).clip(0, 1)
        if np.abs(start + nearest * step).min() <= radius:
            return None
        for index in np.flatnonzero(np.diff(turned.imag > 0)):
            when = -start[index].imag / step[index].imag
            if (start[index] + when * step[index]).real > 0:
                crossings.append((index, when, number if step[index].imag > 0 else -number))
    return reduced(letter for _, _, letter in sorted(crossings))


def _closed(values: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([values, values[:1]])


def _turns(angles: Floats) -> list[int] | None:
    steps = np.diff(np.unwrap(angles, axis=0), axis=0)
    if np.abs(steps).max() >= _LONGEST_STEP:
        return None
    return [round(total / math.tau) for total in steps.sum(0)]


def _powers(exponents: Iterable[tuple[int, int]]) -> Word:
    word: list[int] = []
    for letter, power in exponents:
        word += [letter if power > 0 else -letter] * abs(power)
    return tuple(word)


def _hops(circle: Indices, angle: Floats) -> tuple[Indices, NDArray[np.bool_]]:
    """For each step along a wedge: the letter whose far point it passes, or 0, and whether it is short."""
    same, change = circle[1:] == circle[:-1], np.diff(angle)
    length = np.where(same, np.abs(np.angle(np.exp(1j * change))), np.abs(angle[1:]) + np.abs(angle[:-1]))
    passes = same & (np.abs(change) > math.pi)
    return passes * (circle[1:] + 1) * np.where(change < 0, 1, -1), length < _LONGEST_STEP
