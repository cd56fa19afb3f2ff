"""The curves that loop decoders are trained and scored on."""

import math
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

POINTS, OUTPUT_POINTS, NOISE = 32, 64, 0.02  # Appendix B: for a letter, for a word, and on a coordinate

Word = tuple[int, ...]  # tokens: a, b, A, B


def text(word: Word) -> str:
    return "".join("abAB"[token] for token in word)


def embed(space: str, angles: Tensor) -> Tensor:
    """On the torus a goes round the hole. On the Klein bottle it goes round the tube."""
    tube, turn = angles.unbind(-1) if space == "klein" else angles.flip(-1).unbind(-1)
    ring, height = 2 + 0.8 * tube.cos(), 0.8 * tube.sin()
    rest = [height * (turn / 2).cos(), height * (turn / 2).sin()] if space == "klein" else [height]
    return torch.stack([ring * turn.cos(), ring * turn.sin(), *rest], dim=-1)


def on_wedge(angle: Tensor, on_b: Tensor) -> Tensor:
    """Circle a has its centre at (-1, 0, 0), and circle b at (0, 0, -1)."""
    inwards = angle.cos() - 1
    return torch.stack([inwards * ~on_b, angle.sin(), inwards * on_b], dim=-1)


def resampled(loops: Tensor, count: int) -> Tensor:
    """Closed [..., points, dim] loops at `count` evenly spaced times."""
    times = torch.arange(count, device=loops.device) * loops.shape[-2] / count
    before = times.floor().long()
    after = (before + 1) % loops.shape[-2]
    return torch.lerp(loops[..., before, :], loops[..., after, :], (times - before)[:, None].to(loops))


@dataclass(frozen=True)
class Targets:
    """The standard circles of a space, traced in a word's order.

    With `phases`, both angles of a loop start at random, as in the paper. A wedge's loop always starts where
    the circles meet. `wobble` is the seed of a bend in each generator, so that there is a shape to learn.
    """

    space: str
    phases: bool = False
    wobble: int | None = None

    def training_words(self) -> list[Word]:
        letters = range(4 if self.space == "klein" else 2)
        pairs = [(x, y) for x, y in product(letters, repeat=2) if abs(x - y) != 2]
        return [*((x,) for x in letters), *pairs]

    def test_words(self, length: int, order: str, count: int) -> list[Word]:
        """Canonical words have every a before every b, and non-canonical ones do not."""
        words: list[Word] = []
        while len(words) < count:
            word = tuple(torch.randint(4 if self.space == "klein" else 2, (length,)).tolist())
            canonical = tuple(sorted(word, key=lambda token: token % 2))
            if order != "non-canonical" or word != canonical:
                words.append(canonical if order == "canonical" else word)
        return words

    def lift(self, word: Word, points: int = POINTS) -> Tensor:
        """The word's closed path of [points * T + 1, 2] angles."""
        times = torch.linspace(0, 1, points + 1)[:, None]
        letters = math.tau * times * torch.eye(2)[:, None]  # [generators, points + 1, 2]
        if self.wobble is not None:
            size, phase = torch.rand(2, 2, 1, 2, generator=torch.Generator().manual_seed(self.wobble))
            letters += (0.2 + 0.3 * size) * torch.sin(math.tau * (times + phase)) * 4 * times * (1 - times)
        pieces, signs = [torch.zeros(1, 2)], torch.ones(2)
        for token in word:
            after = signs * torch.tensor([-1 if self.space == "klein" and token % 2 else 1, 1])
            path = signs * letters[token] if token < 2 else after * letters[token - 2].flip(0)
            pieces.append(pieces[-1][-1] + path[1:] - path[0])
            signs = after
        return torch.cat(pieces)

    def exact(self, word: Word, points: int = POINTS) -> Tensor:
        """The right answer: the [points * T, dim] loop from the base point, without noise."""
        return self._embedded(word, self.lift(word, points)[:-1])

    def sample(self, word: Word, count: int, points: int = POINTS) -> Tensor:
        """[count, points * T, dim] loops with noise."""
        angles = self.lift(word, points)[:-1].expand(count, -1, -1)
        if self.phases and self.space != "wedge":
            angles = angles + math.tau * torch.rand(count, 1, 2)
        loops = self._embedded(word, angles)
        return loops + NOISE * torch.randn_like(loops)

    def _embedded(self, word: Word, angles: Tensor) -> Tensor:
        if self.space != "wedge":
            return embed(self.space, angles)
        on_b = torch.tensor(word).repeat_interleave(angles.shape[-2] // len(word)) == 1
        return on_wedge(torch.where(on_b, angles[..., 1], angles[..., 0]), on_b)
