"""Five classification tasks in the style of the Long Range Arena, from generators of our own."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from types import MappingProxyType

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError, require_count
from compnets.tasks.listops import depth_of, draw_listops, padded

Example = tuple[list[int], int]
Place = tuple[int, int]

_LONGEST, _MOST_TOKENS = 65_536, 500_000_000
_TRIES = 10_000  # at one example, before a level is taken not to fit its length

_SPACE, _DIVIDER = 27, 28  # after padding and 26 letters
_LEXICON = [[1 + code // 26**place % 26 for place in range(3)] for code in range(1000, 17_000, 251)]
_WORDS = range(len(_LEXICON))  # 64 distinct words of three letters
_SPELLED = 4  # tokens of a word, with its space
_GOOD, _BAD, _NOT = range(8), range(8, 16), 16
_TOPICS, _TOPIC_WORDS = 4, 4

_DIRECTIONS, _PERIODS, _GREYS = 5, (3, 6), 16
_BLANK, _PATH, _MARK = 1, 2, 3
_STEPS = ((0, 1), (1, 0), (0, -1), (-1, 0))


@dataclass(frozen=True)
class SequenceTask:
    """`task(count, length)` gives [count, length] tokens and labels from the global random streams.

    Token 0 is padding, and comes last. `level` sets how hard the task is: the depth of ListOps' nesting, or
    the pixels in each of Pathfinder's paths.

    >>> tokens, labels = SEQUENCE_TASKS["listops"](8, 12, level=2)
    >>> tokens.shape, labels.shape
    (torch.Size([8, 12]), torch.Size([8]))
    """

    vocab: int
    classes: int
    _draw: Callable[[int], Example]
    _attempt: Callable[[int, int], Example | None] | None = None  # at a length and a level
    _shortest: int = 36

    def __call__(self, count: int, length: int, *, level: int | None = None) -> tuple[Tensor, Tensor]:
        require_count("length", length, self._shortest, _LONGEST)
        require_count("count", count, 1, _MOST_TOKENS // length)
        if level is None:
            examples = [self._draw(length) for _ in range(count)]
        else:
            require_count("level", level, 2, length)
            examples = [self._at_level(length, level) for _ in range(count)]
        rows, labels = zip(*examples, strict=True)
        return padded(rows, length), torch.tensor(labels)

    def _at_level(self, length: int, level: int) -> Example:
        if self._attempt is None:
            raise CompnetsError("this task has no levels; listops and pathfinder do")
        for _ in range(_TRIES):
            if example := self._attempt(length, level):
                return example
        raise CompnetsError(f"no example of level {level} was found at length {length}; change one of them")


def _listops_of_depth(length: int, depth: int) -> Example | None:
    tokens, label = draw_listops(length)
    return (tokens, label) if depth_of(tokens) == depth else None


def _spelled(words: list[int]) -> list[int]:
    return [letter for word in words for letter in (*_LEXICON[word], _SPACE)]


def _text(length: int) -> Example:
    """Some words are good, some bad, and one turns the next round. The label is the sign of their sum."""
    weights = [3] * (len(_GOOD) + len(_BAD)) + [8] + [0.5] * (len(_WORDS) - _NOT - 1)  # the rest is filler
    while True:
        words = random.choices(_WORDS, weights, k=length // _SPELLED)
        total = 0
        for before, word in zip([None, *words], words, strict=False):
            worth = (word in _GOOD) - (word in _BAD)
            total += -worth if before == _NOT else worth
        if total:
            return _spelled(words), int(total > 0)


def _retrieval(length: int) -> Example:
    """Two documents, each mostly from one of four topics. The label says whether it is the same one."""
    first, label = random.randrange(_TOPICS), random.randrange(2)
    second = first if label else (first + random.randint(1, _TOPICS - 1)) % _TOPICS

    def document(topic: int) -> list[int]:
        is_filler = [word >= _TOPICS * _TOPIC_WORDS for word in _WORDS]
        weights = [30 if word // _TOPIC_WORDS == topic else is_filler[word] for word in _WORDS]
        return _spelled(random.choices(_WORDS, weights, k=(length - 1) // (2 * _SPELLED)))

    return [*document(first), _DIVIDER, *document(second)], label


def _image(length: int) -> Example:
    """A noisy grating in 16 greys, row by row. The label is one of five directions and two periods."""
    side, label = math.isqrt(length), random.randrange(_DIRECTIONS * len(_PERIODS))
    angle = label % _DIRECTIONS * math.pi / _DIRECTIONS
    period, phase = _PERIODS[label // _DIRECTIONS], random.random()
    row, column = torch.arange(side)[:, None], torch.arange(side)
    wave = torch.sin(math.tau * ((row * math.sin(angle) + column * math.cos(angle)) / period + phase))
    middle, contrast, noise = (1 + _GREYS) / 2, _GREYS / 4, _GREYS / 8
    greys = (middle + contrast * wave + noise * torch.randn(side, side)).round().clamp(1, _GREYS)
    return greys.long().flatten().tolist(), label


def _pathfinder(length: int) -> Example:
    """Two paths that never touch, with two marked ends. The label says whether one path has both."""
    side, label = math.isqrt(length), random.randrange(2)
    while not (paths := _two_paths(side, side + 1)):
        pass
    return _picture(side, *paths, label)


def _pathfinder_with(length: int, pixels: int) -> Example | None:
    """Both answers put the marks equally far apart. Left to chance, that distance all but gives the label."""
    side = math.isqrt(length)
    if not (paths := _two_paths(side, pixels)):
        return None
    for first, second in product(*([path, path[::-1]] for path in paths)):
        if _offset(first[0], first[-1]) == _offset(first[0], second[-1]):
            return _picture(side, first, second, random.randrange(2))
    return None


def _offset(start: Place, end: Place) -> list[int]:
    return sorted(abs(a - b) for a, b in zip(start, end, strict=True))


def _two_paths(side: int, pixels: int) -> tuple[list[Place], list[Place]] | None:
    first = _walk(side, pixels, set())
    second = first and _walk(side, pixels, {near for place in first for near in _around(place)})
    return (first, second) if first and second else None


def _picture(side: int, first: list[Place], second: list[Place], label: int) -> Example:
    marks = (first[0], first[-1] if label else second[-1])
    pixels = dict.fromkeys(first + second, _PATH) | dict.fromkeys(marks, _MARK)
    return [pixels.get(divmod(index, side), _BLANK) for index in range(side * side)], label


def _around(place: Place) -> list[Place]:
    return [place, *((place[0] + down, place[1] + right) for down, right in _STEPS)]


def _walk(side: int, pixels: int, blocked: set[Place]) -> list[Place] | None:
    """A path that never touches itself, or None if it ran into a dead end."""
    path, blocked = [(random.randrange(side), random.randrange(side))], set(blocked)
    if path[0] in blocked:
        return None
    while len(path) < pixels:
        around = _around(path[-1])
        free = [p for p in around[1:] if p not in blocked and min(p) >= 0 and max(p) < side]
        if not free:
            return None
        blocked.update(around)
        path.append(random.choice(free))
    return path


SEQUENCE_TASKS: Mapping[str, SequenceTask] = MappingProxyType(
    {
        "listops": SequenceTask(16, 10, draw_listops, _listops_of_depth, _shortest=8),
        "text": SequenceTask(28, 2, _text),
        "retrieval": SequenceTask(29, 2, _retrieval),
        "image": SequenceTask(17, 10, _image),
        "pathfinder": SequenceTask(4, 2, _pathfinder, _pathfinder_with, _shortest=25),
    }
)
