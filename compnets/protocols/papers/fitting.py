"""Training a loop decoder on curves of one's own."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError, require_count
from compnets._support.randomness import seeded
from compnets.protocols.runner.experiment import Cell, Diverged
from compnets.protocols.training.loop import cosine, train
from compnets.tasks.curves import chamfer, curve_loss, ordered_error

_LONGEST_CURVE = 20_000
_NOISE = 0.15  # how far off its space most points of a measured curve may lie, in the space's unit
_POINTS_TRIED = 32  # of a curve, for whether it lies on the space


def fit_curves(decoder: Any, curves: Sequence[tuple[str, Any]], *, steps: int = 500, seed: int = 0) -> float:
    """Train on pairs of a word and its [points, dim] closed curve, and return the mean squared error.

    Points are matched in order if every curve has the decoder's number of them, and else to the nearest.
    A curve that lies off the space is refused, and so is one that can be read as another class than its
    word's. 2-cells are relaxed to low Dirichlet energy.

    >>> from compnets.models import LoopDecoder
    >>> decoder, curve = LoopDecoder("torus"), LoopDecoder("torus").decode("ab").detach()
    >>> fit_curves(decoder, [("ab", curve)], steps=50) < 0.01
    True
    """
    require_count("steps", steps, 1, 10**7)
    if not len(curves):
        raise CompnetsError("there are no curves to train on")
    pairs = [_checked(decoder, number, *pair) for number, pair in enumerate(curves, 1)]
    in_order = all(len(curve) == len(word) * decoder.points_per_letter for word, curve in pairs)
    if (
        not in_order
        and max(max(len(c), len(w) * decoder.points_per_letter) for w, c in pairs) > _LONGEST_CURVE
    ):
        raise CompnetsError(
            f"a curve or its word's loop has more than the limit of {_LONGEST_CURVE:,} points"
        )
    distance = ordered_error if in_order else chamfer
    # Adam's steps must not depend on the unit of length.
    spread = max(float(torch.cat([curve for _, curve in pairs]).var(0).sum()), 1e-30)

    def error(rows: Sequence[int]) -> Tensor:
        return curve_loss(decoder, [pairs[i][0] for i in rows], [pairs[i][1] for i in rows], distance)

    def loss(model: nn.Module, rows: Tensor) -> Tensor:
        energy = decoder.cell_energy() if hasattr(decoder, "cell_energy") else 0.0
        return error(rows.tolist()) / spread + 0.01 * energy

    try:
        with seeded(seed):
            train(
                Cell("fit", seed, pairs[0][1].device),
                decoder,
                lambda step: torch.randperm(len(pairs))[:64],
                loss,
                steps=steps,
                optimizer=torch.optim.Adam(decoder.parameters(), 0.01),
                schedule=cosine(steps),
            )
    except Diverged as cause:
        raise CompnetsError(f"training diverged: {cause}") from cause
    with torch.no_grad():
        return sum(float(error([row])) for row in range(len(pairs))) / len(pairs)


def _require_on_the_space(decoder: Any, curve: Tensor) -> None:
    """Off the space a curve has no class, so nothing else would notice that its word is wrong."""
    space, tried = decoder._space, curve[:: math.ceil(len(curve) / _POINTS_TRIED)]
    strays = sum(decoder.read(point[None], tolerance=_NOISE * space.unit) is None for point in tried)
    if strays > len(tried) / 2:
        cure = ""
        if hasattr(space, "radii") and space.freedom == 2:
            cure = " of radii {:g} and {:g}, centred at 0 round the z axis. Give its own radii".format(
                *space.radii
            )
        raise CompnetsError(f"most of its points lie off the {space.title}{cure}")


def _checked(decoder: Any, number: int, word: str, points: Any) -> tuple[tuple[int, ...], Tensor]:
    try:
        tokens, curve = decoder.tokens(word), torch.as_tensor(points).detach().to(next(decoder.parameters()))
        found = decoder.read(points, tolerance=decoder._space.reach * decoder._space.unit)
        if not len(tokens) or len(curve) < 3 or not curve.isfinite().all():
            raise CompnetsError("it needs a word that is not empty, and at least 3 finite points")
        _require_on_the_space(decoder, torch.as_tensor(points))
        if found is not None and decoder.equal(found, word) is False:
            raise CompnetsError(f"its points are in the class {found or '1'!r}, which no weights can reach")
    except CompnetsError as error:
        raise CompnetsError(f"curve {number}, of the word {str(word)[:60]!r}: {error}") from error
    repeats_its_start = len(curve) == len(tokens) * decoder.points_per_letter + 1
    return tuple(tokens.tolist()), curve[:-1] if repeats_its_start else curve
