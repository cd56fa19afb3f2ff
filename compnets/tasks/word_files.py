"""Word-problem CSV files: rows of `seed,input,target`, with tokens and labels parted by spaces."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from compnets._support.errors import CompnetsError
from compnets._support.files import write_atomically
from compnets._support.number_cells import whole_number
from compnets._support.table_files import Line, Table, read_table
from compnets.algebra.factors import Ints
from compnets.algebra.groups import Group

_INPUT = ("input", "inputs", "word", "words", "tokens", "sequence")
_TARGET = ("target", "targets", "label", "labels", "output")


class Rows(NamedTuple):
    """The rows of a file that have one length. A label that the file does not give is -100."""

    numbers: Ints  # counted from 1, below the header
    lines: Ints
    words: Ints
    labels: Ints


def read_words(path: Path, group: Group) -> list[Rows]:
    """A target is the product after each token, or one label for the whole word."""
    table = read_table(path, lambda cells: all(_places(cells)))
    columns = _columns(table)
    table.require_aligned([max(columns)], "part tokens by spaces")
    by_length: dict[int, list[tuple[int, int, list[int], list[int]]]] = {}
    for number, line in enumerate(table.rows, 1):
        if len(line.cells) <= max(columns):
            raise CompnetsError(
                f"{path}, line {line.number}: the "
                f"{'input' if len(line.cells) <= columns[0] else 'target'} is missing"
            )
        word = _numbers(path, line, columns[0], "input", len(group.letters), f"tokens of {group.name}")
        labels = _numbers(path, line, columns[1], "target", len(group), f"elements of {group.name}")
        if len(labels) not in (1, len(word)):
            raise CompnetsError(f"{path}, line {line.number}: {len(word)} tokens have {len(labels)} labels")
        by_length.setdefault(len(word), []).append(
            (number, line.number, word, [-100] * (len(word) - len(labels)) + labels)
        )
    if not by_length:
        raise CompnetsError(f"{path} has no rows below its header")
    return [Rows(*map(np.array, zip(*by_length[length], strict=True))) for length in sorted(by_length)]


def write_words(path: Path, group: Group, words: Ints, seed: int) -> None:
    def spaced(numbers: Iterable[int]) -> str:
        return " ".join(map(str, numbers))

    rows = zip(words.tolist(), group.prefix_products(words).tolist(), strict=True)
    text = "seed,input,target\n" + "".join(
        f"{seed},{spaced(word)},{spaced(labels)}\n" for word, labels in rows
    )
    write_atomically(path, text.encode())


def _places(cells: list[str]) -> list[list[int]]:
    """Where the input's heading stands, and the target's: each the first of its names that occurs."""
    names = [cell.strip("'\" :*#").casefold() for cell in cells]
    found = [next((name for name in known if name in names), None) for known in (_INPUT, _TARGET)]
    return [[place for place, name in enumerate(names) if name == heading] for heading in found]


def _columns(table: Table) -> tuple[int, int]:
    if not table.header and not table.rows:
        raise CompnetsError(f"{table.path} is empty")
    if not table.header:
        raise CompnetsError(
            f"{table.path} has no header with the columns input and target; add the line seed,input,target"
        )
    inputs, targets = _places(table.header.cells)
    if len(inputs) > 1 or len(targets) > 1:
        raise CompnetsError(f"{table.path}, line {table.header.number}: a heading stands twice")
    return inputs[0], targets[0]


def _numbers(path: Path, line: Line, column: int, name: str, limit: int, kind: str) -> list[int]:
    text = line.cells[column]
    if re.fullmatch(r"[0-9]{1,9}(?: [0-9]{1,9})*", text):
        numbers = list(map(int, text.split()))
    else:
        parts = (
            [text]
            if whole_number(text) is not None and "," not in text
            else re.split(r"[\s,]+", text.strip("[]()' "))
        )
        if bad := [part for part in parts if whole_number(part) is None]:
            raise CompnetsError(
                f"{path}, line {line.number}: "
                + (
                    f"{bad[0][:40]!r} in the {name} is not a whole number"
                    if text
                    else f"the {name} is missing"
                )
            )
        numbers = [whole_number(part) or 0 for part in parts]
    if max(numbers) >= limit:
        raise CompnetsError(
            f"{path}, line {line.number}: the {name} holds {max(numbers)}, but the "
            f"{kind} are 0 to {limit - 1}"
        )
    return numbers
