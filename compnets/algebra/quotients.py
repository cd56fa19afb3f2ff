"""Showing that a word is not the identity, by finding a simpler group in which it survives."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from compnets.algebra.words import Word, reduced

_DEGREES = range(3, 8)  # from the first with no commuting, to where random images seldom obey a relator
_TRIES = 20_000  # random images of the generators, for each degree
_WORK = 20_000_000  # permutations multiplied, for each degree


def survives_abelianising(word: Word, generators: int, relators: Sequence[Word]) -> bool:
    """Whether the word's exponent sums lie outside the lattice of the relators' sums."""
    rest, *rows = (_exponent_sums(each, generators) for each in (word, *relators))
    for column in range(generators):
        while len(live := _nonzero_in(column, rows)) > 1:  # Euclid's algorithm, on whole rows
            for row in live[1:]:
                _subtract(row, live[0], column)
        if live:
            _subtract(rest, live[0], column)
            rows.remove(live[0])
        if rest[column]:
            return True
    return False


def survives_in_permutations(word: Word, generators: int, relators: Sequence[Word]) -> bool:
    rng, word = np.random.default_rng(0), reduced(word)
    for degree in _DEGREES:
        tries = min(_TRIES, _WORK // (10 * generators))
        images = rng.random((tries, generators, degree)).argsort(-1)
        for relator in relators:
            images = images[_is_identity(relator, images)]
        if not _is_identity(word, images[: _WORK // max(len(word), 1)]).all():
            return True
    return False


def _exponent_sums(word: Word, generators: int) -> list[int]:
    counts = Counter(word)
    return [counts[number] - counts[-number] for number in range(1, generators + 1)]


def _nonzero_in(column: int, rows: list[list[int]]) -> list[list[int]]:
    """The rows with an entry there, the smallest first."""
    return sorted((row for row in rows if row[column]), key=lambda row: abs(row[column]))


def _subtract(row: list[int], pivot: list[int], column: int) -> None:
    times = row[column] // pivot[column]
    row[:] = [a - times * b for a, b in zip(row, pivot, strict=True)]


def _is_identity(word: Word, images: NDArray[np.intp]) -> NDArray[np.bool_]:
    identity, inverses = np.arange(images.shape[-1]), images.argsort(-1)
    product = np.broadcast_to(identity, images[:, 0].shape)
    for letter in word:
        product = np.take_along_axis((images if letter > 0 else inverses)[:, abs(letter) - 1], product, 1)
    return np.asarray((product == identity).all(-1))
