"""The curves that loop decoders are trained and scored on, written apart from the decoders' geometry."""

import math
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

POINTS, NOISE = 32, 0.02
TIMES = torch.arange(POINTS + 1) / POINTS

Word = tuple[int, ...]  # tokens: a, b, A, B


def text(word: Word) -> str:
    return "".join("abAB"[token] for token in word)


def embed(space: str, angles: Tensor) -> Tensor:
    """On the torus a goes round the hole. On the Klein bottle it goes round the tube."""
    tube, turn = angles.unbind(-1) if space == "klein" else angles.flip(-1).unbind(-1)
    ring, height = 2 + 0.8 * tube.cos(), 0.8 * tube.sin()
    rest = [height * (turn / 2).cos(), height * (turn / 2).sin()] if space == "klein" else [height]
    return torch.stack([ring * turn.cos(), ring * turn.sin(), *rest], dim=-1)


def resampled(loops: Tensor, count: int) -> Tensor:
    """Closed [..., points, dim] loops at `count` evenly spaced times."""
    times = torch.arange(count, device=loops.device) * loops.shape[-2] / count
    before = times.floor().long()
    after = (before + 1) % loops.shape[-2]
    return torch.lerp(loops[..., before, :], loops[..., after, :], (times - before)[:, None].to(loops))


@dataclass(frozen=True)
class Targets:
    """The paper's loops are the plain circles, from a random phase. The fair ones are based, and wobble."""

    space: str
    fair: bool
    seed: int

    def training_words(self) -> list[Word]:
        letters = range(4 if self.space == "klein" else 2)
        pairs = [(x, y) for x, y in product(letters, repeat=2) if abs(x - y) != 2]
        return [*((x,) for x in letters), *pairs]

    def test_words(self, length: int, order: str, count: int = 20) -> list[Word]:
        """Canonical words have every a before every b, and non-canonical ones do not."""
        words: list[Word] = []
        while len(words) < count:
            word = tuple(torch.randint(4 if self.space == "klein" else 2, (length,)).tolist())
            canonical = tuple(sorted(word, key=lambda token: token % 2))
            if order != "non-canonical" or word != canonical:
                words.append(canonical if order == "canonical" else word)
        return words

    def lift(self, word: Word) -> Tensor:
        """The word's closed path of [32 T + 1, 2] angles."""
        generator = torch.Generator().manual_seed(self.seed)
        size, phase = torch.rand(2, 2, 1, 2, generator=generator)
        wobble = (0.2 + 0.3 * size) * torch.sin(math.tau * (TIMES[:, None] + phase))
        wobble = self.fair * wobble * (4 * TIMES * (1 - TIMES))[:, None]
        letters = math.tau * TIMES[:, None] * torch.eye(2)[:, None] + wobble
        pieces, signs = [torch.zeros(1, 2)], torch.ones(2)
        for token in word:
            after = signs * torch.tensor([-1 if self.space == "klein" and token % 2 else 1, 1])
            path = signs * letters[token] if token < 2 else after * letters[token - 2].flip(0)
            pieces.append(pieces[-1][-1] + path[1:] - path[0])
            signs = after
        return torch.cat(pieces)

    def clean(self, word: Word, count: int = 1) -> Tensor:
        """[count, 32 T, dim] loops without noise."""
        angles = self.lift(word)[:-1].expand(count, -1, -1)
        if self.space != "wedge":
            return embed(self.space, angles if self.fair else angles + math.tau * torch.rand(count, 1, 2))
        on_b = torch.tensor(word).repeat_interleave(POINTS) % 2 == 1
        by_letter = angles.unflatten(1, (-1, POINTS))
        own = (by_letter - by_letter[:, :, :1]).flatten(1, 2)
        angle = torch.where(on_b, own[..., 1], own[..., 0])
        return torch.stack([(angle.cos() - 1) * ~on_b, angle.sin(), (angle.cos() - 1) * on_b], dim=-1)

    def sample(self, word: Word, count: int) -> Tensor:
        loops = self.clean(word, count)
        return loops + NOISE * torch.randn_like(loops)
