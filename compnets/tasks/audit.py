"""Checking a data set of words: its labels, and what it shares with another."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from compnets.algebra.groups import Group
from compnets.tasks.patterns import Word
from compnets.tasks.word_files import Rows


def audit_labels(group: Group, data: Sequence[Rows]) -> dict[str, Any]:
    wrong_rows, wrong, labels, opposite = [], 0, 0, True
    for rows in data:
        given, truth = rows.labels >= 0, group.prefix_products(rows.words)
        errors = given & (rows.labels != truth)
        wrong, labels = wrong + int(errors.sum()), labels + int(given.sum())
        opposite = opposite and not (given & (rows.labels != _opposite_products(group, rows))).any()
        for row in np.flatnonzero(errors.any(1)):
            at = int(errors[row].argmax())
            found = {
                "row": rows.numbers[row],
                "line": rows.lines[row],
                "position": at,
                "label": rows.labels[row, at],
                "expected": truth[row, at],
            }
            wrong_rows.append({key: int(value) for key, value in found.items()})
    return {
        "rows": sum(len(rows.words) for rows in data),
        "labels": labels,
        "wrong_labels": wrong,
        "opposite_order": bool(wrong) and opposite,
        "wrong_rows": sorted(wrong_rows, key=lambda row: row["row"]),
    }


def overlap(group: Group, words: Iterable[Sequence[int]], others: Iterable[Sequence[int]]) -> dict[str, int]:
    """How many of `words` stand among `others`: whole, in part, or in a weaker form."""
    ours, theirs = [tuple(word) for word in words], {tuple(word) for word in others}

    def shared(form: Callable[[Word], object]) -> int:
        forms = set(map(form, theirs))
        return sum(form(word) in forms for word in ours)

    ordered, lengths = sorted(theirs), sorted({len(word) for word in theirs})

    def begins_one(word: Word) -> bool:
        index = bisect_left(ordered, word)
        return index < len(ordered) and ordered[index][: len(word)] == word

    return {
        "verbatim": shared(lambda word: word),
        "prefix": sum(begins_one(word) for word in ours),
        "extension": sum(any(word[:n] in theirs for n in lengths if n <= len(word)) for word in ours),
        "reduced": shared(_reducer(group)),
        "template": shared(_template),
    }


def _opposite_products(group: Group, rows: Rows) -> Any:
    """Running products with each new token on the left."""
    letters, products = np.array(group.letters)[rows.words], [np.full(len(rows.words), group.identity)]
    for column in letters.T:
        products.append(group.multiply(column, products[-1]))
    return np.stack(products[1:], axis=1)


def _reducer(group: Group) -> Callable[[Word], Word]:
    """Deletes identity letters, a letter beside its inverse, and whole cycles of one letter."""
    letters, inverses = group.letters, group.inverse(group.letters).tolist()

    @cache
    def order(token: int) -> int:
        element, count = letters[token], 1
        while element != group.identity:
            element, count = int(group._edges[element, token]), count + 1
        return count

    def reduce(word: Word) -> Word:
        kept: list[int] = []
        for token in word:
            if kept and letters[kept[-1]] == inverses[token]:
                kept.pop()
                continue
            kept.append(token)
            if kept[-order(token) :] == [token] * order(token):
                del kept[-order(token) :]
        return tuple(kept)

    return reduce


def _template(word: Word) -> Word:
    """The word with its tokens renamed in order of first appearance."""
    names: dict[int, int] = {}
    return tuple(names.setdefault(token, len(names)) for token in word)
