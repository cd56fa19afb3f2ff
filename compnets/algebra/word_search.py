"""Looking for a word on which a state tracker breaks a property, or proving that there is none."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from compnets._support.errors import CompnetsError
from compnets.algebra.factors import Ints
from compnets.algebra.groups import Group

Predict = Callable[[Ints], Ints]  # [N, T] words to the N labels after their last tokens
Test = Callable[[Ints], Ints]  # [N, T] words to N booleans: which of them break the property

_MOST_PAIRS = 2_000_000
_LONGEST_EXHAUSTIVE = 64  # only an alphabet of one letter gets this far
_FEWEST_WORDS, _MOST_WORDS = 8, 256  # random ones of each length
_EVERY_LENGTH = 24  # up to which no length is skipped
_POWERS = range(5, 25)  # of two, past that: where a counter or a block size would show
_MOST_EDITS, _EDIT_TOKENS = 64, 16_384  # tried on a word in one round of shrinking
_LONGEST_RELATOR = 6  # below it every size of deletion is tried, since a relator may have any
_LONGEST_LOWERED = 256  # nobody reads a longer word, so its tokens are left as they are


@dataclass(frozen=True)
class WordSearch:
    """`method` is "certificate", "exhaustive" or "random". Only the first two give a shortest word."""

    method: str
    word: tuple[int, ...] | None
    tried: int
    exhaustive_up_to: int = 0
    lengths: list[int] = field(default_factory=list)

    @property
    def certified(self) -> bool:
        return self.method == "certificate" and self.word is None

    def describe(self) -> str:
        if self.method == "certificate":
            reach = f"a search of all {self.tried:,} reachable pairs of group element and model state"
            return (
                f"certified at every length by {reach}"
                if self.certified
                else "a shortest word, from the model's automaton"
            )
        every = f"every word up to length {self.exhaustive_up_to}"
        if self.word is None:
            longer = (
                f", then random words up to length {max(self.lengths):,}"
                if max(self.lengths) > self.exhaustive_up_to
                else ""
            )
            return f"not certified: a black box was tried on {every}{longer}"
        if self.method == "exhaustive":
            return "a shortest word, from exhaustive search"
        return f"from random search and shrinking, so a shorter one may exist; {every} holds"


def run_automaton(transitions: Ints, start: int, words: Ints) -> Ints:
    state = np.full(len(words), start)
    for column in words.T:
        state = transitions[state, column]
    return state


def wrong_product(group: Group, predict: Predict) -> Test:
    return lambda words: predict(words) != group._product(words)


def search_automaton(group: Group, transitions: Ints, test: Test, lookback: int = 0) -> WordSearch:
    """Breadth-first over pairs of true element and model state, with one shortest word for each pair.

    A test whose answer depends only on the pair reached, and on the last `lookback` + 1 tokens, is
    thereby tried on every word: the pairs hold the start and are closed under every token.
    """
    vocab, start = len(group.letters), group.identity
    words, elements, states = np.zeros((1, 0), np.intp), np.array([start]), np.array([start])
    seen = {(start, start)}
    while len(words):
        longer = tried = _extended(words, vocab)
        for _ in range(lookback):
            tried = _extended(tried, vocab)
        if (broken := np.flatnonzero(test(tried))).size:
            return WordSearch("certificate", tuple(tried[broken[0]].tolist()), len(seen))
        elements, states = group._edges[elements].ravel(), transitions[states].ravel()
        fresh = []
        for index, pair in enumerate(zip(elements.tolist(), states.tolist(), strict=True)):
            if pair not in seen:
                seen.add(pair)
                fresh.append(index)
        if len(seen) > _MOST_PAIRS:
            raise CompnetsError(f"the automaton reaches more than {_MOST_PAIRS:,} pairs of element and state")
        words, elements, states = longer[fresh], elements[fresh], states[fresh]
    return WordSearch("certificate", None, len(seen))


def search_black_box(
    vocab: int, test: Test, lengths: range, rng: np.random.Generator, words: int
) -> WordSearch:
    """Every word of each length while there are at most `words` of them, then long random words, shrunk."""
    tried, complete, seen = 0, 0, []
    for length in lengths:
        if vocab**length > max(words, vocab) or length > _LONGEST_EXHAUSTIVE:
            break
        batch = np.arange(vocab**length)[:, None] // vocab ** np.arange(length)[::-1] % vocab
        tried += len(batch)
        seen.append(length)
        if (broken := np.flatnonzero(test(batch))).size:
            return WordSearch("exhaustive", tuple(batch[broken[0]].tolist()), tried, complete, seen)
        complete = length
    for length in _long_lengths(lengths, complete):
        batch = _varied_words(vocab, max(_FEWEST_WORDS, min(_MOST_WORDS, words // length)), length, rng)
        tried += len(batch)
        seen.append(length)
        if (broken := np.flatnonzero(test(batch))).size:
            return WordSearch("random", shrink_word(batch[broken[0]], test, lengths), tried, complete, seen)
    return WordSearch("random", None, tried, complete, seen)


def shrink_word(word: Ints, test: Test, lengths: range, tokens: int = 2_000_000) -> tuple[int, ...]:
    """Delete runs of tokens, then lower tokens to 0, while the word still breaks the property."""
    size = len(word) // 2
    while size and tokens > 0:
        edits = min(_MOST_EDITS, 1 + _EDIT_TOKENS // len(word))
        starts = np.unique(np.linspace(0, len(word) - size, edits).astype(int))
        shorter = np.array([np.delete(word, slice(start, start + size)) for start in starts])
        tokens -= shorter.size
        if len(word) - size in lengths and (broken := np.flatnonzero(test(shorter))).size:
            word = shorter[broken[-1]]
            size = min(size, len(word) - 1)
        else:
            size = size - 1 if size <= _LONGEST_RELATOR else size // 2
    if len(word) > _LONGEST_LOWERED:
        return tuple(word.tolist())
    for position in np.flatnonzero(word)[:_MOST_EDITS]:
        lowered = np.where(np.arange(len(word)) == position, 0, word)
        word = lowered if test(lowered[None])[0] else word
    return tuple(word.tolist())


def _extended(words: Ints, vocab: int) -> Ints:
    return np.column_stack([words.repeat(vocab, axis=0), np.tile(np.arange(vocab), len(words))])


def _long_lengths(lengths: range, complete: int) -> list[int]:
    """All up to 24, then each side of the powers of two and between them, and the longest two."""
    wanted = {*range(1, _EVERY_LENGTH + 1), *lengths[-2:]}
    for size in (2**power for power in _POWERS):
        wanted |= {size - 1, size, size + 1, 3 * size // 2 + 2}
    return sorted(n for n in wanted if n in lengths and n > complete)


def _varied_words(vocab: int, count: int, length: int, rng: np.random.Generator) -> Ints:
    """Half uniform words, and half made of long runs, in which drift and counters show."""
    words = rng.integers(vocab, size=(count, length))
    for row in words[count // 2 :]:
        run_lengths = rng.integers(1, 2 + 2 ** rng.integers(length.bit_length()), size=length)
        row[:] = row[np.searchsorted(run_lengths.cumsum(), np.arange(length), side="right")]
    return words
