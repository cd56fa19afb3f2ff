"""Splitting sequences so that chosen ordered pairs occur only in the test set."""

import random
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from compnets._support.errors import CompnetsError
from compnets._support.randomness import derive

Tokens = tuple[Hashable, ...]
Pair = tuple[Hashable, Hashable]


@dataclass(frozen=True)
class PairSplit:
    """Row numbers. Equal sequences are always on one side.

    Attributes:
        train: The rows without any of the pairs.
        test: The rows with one.
        scored: A random half of `test`, on which a model and its control can both be scored.
        control: As many rows as `train`, drawn at random from all that are not scored.
    """

    train: list[int]
    test: list[int]
    scored: list[int]
    control: list[int]


def split_by_pairs(
    sequences: Iterable[Any], pairs: Iterable[Any], *, adjacent: bool = True, seed: int = 0
) -> PairSplit:
    """Hold out every sequence in which the first token of a pair comes before its second.

    Args:
        sequences: Rows of tokens, or texts whose words are parted by spaces.
        pairs: Such as `[(3, 7)]` or `["around right"]`.
        adjacent: Whether the second must follow the first at once, or may come anywhere after it.
        seed: For `scored` and `control`.

    >>> commands = ["jump left", "walk right", "walk left", "jump right", "jump right twice"]
    >>> split = split_by_pairs(commands, ["jump right"])
    >>> split.train, split.test, len(split.control)
    ([0, 1, 2], [3, 4], 3)
    """
    rows, wanted = [as_tokens(sequence) for sequence in sequences], as_pairs(pairs)
    holders = {pair: [row for row in dict.fromkeys(rows) if holds(row, pair, adjacent)] for pair in wanted}
    held_out = {row for each in holders.values() for row in each}
    _require_testable(holders, {token for row in rows if row not in held_out for token in row})
    stream = random.Random(derive(seed, "split"))
    is_scored: dict[Tokens, bool] = {}
    for each in sorted(holders.values(), key=len):  # the rarest first, so that every pair is on both sides
        fresh = [row for row in each if row not in is_scored]
        stream.shuffle(fresh)
        is_scored |= {row: place % 2 == 0 for place, row in enumerate(fresh)}
    train = [number for number, row in enumerate(rows) if row not in held_out]
    others = [number for number, row in enumerate(rows) if not is_scored.get(row)]
    return PairSplit(
        train=train,
        test=[number for number, row in enumerate(rows) if row in held_out],
        scored=[number for number, row in enumerate(rows) if is_scored.get(row)],
        control=sorted(stream.sample(others, len(train))),
    )


def holds(row: Tokens, pair: Pair, adjacent: bool) -> bool:
    if adjacent:
        return pair in pairwise(row)
    return pair[0] in row and pair[1] in row[row.index(pair[0]) + 1 :]


def as_tokens(sequence: Any) -> Tokens:
    if isinstance(sequence, str):
        return tuple(sequence.split())
    plain = sequence.tolist() if hasattr(sequence, "tolist") else sequence
    if isinstance(plain, Iterable):
        # A tensor hashes by identity, so it would equal no token.
        tokens = tuple(token.tolist() if hasattr(token, "tolist") else token for token in plain)
        if all(isinstance(token, Hashable) for token in tokens):
            return tokens
    raise CompnetsError(f"{str(sequence)[:60]} is not a sequence of tokens; a list of pairs is like [(3, 7)]")


def as_pairs(pairs: Iterable[Any]) -> list[Pair]:
    given = [] if isinstance(pairs, str) else [as_tokens(pair) for pair in pairs]
    if not given or any(len(pair) != 2 for pair in given):
        raise CompnetsError('pairs is a list of pairs of tokens, such as [(3, 7)] or ["around right"]')
    return list(dict.fromkeys((pair[0], pair[1]) for pair in given))


def _require_testable(holders: dict[Pair, list[Tokens]], trained_on: set[Hashable]) -> None:
    for pair, rows in holders.items():
        if len(rows) < 2:
            raise CompnetsError(
                f"the pair {pair} is in {len(rows)} different sequences. It needs one to be scored on, and "
                "one for the control to train on"
            )
    if unseen := [token for pair in holders for token in pair if token not in trained_on]:
        raise CompnetsError(
            f"without these pairs the token {unseen[0]!r} is never trained on, so the test would be of a new "
            "token and not of a new combination"
        )
