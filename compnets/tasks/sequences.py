"""Five classification tasks in the style of the Long Range Arena, from generators of our own."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor

from compnets._support.errors import require_count
from compnets.tasks.listops import draw_listops, padded

Example = tuple[list[int], int]
Place = tuple[int, int]

_SPACE, _DIVIDER = 27, 28  # after padding and 26 letters
_LEXICON = [[1 + code // 26**place % 26 for place in range(3)] for code in range(1000, 17_000, 251)]
_STEPS = ((0, 1), (1, 0), (0, -1), (-1, 0))


@dataclass(frozen=True)
class SequenceTask:
    """`task(count, length)` gives [count, length] tokens and labels from the global random streams.

    Token 0 is padding, and comes last.
    """

    vocab: int
    classes: int
    _draw: Callable[[int], Example]

    def __call__(self, count: int, length: int) -> tuple[Tensor, Tensor]:
        require_count("length", length, 36, 65_536)
        require_count("count", count, 1, 500_000_000 // length)
        rows, labels = zip(*(self._draw(length) for _ in range(count)), strict=True)
        return padded(rows, length), torch.tensor(labels)


def _spelled(words: list[int]) -> list[int]:
    return [letter for word in words for letter in (*_LEXICON[word], _SPACE)]


def _text(length: int) -> Example:
    """Words 0 to 7 are good, 8 to 15 bad, and 16 turns the next one round. The label is the sum's sign."""
    while True:
        words = random.choices(range(64), [3] * 16 + [8] + [0.5] * 47, k=length // 4)
        turned = [-1 if before == 16 else 1 for before in (0, *words)]
        if total := sum(t * (1 if w < 8 else -1) for w, t in zip(words, turned, strict=False) if w < 16):
            return _spelled(words), int(total > 0)


def _retrieval(length: int) -> Example:
    """Two documents, each mostly from one of four topics. The label says whether it is the same one."""
    first, label = random.randrange(4), random.randrange(2)
    second = first if label else (first + random.randint(1, 3)) % 4

    def document(topic: int) -> list[int]:
        weights = [30 if word // 4 == topic else word >= 16 for word in range(64)]
        return _spelled(random.choices(range(64), weights, k=(length - 1) // 8))

    return [*document(first), _DIVIDER, *document(second)], label


def _image(length: int) -> Example:
    """A noisy grating in 16 greys, row by row. The label is one of five directions and two periods."""
    side, label = math.isqrt(length), random.randrange(10)
    angle, period, phase = label % 5 * math.pi / 5, (3, 6)[label // 5], random.random()
    row, column = torch.arange(side)[:, None], torch.arange(side)
    wave = torch.sin(math.tau * ((row * math.sin(angle) + column * math.cos(angle)) / period + phase))
    greys = (8.5 + 4 * wave + 2 * torch.randn(side, side)).round().clamp(1, 16)
    return greys.long().flatten().tolist(), label


def _pathfinder(length: int) -> Example:
    """Two paths that never touch, with two marked ends. The label says whether one path has both."""
    side, label = math.isqrt(length), random.randrange(2)
    while True:
        first = _walk(side, set())
        if first and (second := _walk(side, {near for place in first for near in _around(place)})):
            break
    marks = (first[0], first[-1] if label else second[-1])
    pixels = dict.fromkeys(first + second, 2) | dict.fromkeys(marks, 3)
    return [pixels.get(divmod(index, side), 1) for index in range(side * side)], label


def _around(place: Place) -> list[Place]:
    return [place, *((place[0] + down, place[1] + right) for down, right in _STEPS)]


def _walk(side: int, blocked: set[Place]) -> list[Place] | None:
    path, blocked = [(random.randrange(side), random.randrange(side))], set(blocked)
    if path[0] in blocked:
        return None
    while len(path) < side + 1:
        around = _around(path[-1])
        free = [p for p in around[1:] if p not in blocked and min(p) >= 0 and max(p) < side]
        if not free:
            return None
        blocked.update(around)
        path.append(random.choice(free))
    return path


SEQUENCE_TASKS: Mapping[str, SequenceTask] = MappingProxyType(
    {
        "listops": SequenceTask(16, 10, draw_listops),
        "text": SequenceTask(28, 2, _text),
        "retrieval": SequenceTask(29, 2, _retrieval),
        "image": SequenceTask(17, 10, _image),
        "pathfinder": SequenceTask(4, 2, _pathfinder),
    }
)
