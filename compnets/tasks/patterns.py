"""Held-out patterns: `0,2`, `0,1,2`, or a template such as `commutator:0,1`."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import permutations, product

import numpy as np

from compnets._support.errors import CompnetsError, unknown
from compnets.algebra.factors import Ints
from compnets.algebra.groups import Group

Word = tuple[int, ...]

_LONGEST = 32
_MOST_WORDS = 120


@dataclass(frozen=True)
class HeldOut:
    """Training words contain none of `words`, and each test word contains at least one."""

    words: tuple[Word, ...]

    def __str__(self) -> str:
        return " or ".join(",".join(map(str, word)) for word in self.words)

    def occurs_in(self, words: Ints) -> Ints:
        """For each row. This plain matcher shares nothing with the sampler, and audits it."""
        found = np.zeros(len(words), bool)
        for word in self.words:
            if (room := words.shape[1] - len(word) + 1) > 0:
                found |= np.logical_and.reduce([words[:, i : i + room] == t for i, t in enumerate(word)]).any(
                    1
                )
        return found


def parse_patterns(group: Group, specs: Sequence[str | Sequence[int]]) -> list[HeldOut]:
    patterns = [HeldOut(tuple(words)) for spec in specs for words in _parse(group, spec)]
    for pattern in patterns:
        if len(pattern.words) > _MOST_WORDS or max(map(len, pattern.words)) > _LONGEST:
            raise CompnetsError(
                f"a pattern may stand for at most {_MOST_WORDS} words of at most {_LONGEST} tokens"
            )
    return list(dict.fromkeys(patterns))


def _parse(group: Group, spec: str | Sequence[int]) -> list[list[Word]]:
    if not isinstance(spec, str | tuple | list):
        raise CompnetsError(
            f'held-out patterns are a list, such as [(0, 2), "commutator:0,1"]; {spec!r} is not one'
        )
    text = spec if isinstance(spec, str) else ",".join(map(str, spec))
    template, _, listed = text.rpartition(":")
    if not re.fullmatch(r"[0-9]{1,9}([, ]+[0-9]{1,9})*", listed := listed.strip(" ()")):
        raise CompnetsError(f"{text!r} is not a pattern: write tokens as 0,2 or a template as commutator:0,1")
    word = tuple(int(token) for token in re.split("[, ]+", listed))
    if max(word) >= len(group.letters):
        raise CompnetsError(
            f"{text} names token {max(word)}, but the tokens of {group.name} are 0 to "
            f"{len(group.letters) - 1}"
        )
    if len(word) > _LONGEST:
        raise CompnetsError(f"a pattern may have at most {_LONGEST} tokens")
    if template and template not in _TEMPLATES:
        raise unknown("template", template, _TEMPLATES)
    return _TEMPLATES[template](group, word) if template else [[word]]


def _inverse(group: Group, word: Word) -> Word:
    return tuple(token for letter in reversed(word) for token in group._spell_inverse(letter))


def commutator(group: Group, a: int, b: int) -> Word:
    return (a, b, *_inverse(group, (b, a)))


def _commutator(group: Group, word: Word) -> list[list[Word]]:
    if len(word) != 2 or word[0] == word[1]:
        raise CompnetsError("a commutator takes two different tokens, as in commutator:0,1")
    return [[commutator(group, *word)]]


def _same_multiset(group: Group, word: Word) -> list[list[Word]]:
    orderings = math.factorial(len(word)) // math.prod(map(math.factorial, Counter(word).values()))
    if orderings > _MOST_WORDS or len(word) > 8:
        raise CompnetsError(f"same-multiset takes at most 8 tokens with at most {_MOST_WORDS} orderings")
    return [sorted(set(permutations(word)))]


def _reduced_word(group: Group, word: Word) -> list[list[Word]]:
    """Every word as long as this one, with its product, in which no run of tokens cancels."""
    if len(group.letters) ** len(word) > 10**6:
        raise CompnetsError("reduced-word would have to try more than a million words; give a shorter one")
    words = np.array(list(product(range(len(group.letters)), repeat=len(word))))
    path = np.column_stack([np.full(len(words), group.identity), group.prefix_products(words)])
    reduced = (np.diff(np.sort(path, axis=1), axis=1) != 0).all(1)
    if not (chosen := words[reduced & (path[:, -1] == group._product([word])[0])]).size:
        raise CompnetsError(
            f"every word of {len(word)} tokens with the product of {word} has a part that cancels"
        )
    return [[tuple(row) for row in chosen.tolist()]]


_TEMPLATES: dict[str, Callable[[Group, Word], list[list[Word]]]] = {
    "reversed": lambda group, word: [[word], [word[::-1]]],
    "commutator": _commutator,
    "inverse-cancellation": lambda group, word: [[(*word, *_inverse(group, word))]],
    "reduced-word": _reduced_word,
    "same-multiset": _same_multiset,
}
