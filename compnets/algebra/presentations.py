"""A group given by generators and relations."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

from compnets._support.errors import CompnetsError
from compnets.algebra.quotients import survives_abelianising, survives_in_permutations
from compnets.algebra.rewriting import Derivation, Rewriting
from compnets.algebra.words import Word, WordReader, cyclically_reduced, inverse, spell

MOST_GENERATORS = 64
MOST_RELATIONS = 256
LONGEST_RELATOR = 512
MOST_RELATOR_LETTERS = 4096

_NAME = re.compile(r"[^\W\d_](?:(?![⁰¹²³⁴-⁹])\w)*'*")
_RESERVED = re.compile(r"[()\[\]{},;=|<>⟨⟩^*·\x00-\x1f]|^[\s.]|[\s.]$")


@dataclass(frozen=True)
class Presentation:
    """Each relator is a cyclically reduced word that equals the identity."""

    generators: tuple[str, ...]
    relators: tuple[Word, ...] = ()

    def __post_init__(self) -> None:
        require_names(self.generators)
        lengths = [len(relator) for relator in self.relators]
        for what, count, limit in (
            ("relations", len(lengths), MOST_RELATIONS),
            ("letters in one relation", max(lengths, default=0), LONGEST_RELATOR),
            ("letters in its relations", sum(lengths), MOST_RELATOR_LETTERS),
        ):
            if count > limit:
                raise CompnetsError(f"the presentation has {count:,} {what}; the limit is {limit:,}")

    @classmethod
    def of(cls, generators: Iterable[str], equations: Iterable[tuple[Word, Word]]) -> Self:
        """An equation that holds in every group, such as a = a, is left out."""
        relators = (cyclically_reduced(left + inverse(right)) for left, right in equations)
        return cls(tuple(generators), tuple(filter(None, relators)))

    @classmethod
    def parse(cls, text: str) -> Self:
        reader = WordReader(text)
        reader.expect("<⟨")
        names = [_generator(reader)]
        while reader.skip(",") or _NAME.match(reader.peek()):
            names.append(_generator(reader))
            if len(names) > MOST_GENERATORS:
                break
        if reader.peek() in ("=", "^"):
            raise reader.fault("expected '|' between the generators and the relations")
        require_names(names)
        reader.learn(names)
        equations = read_equations(reader) if reader.skip("|;:\u2223") else []
        reader.expect(">⟩")
        if reader.peek():
            raise reader.fault("nothing may follow the closing '>'")
        return cls.of(names, equations)

    def word(self, text: str) -> Word:
        if not isinstance(text, str):
            raise CompnetsError(f'a word is text such as "abA", not {type(text).__name__}')
        return WordReader(text, self.generators).whole_word()

    def spell(self, word: Iterable[int]) -> str:
        return spell(word, self.generators)

    def compare(self, first: Word, second: Word) -> Derivation | bool | None:
        """Steps from one word to the other, False if they differ, or None if neither could be shown."""
        difference = first + inverse(second), len(self.generators), self.relators
        if survives_abelianising(*difference):
            return False
        rewriting = self._rewriting
        if not (derivation := rewriting.join(first, second)) and not rewriting.decides:
            rewriting.complete()
            derivation = rewriting.join(first, second)
        return derivation or (False if rewriting.decides or survives_in_permutations(*difference) else None)

    @cached_property
    def _rewriting(self) -> Rewriting:
        return Rewriting(len(self.generators), self.relators)

    def __getstate__(self) -> dict[str, object]:
        return {"generators": self.generators, "relators": self.relators}

    def __str__(self) -> str:
        relations = ", ".join(self.spell(relator) for relator in self.relators)
        return f"<{', '.join(self.generators)} | {relations}>"


def read_equations(reader: WordReader) -> list[tuple[Word, Word]]:
    """Relations parted by commas. `u = v = w` is two equations, and a bare `u` means `u = 1`."""
    equations: list[tuple[Word, Word]] = []
    while reader.peek() and reader.peek() not in ">⟩":
        sides = [_side(reader)]
        while reader.skip("="):
            sides.append(_side(reader))
        # With 1 in a chain, each other side is a relator of its own: a^2 = b^3 = 1.
        trivial = len(sides) == 1 or () in sides
        equations += [(side, ()) for side in sides] if trivial else list(pairwise(sides))
        if len(equations) > 2 * MOST_RELATIONS:
            raise reader.fault(f"there are more relations than the limit of {MOST_RELATIONS}")
        if not reader.skip(",;"):
            break
    return equations


def require_names(names: Sequence[object]) -> None:
    if not 1 <= len(names) <= MOST_GENERATORS:
        raise CompnetsError(f"a space has 1 to {MOST_GENERATORS} generators, not {len(names):,}")
    seen: dict[str, str] = {}
    for name in names:
        if not isinstance(name, str) or not 0 < len(name) <= 100 or _RESERVED.search(name):
            raise CompnetsError(
                f"{name!r} cannot name a generator: a name is text without brackets or any of , ; = | ^ *"
            )
        if name.upper() in seen:
            other = seen[name.upper()]
            raise CompnetsError(
                f"the name {name!r} is given twice"
                if other == name
                else f"the names {other!r} and {name!r} differ only in case, and capitals are inverses"
            )
        seen[name.upper()] = name


def _generator(reader: WordReader) -> str:
    reader.peek()
    if not (match := reader.take(_NAME)):
        raise reader.fault("expected the name of a generator")
    return match[0]


def _side(reader: WordReader) -> Word:
    reader.peek()
    start, word = reader.at, reader.word()
    if reader.at == start:
        raise reader.fault("expected a word; write 1 for the identity")
    if len(word) > LONGEST_RELATOR:
        raise reader.fault(f"the relation is longer than the limit of {LONGEST_RELATOR} letters")
    return word
