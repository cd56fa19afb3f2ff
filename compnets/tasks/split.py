"""Words that avoid, or that contain, the held-out patterns, each drawn uniformly from all such words."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from compnets._support.errors import CompnetsError
from compnets.algebra.factors import Ints
from compnets.algebra.groups import Group
from compnets.tasks.patterns import HeldOut, parse_patterns

_MOST_PATTERNS = 8
_CHUNK = 2**20  # tokens in memory at once
_SHORT = 256  # words up to this long come from the transfer matrix, and longer ones by rejection
_LARGEST_TABLE = 20_000_000
_MOST_TRANSITIONS = 500_000  # of the automaton that looks for the patterns
_MOST_WORK = 10**8  # additions, for an exact chance level
_REJECTIONS, _GRACE = 50, 4  # rejection gives up below one word in fifty, after a few words' worth of tries
_LONG, _FEWEST_BITS = 1024, 64  # so few long words means that their number grows only as a polynomial
_DEFAULTS = (("0,2", "2,0"), ("0,0",), ("1,1",), ("0,1,0",))


class Split:
    def __init__(self, group: Group, patterns: Sequence[HeldOut]) -> None:
        if not 1 <= len(patterns) <= _MOST_PATTERNS:
            raise CompnetsError(f"hold out from 1 to {_MOST_PATTERNS} patterns, not {len(patterns)}")
        self.group, self.patterns, self.vocab = group, list(patterns), len(group.letters)
        self._dtype = np.uint8 if self.vocab <= 256 else np.uint16
        # A word's state is the longest end of it that begins a pattern, and the set of patterns seen.
        starts = sorted(
            {word[:n] for pattern in patterns for word in pattern.words for n in range(len(word))}
        )
        if len(starts) * 2 ** len(patterns) * self.vocab > _MOST_TRANSITIONS:
            raise CompnetsError("these patterns are too many and too long to sample; hold out fewer")
        number = {start: index for index, start in enumerate(starts)}
        ends = [
            [[(*start, t)[n:] for n in range(len(start) + 2)] for t in range(self.vocab)] for start in starts
        ]
        self._follows = np.array(
            [[next(number[e] for e in each if e in number) for each in row] for row in ends]
        )
        self._marks = np.array(
            [
                [sum(1 << i for i, p in enumerate(patterns) if set(each) & set(p.words)) for each in row]
                for row in ends
            ]
        )
        seen = np.arange(2 ** len(patterns))
        self._next = ((seen[:, None, None] | self._marks) * len(starts) + self._follows).reshape(
            -1, self.vocab
        )
        self._avoids, self._contains = seen.repeat(len(starts)) == 0, seen.repeat(len(starts)) == seen[-1]
        self._refuse_if_degenerate()

    def __str__(self) -> str:
        return " and ".join(f"({pattern})" for pattern in self.patterns)

    def count(self, length: int, *, training: bool) -> float:
        """The number of words of this length on one side of the split."""
        return math.exp(min(self._log_count(self._avoids if training else self._contains, length), 700))

    def training_words(self, count: int, length: int, rng: np.random.Generator) -> Ints:
        return self._draw(self._avoids, count, length, rng)

    def test_words(self, count: int, length: int, rng: np.random.Generator) -> Iterator[Ints]:
        """`count` words, in chunks along their length, so that memory does not grow with it."""
        width = max(_CHUNK // count // 8 * 8, 1024)
        seeds = self._accepted_seeds(count, length, width, rng) if length > _SHORT else None
        if seeds is None:
            yield self._draw(self._contains, count, length, rng)
        else:
            for rows in zip(*(self._free_word(seed, length, width) for seed in seeds), strict=True):
                yield np.stack(rows)

    def require_test_length(self, length: int) -> None:
        if length <= _SHORT and not self.count(length, training=False):
            least = next((n for n in range(length, _SHORT + 1) if self.count(n, training=False)), None)
            raise CompnetsError(
                f"no word of length {length} contains {self}; the shortest that does has {least} tokens"
            )

    def chance(self, length: int) -> float:
        """The accuracy of always answering the commonest label of the test words.

        It is exact for short words. For long ones it is the limit, in which the labels are uniform over
        those that the length allows.
        """
        group = self.group
        if length > _SHORT or length * len(group) * self._next.size > _MOST_WORK:
            return group._period / len(group)
        targets = (self._next[:, None, :] * len(group) + group._edges).ravel()
        mass: NDArray[Any] = np.zeros(len(self._next) * len(group))
        mass[group.identity] = 1
        for _ in range(length):
            mass = np.bincount(targets, mass.repeat(self.vocab) / self.vocab, len(mass))
        labels = mass.reshape(-1, len(group))[self._contains].sum(0)
        return float(labels.max() / labels.sum())

    def _ways(self, accepted: Ints, length: int) -> Iterator[tuple[NDArray[np.float64], float]]:
        """For n = 0 to `length`: each state's accepted continuations by n tokens, and their log scale."""
        ways, scale = accepted.astype(np.float64), 0.0
        for _ in range(length + 1):
            yield ways, scale
            total = ways[self._next].sum(1)
            ways, scale = total / (total.max() or 1), scale + math.log(total.max() or 1)

    def _log_count(self, accepted: Ints, length: int) -> float:
        ways, scale = deque(self._ways(accepted, length), maxlen=1)[0]
        return math.log(ways[0]) + scale if ways[0] else -math.inf

    def _draw(self, accepted: Ints, count: int, length: int, rng: np.random.Generator) -> Ints:
        if length * max(len(self._next), count) > _LARGEST_TABLE:
            raise CompnetsError(f"{count:,} words of length {length:,} are too much to sample under {self}")
        ways = [each for each, _ in self._ways(accepted, length)]
        if not ways[length][0]:
            raise CompnetsError(
                f"no word of length {length} {'avoids' if accepted is self._avoids else 'contains'} {self}"
            )
        words, state = np.empty((count, length), self._dtype), np.zeros(count, np.intp)
        for position in range(length):
            cumulative = ways[length - position - 1][self._next[state]].cumsum(1)
            words[:, position] = (cumulative <= rng.random((count, 1)) * cumulative[:, -1:]).sum(1)
            state = self._next[state, words[:, position]]
        return words

    def _free_word(self, seed: int, length: int, width: int) -> Iterator[Ints]:
        rng = np.random.default_rng(seed)
        for start in range(0, length, width):
            yield rng.integers(self.vocab, size=min(width, length - start), dtype=self._dtype)

    def _accepted_seeds(
        self, count: int, length: int, width: int, rng: np.random.Generator
    ) -> list[int] | None:
        """Seeds of uniform words that contain every pattern. None if such words are too rare to wait for."""
        seeds: list[int] = []
        overlap = max(len(word) for pattern in self.patterns for word in pattern.words) - 1
        for attempt in itertools.count():
            if len(seeds) == count or attempt > _REJECTIONS * (len(seeds) + _GRACE):
                break
            seed, missing, tail = int(rng.integers(2**63)), self.patterns, np.zeros(0, self._dtype)
            for chunk in self._free_word(seed, length, width):
                window = np.concatenate([tail, chunk])
                missing = [p for p in missing if not p.occurs_in(window[None])[0]]
                tail = window[len(window) - overlap :]
                if not missing:
                    seeds.append(seed)
                    break
        return seeds if len(seeds) == count else None

    def _refuse_if_degenerate(self) -> None:
        group, why = self.group, None
        allowed = self._marks == 0
        reached = np.zeros((len(allowed), len(group)), bool)
        nodes, elements = np.array([0]), np.array([group.identity])
        while nodes.size and not reached.any(0).all():
            reached[nodes, elements] = True
            pairs = np.unique((self._follows[nodes] * len(group) + group._edges[elements])[allowed[nodes]])
            nodes, elements = np.divmod(pairs[~reached.ravel()[pairs]], len(group))
        if unused := [t for t in range(self.vocab) if not allowed[0, t]]:
            why = f"training would never see token {unused[0]}"
        elif self._log_count(self._avoids, _LONG) < _FEWEST_BITS * math.log(2):
            left = round(self.count(8, training=True))
            why = f"only {left} words of length 8 are left for training, constant words or nearly so"
        elif not reached.any(0).all():
            why = f"training would see only {int(reached.any(0).sum())} of the {len(group)} labels"
        if why:
            raise CompnetsError(f"holding out {self} is degenerate on {group.name}: {why}")


def make_split(group: Group, forbid: Sequence[str | Sequence[int]]) -> Split:
    """The split for these patterns, or without any, for the first of some usual ones that suits the group."""
    if forbid:
        return Split(group, parse_patterns(group, [forbid] if isinstance(forbid, str) else forbid))
    for default in _DEFAULTS:
        with suppress(CompnetsError):
            return Split(group, parse_patterns(group, default))
    raise CompnetsError(
        f"no usual pair can be held out of {group.name} with {len(group.letters)} letters; choose one "
        "with --forbid, or use --alphabet group"
    )
