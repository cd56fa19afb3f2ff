"""Words in a free group, and the text that people write them as."""

import re
from collections.abc import Iterable, Sequence

from compnets._support.errors import CompnetsError

Word = tuple[int, ...]  # generator i is i + 1, and its inverse is -(i + 1)

LONGEST_WORD = 100_000
DEEPEST_NESTING = 50

_SPACE = re.compile(r"[\s*.·∙•⋅\u00d7\u200b\ufeff]*")
_POWER = re.compile(
    r"\s*(?:(?:\^|\*\*)\s*(?:([+-]?\s*[0-9]+)|\(\s*([+-]?\s*[0-9]+)\s*\)|\{\s*([+-]?\s*[0-9]+)\s*\})|(⁻?[⁰¹²³⁴-⁹]+))"
)
_PLAIN = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789", " \t\n\r")
_DASHES = str.maketrans("\u2212\u2013\u2014", "---")


def inverse(word: Sequence[int]) -> Word:
    return tuple(-letter for letter in reversed(word))


def reduced(word: Iterable[int]) -> Word:
    kept: list[int] = []
    for letter in word:
        if kept and kept[-1] == -letter:
            kept.pop()
        else:
            kept.append(letter)
    return tuple(kept)


def cyclically_reduced(word: Iterable[int]) -> Word:
    core, cut = reduced(word), 0
    while 2 * cut < len(core) and core[cut] == -core[-1 - cut]:
        cut += 1
    return core[cut : len(core) - cut]


def spell(word: Iterable[int], names: Sequence[str]) -> str:
    """Text that reads back as this word: `abA` for one-letter names, else `tree rock^-1`."""
    if all(len(name) == 1 and "a" <= name <= "z" for name in names):
        return "".join(names[x - 1] if x > 0 else names[-x - 1].upper() for x in word)
    return " ".join(names[x - 1] if x > 0 else f"{names[-x - 1]}^-1" for x in word)


class WordReader:
    """A cursor over text that holds words: names, capitals for inverses, powers, brackets and commutators."""

    def __init__(self, text: str, names: Sequence[str] = ()) -> None:
        self.text, self.at = text.translate(_DASHES), 0
        self.learn(names)

    def learn(self, names: Sequence[str]) -> None:
        self._names = names
        capitals = {
            form: -number
            for number, name in enumerate(names, 1)
            for form in (name.upper(), name[0].upper() + name[1:])
        }
        self._letters = capitals | {name: number for number, name in enumerate(names, 1)}
        self._longest_first = sorted(self._letters, key=len, reverse=True)

    def whole_word(self) -> Word:
        word = self.word()
        if self.at < len(self.text):
            raise self.fault(f"a word cannot hold {self.text[self.at]!r} here")
        return word

    def word(self, depth: int = 0) -> Word:
        """Read up to the next mark that ends a word."""
        if depth > DEEPEST_NESTING:
            raise self.fault(f"brackets nest deeper than the limit of {DEEPEST_NESTING}")
        letters: list[int] = []
        while self.peek() and self.peek() not in ")],;=|>⟩":
            letters += self._powers(self._atom(depth))
            self._require_short(len(letters))
        return tuple(letters)

    def peek(self) -> str:
        self.take(_SPACE)
        return self.text[self.at : self.at + 1]

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.at):
            self.at = match.end()
        return match

    def skip(self, marks: str) -> bool:
        found = bool(self.peek()) and self.peek() in marks
        self.at += found
        return found

    def expect(self, marks: str) -> None:
        if not self.skip(marks):
            found = repr(self.peek()) if self.peek() else "the end"
            raise self.fault(f"expected {marks[0]!r} but found {found}")

    def fault(self, cause: str) -> CompnetsError:
        start = max(self.at - 40, 0)
        shown = "".join(c if c.isprintable() else " " for c in self.text[start : self.at + 30])
        return CompnetsError(f"at character {self.at + 1}: {cause}\n  {shown}\n  {' ' * (self.at - start)}^")

    def _atom(self, depth: int) -> Word:
        if self.skip("("):
            inner = self.word(depth + 1)
            self.expect(")")
            return inner
        if self.skip("["):
            first = self.word(depth + 1)
            self.expect(",")
            second = self.word(depth + 1)
            self.expect("]")
            return first + second + inverse(first) + inverse(second)
        if name := self._name():
            self.at += len(name)
            return (self._letters[name],)
        # Only alone: in `a1` or `abe` it is a slip, and no identity.
        alone = not any(self.text[i : i + 1].isalnum() for i in (self.at - 1, self.at + 1))
        if alone and self.skip("1eε"):
            return ()
        if self.peek() == "^":
            raise self.fault("a power is a whole number after a letter or a bracket, as in a^-1")
        raise self.fault(f"unknown letter {self.peek()!r}; the generators are {', '.join(self._names)}")

    def _name(self) -> str | None:
        fitting = [name for name in self._longest_first if self.text.startswith(name, self.at)]
        for shorter in fitting[1:]:
            before, after = self.text[self.at - 1 : self.at], self.text[self.at + len(fitting[0]) :][:1]
            rest = self.at + len(shorter)
            if (before.isalnum() or after.isalnum()) and any(
                self.text.startswith(name, rest) for name in self._letters
            ):
                raise self.fault(f"this could be {fitting[0]!r} or {shorter!r}; put spaces between the names")
        return fitting[0] if fitting else None

    def _powers(self, word: Word) -> Word:
        while match := self.take(_POWER):
            digits = next(filter(None, match.groups())).translate(_PLAIN)
            self._require_short(max(len(word), 1) * (abs(int(digits)) if len(digits) < 18 else 10**18))
            word = (word if int(digits) > 0 else inverse(word)) * abs(int(digits))
        return word

    def _require_short(self, length: int) -> None:
        if length > LONGEST_WORD:
            raise self.fault(f"the word is longer than the limit of {LONGEST_WORD:,} letters")
