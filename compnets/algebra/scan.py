"""Running very long words through a group or an automaton, a chunk at a time, with no loop over tokens."""

import itertools

import numpy as np

from compnets.algebra.factors import Ints
from compnets.algebra.groups import Group

_BYTE = 256
_PACKED_LETTERS, _PACKED_TOKENS = 4, 8  # two bits a token put eight tokens in one 16-bit index
_LONGEST_LEAP, _LARGEST_LEAP_TABLE = 16, 2**22  # tokens and entries; a larger table falls out of the cache


class MonoidScan:
    """Multiplies words in a monoid as a tree: each pass halves them with one table lookup a pair."""

    def __init__(self, table: Ints, letters: Ints) -> None:
        self._table = table
        self._letters = letters.astype(np.uint8 if len(table) <= _BYTE else np.uint16)
        self._pairs = self._grams = None
        if len(table) <= _BYTE:  # two bytes side by side are one index into a table of all pairs
            self._pairs = self._pair_table(np.arange(len(table)))
        if len(table) <= _BYTE and len(letters) <= _PACKED_LETTERS:  # and one byte is four tokens
            first, second, third, fourth = (
                np.resize(letters, 4)[np.arange(_BYTE) >> shift & 3] for shift in (0, 2, 4, 6)
            )
            self._grams = self._pair_table(table[table[first, second], table[third, fourth]])

    def advance(self, state: Ints, words: Ints) -> Ints:
        """`state` times the product of each row of `words`."""
        whole = 0
        if self._grams is not None and words.shape[1] >= _PACKED_TOKENS:
            whole = words.shape[1] // _PACKED_TOKENS * _PACKED_TOKENS
            state = self._table[state, self._reduce(self._grams.take(_pack(words[:, :whole])))]
        if whole < words.shape[1]:
            state = self._table[state, self._reduce(self._letters.take(words[:, whole:]))]
        return state

    def _reduce(self, factors: Ints) -> Ints:
        spares = []
        while factors.shape[1] > 1:
            if factors.shape[1] % 2:
                spares.append(factors[:, -1])
                factors = factors[:, :-1]
            if self._pairs is None:
                factors = self._table[factors[:, 0::2], factors[:, 1::2]]
            else:
                factors = self._pairs.take(np.ascontiguousarray(factors).view("<u2"))
        product = factors[:, 0]
        for spare in reversed(spares):
            product = self._table[product, spare]
        return product

    def _pair_table(self, meanings: Ints) -> Ints:
        meanings = np.resize(meanings, _BYTE)
        return np.asarray(self._table[meanings, meanings[:, None]], np.uint8).ravel()


class GroupScan:
    """The ground truth. It is made from the group alone, and no model sees it."""

    def __init__(self, group: Group) -> None:
        letters = np.array(group.letters)
        if len(group) <= _BYTE:
            elements = np.arange(len(group))
            self._shape: tuple[int, ...] = (len(group),)
            self._scans = [MonoidScan(group.multiply(elements[:, None], elements), letters)]
        else:
            self._shape = group._shape
            parts = zip(group._factors, np.unravel_index(letters, self._shape), strict=True)
            self._scans = [MonoidScan(factor.table, part) for factor, part in parts]

    def advance(self, state: Ints, words: Ints) -> Ints:
        parts = zip(self._scans, np.unravel_index(state, self._shape), strict=True)
        return np.asarray(
            np.ravel_multi_index([scan.advance(part, words) for scan, part in parts], self._shape)
        )


class AutomatonScan:
    """Runs an automaton given by its [states, tokens] transitions, whatever they are.

    The maps that words induce on the states form a monoid. If it is small, as for a model that has
    learned a small group, the scan is a `MonoidScan`. Otherwise it steps through several tokens at a time.
    """

    def __init__(self, transitions: Ints) -> None:
        self._transitions = self._leaps = transitions
        self._monoid = _transition_monoid(transitions)
        self._leap, vocab = 1, transitions.shape[1]
        while (
            not self._monoid
            and self._leap < _LONGEST_LEAP
            and self._leaps.size * vocab <= _LARGEST_LEAP_TABLE
        ):
            self._leaps = transitions[self._leaps].reshape(len(transitions), -1)
            self._leap += 1

    def advance(self, state: Ints, words: Ints) -> Ints:
        if self._monoid:
            maps, scan = self._monoid
            return np.asarray(maps[scan.advance(np.zeros_like(state), words), state])
        whole = words.shape[1] // self._leap * self._leap
        places = self._transitions.shape[1] ** np.arange(self._leap)[::-1]
        for column in (words[:, :whole].reshape(len(words), -1, self._leap) @ places).T:
            state = self._leaps[state, column]
        for column in words[:, whole:].T:
            state = self._transitions[state, column]
        return state


def _pack(words: Ints) -> Ints:
    """Each eight tokens below 4 as one 16-bit number, first token lowest. In place: new arrays are slow."""
    packed = np.ascontiguousarray(words, np.uint8).view("<u8") * np.uint64(0x01041040)
    packed &= np.uint64(0xFF000000FF000000)  # the product gathered four tokens in each of these bytes
    packed *= np.uint64(1 + 2**24)  # and this one sets the two side by side
    packed >>= np.uint64(48)
    return np.asarray(packed.view(np.int64))


def _transition_monoid(transitions: Ints) -> tuple[Ints, MonoidScan] | None:
    maps = [np.arange(len(transitions), dtype=transitions.dtype)]
    number = {maps[0].tobytes(): 0}
    for known in maps:  # grows as it goes
        for following in transitions[known].T:
            if number.setdefault(following.tobytes(), len(maps)) == len(maps):
                maps.append(following)
        if len(maps) > _BYTE:
            return None
    products = [number[second[first].tobytes()] for first, second in itertools.product(maps, maps)]
    letters = np.array([number[letter.tobytes()] for letter in transitions.T])
    return np.array(maps), MonoidScan(np.reshape(products, (len(maps), -1)), letters)
