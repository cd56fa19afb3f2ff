"""The decoder of a space: a loop for each generator, concatenation, and a disc for each relation."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError, require_count
from compnets.algebra.rewriting import Move
from compnets.algebra.words import Word, reduced
from compnets.models import loop_files
from compnets.spaces.obstacles import Obstacles
from compnets.spaces.space import Space, sweep
from compnets.spaces.specs import Spec, make_space, with_radii

MODES = 12  # cosines in a generator's shape, which are enough to reach the paper's noise
_WAVES = (2, 4, 8)  # the frequencies at which a 2-cell sees its disc
_RINGS, _SPOKES = 12, 64  # of the grid on which a disc's energy is summed
_LARGEST_WEIGHT = 1e3
_TOLERANCE = 1e-3
LONGEST_PLAN = 200
MOST_NUMBERS = 200_000_000  # in one curve or one homotopy


class Words(nn.Module):
    """What all decoders of a space share. The tokens are its generators, and then their inverses."""

    def __init__(self, spec: Spec | Space) -> None:
        super().__init__()
        self._space = spec if isinstance(spec, Space) else make_space(spec)
        self.generators = self._space.presentation.generators
        self.points_per_letter, self.dim = self._space.points, self._space.dim

    def tokens(self, word: str) -> Tensor:
        """The [T] tokens of a word such as `abA` or `a b a^-1`."""
        return self._tokens(self._word(word))

    def decode(self, word: str) -> Tensor:
        """The word's [points, dim] loop. It starts at the base point, and its last step returns there."""
        tokens = self.tokens(word)
        require_size(len(tokens) * self.points_per_letter * self.dim)
        curve: Tensor = self(tokens[None])[0]
        return curve

    def read(self, curve: Any, *, tolerance: float | None = None) -> str | None:
        """A word for a closed curve's class, or None if the curve is off the space or too coarse to tell.

        A point may be `tolerance` off the space: by default 0.001, scaled with the radius of any tube.
        """
        tolerance = _TOLERANCE * self._space.unit if tolerance is None else tolerance
        points = np.asarray(curve.detach().cpu().double() if isinstance(curve, Tensor) else curve, float)
        if points.ndim != 2 or points.shape[1] != self.dim:
            raise CompnetsError(f"a curve on this space is [points, {self.dim}], not {list(points.shape)}")
        if not np.isfinite(points).all():
            return None
        word = self._space.read(points, tolerance) if len(points) else ()
        return None if word is None else self._space.presentation.spell(word)

    def equal(self, first: str, second: str) -> bool | None:
        """Whether two words are one class. None if that could not be decided, which no named space gives."""
        found = self._space.presentation.compare(self._word(first), self._word(second))
        return None if found is None else bool(found)

    def _word(self, text: str) -> Word:
        try:
            return self._space.presentation.word(text)
        except CompnetsError as error:
            raise CompnetsError(f"in the word, {error}") from error

    def _tokens(self, word: Word) -> Tensor:
        tokens = [x - 1 if x > 0 else len(self.generators) - x - 1 for x in word]
        return torch.tensor(tokens, dtype=torch.long, device=next(self.parameters()).device)


class LoopDecoder(Words):
    """Maps [B, T] tokens to [B, T * points_per_letter, dim] loops: a strict monoidal functor at any weights.

    `spec` is a presentation such as `<a, b | ab = ba>`, a name such as `klein`, an Agda file, or a TOML
    file or its table. The 2-cells serve `deform` alone. Without them, this is the paper's transport
    decoder. `radii` are those of a torus's or a Klein bottle's ring and tube, by default 2 and 0.8.

    >>> klein = LoopDecoder("klein")
    >>> klein.equal(klein.read(klein.decode("baB")), "A")
    True
    """

    modes: Tensor

    def __init__(
        self, spec: Spec | Space, *, cells: bool = True, radii: tuple[float, float] | None = None
    ) -> None:
        super().__init__(spec)
        space = self._space if radii is None else with_radii(self._space, radii)
        self.register_buffer("modes", cosine_modes(space.points), persistent=False)
        self.shapes = nn.Parameter(torch.zeros(len(self.generators), MODES, space.freedom))
        self.cells = nn.ModuleList(_cell(space.bend_dim) for _ in space.presentation.relators if cells)
        if isinstance(space, Obstacles):
            self.double()

    def forward(self, tokens: Tensor) -> Tensor:
        # The table does not depend on the input and a lookup does no arithmetic, so composition is bit-exact.
        return _looked_up(self._table(), tokens)

    def deform(self, first: str, second: str, *, steps: int = 16) -> list[Tensor]:
        """Based loops from `decode(first)` to `decode(second)`, `steps` of them for each rewrite."""
        require_count("steps", steps, 1, 10_000)
        word = list(self._word(first))
        derivation = self._space.presentation.compare(tuple(word), self._word(second))
        if derivation is None:
            raise CompnetsError(
                "these words could not be shown equal or unequal, so there is no homotopy to give"
            )
        if isinstance(derivation, bool):
            raise CompnetsError(
                f"{first[:60]!r} and {second[:60]!r} are not equal, so no homotopy joins them"
            )
        moves, length, size = [], len(word), 0
        for move in derivation.moves():
            size += (length + len(move.new)) * steps * self.points_per_letter * self.dim
            require_size(size)
            length += len(move.new) - len(move.old)
            moves.append(move)
        table = self._table()
        frames = [_looked_up(table, self._tokens(tuple(word)))]
        for move in moves:
            start, end = (self.points_per_letter * (move.position + n) for n in (0, len(move.old)))
            before, after = frames[-1][:start], frames[-1][end:]
            frames += [torch.cat([before, patch, after]) for patch in self._sweep(move, table, steps)]
            word[move.position : move.position + len(move.old)] = move.new
            frames.append(_looked_up(table, self._tokens(tuple(word))))
        return frames

    def cell_energy(self) -> Tensor:
        """The Dirichlet energy of the relations' discs. Lowering it trains the 2-cells, and nothing else."""
        radius = torch.linspace(0, 1, _RINGS + 1).to(self.modes)
        turn = torch.linspace(0, math.tau, _SPOKES + 1).to(self.modes)
        grid = radius[:, None, None] * torch.stack([turn.cos(), turn.sin()], dim=-1)
        energy = self.modes.new_zeros(())
        for index in range(len(self.cells)):
            disc = self._disc(index, grid, self._wiggle().detach())  # [radii, turns, dim]
            outwards = disc.diff(dim=0)[:, 1:].square().sum(-1) * (radius[1:, None] - radius[1] / 2)
            around = disc.diff(dim=1)[1:].square().sum(-1) / radius[1:, None]
            energy = energy + (outwards.sum() * turn[1] / radius[1] + around.sum() * radius[1] / turn[1]) / 2
        return energy

    def shortest(self, word: str) -> Tensor:
        """Among obstacles: a tight loop in the word's class, which need not pass the base between letters."""
        if not isinstance(self._space, Obstacles):
            raise CompnetsError(f"shortest paths are planned among obstacles, not on the {self._space.title}")
        letters = reduced(self._word(word))
        require_count("the length of a word to plan", len(letters), 0, LONGEST_PLAN)
        return torch.from_numpy(self._space.shortest(letters))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `decoder.safetensors` in the folder: the space and the weights."""
        loop_files.write(Path(folder), self._space, self.state_dict())

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        space, state = loop_files.read(Path(folder))
        with torch.random.fork_rng([]):
            decoder = cls(space, cells=any(name.startswith("cells.") for name in state))
        try:
            decoder.to(torch.promote_types(state["shapes"].dtype, decoder.shapes.dtype)).load_state_dict(
                state
            )
        except (KeyError, RuntimeError) as error:
            raise CompnetsError(f"the weights in {folder} do not fit its space") from error
        return decoder

    def _wiggle(self) -> Tensor:
        # Far past where tanh is flat, the clamp keeps a sum of huge weights from overflowing to NaN.
        return self.modes @ self.shapes.clamp(
            -_LARGEST_WEIGHT, _LARGEST_WEIGHT
        )  # [generators, points, freedom]

    def _table(self) -> Tensor:
        generators = torch.arange(len(self.generators), device=self.shapes.device)
        loops = self._space.loops(generators, self._wiggle())
        return torch.cat([loops, backwards(loops)])  # [tokens, points, dim]

    def _disc(self, index: int, place: Tensor, wiggle: Tensor) -> Tensor:
        bend = self.cells[index](_waves(place)) if self.cells else place.new_zeros(self._space.bend_dim)
        return self._space.disc(self._space.presentation.relators[index], wiggle, place, bend.nan_to_num())

    def _sweep(self, move: Move, table: Tensor, steps: int) -> Iterator[Tensor]:
        """What stands in place of the rewritten letters, strictly between the move's two ends."""
        times = torch.linspace(0, 1, steps + 1).to(table)[1:-1]
        if move.relator is None:  # an excursion out along a letter and back, drawn in or let out
            loop = _looked_up(table, self._tokens((move.old or move.new)[:1]))
            for time in (times.flip(0) if move.old else times).tolist():
                reach = min(round(time * len(loop)), len(loop) - 1)
                yield torch.cat([loop[: reach + 1], loop[1:reach].flip(0)])
            return
        place = sweep(move, times, self.points_per_letter)
        for patch in self._disc(move.relator, place, self._wiggle()):
            yield torch.cat([table[0, :1], patch[1:]])  # the corner is the base point, to the bit


def cosine_modes(points: int) -> Tensor:
    return torch.cos(math.pi * (torch.arange(points)[:, None] + 0.5) / points * torch.arange(1, MODES + 1))


def backwards(loops: Tensor) -> Tensor:
    """The closed loop reversed, without its last point: it starts at the base point too."""
    return loops.flip(-2).roll(1, dims=-2)


def require_size(numbers: int) -> None:
    if numbers > MOST_NUMBERS:
        raise CompnetsError(f"the result would hold more than the limit of {MOST_NUMBERS:,} numbers")


def _looked_up(table: Tensor, tokens: Tensor) -> Tensor:
    points = nn.functional.embedding(tokens, table.flatten(1))
    return points.view(*tokens.shape[:-1], tokens.shape[-1] * table.shape[1], table.shape[2])


def _waves(place: Tensor) -> Tensor:
    """An MLP of the bare coordinates is slow to learn the creases that the disc's corners make."""
    return torch.cat([place, *(wave(rate * place) for rate in _WAVES for wave in (torch.sin, torch.cos))], -1)


def _cell(outputs: int, width: int = 64) -> nn.Module:
    last = nn.Linear(width, outputs)
    for parameter in last.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(
        nn.Linear(2 + 4 * len(_WAVES), width), nn.GELU(), nn.Linear(width, width), nn.GELU(), last
    )
