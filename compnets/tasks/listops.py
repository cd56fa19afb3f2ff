"""ListOps: nested operations on digits, generated or read from a file."""

import os
import random
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets._support.number_cells import whole_number
from compnets._support.table_files import read_rows

# Token 0 is padding, 1 to 10 are the digits, 11 to 14 open an operation, and 15 closes one.
SYMBOLS = ("", *"0123456789", "[MAX", "[MIN", "[MED", "[SM", "]")
OPERATIONS: dict[int, Callable[[list[int]], int]] = {
    11: max,
    12: min,
    13: lambda values: int(median(values)),
    14: lambda values: sum(values) % 10,
}
CLOSE = 15
_IDS = {symbol: token for token, symbol in enumerate(SYMBOLS)}
_LONGEST = 65_536
_MOST_TOKENS = 500_000_000


def value_of(tokens: Sequence[int]) -> int | None:
    """The digit that an expression gives, or None if it is malformed."""
    open_lists: list[list[int]] = [[0]]  # each is an operation's token, then its values
    for token in tokens:
        if token in OPERATIONS:
            open_lists.append([token])
        elif token == CLOSE:
            if len(open_lists) == 1 or len(open_lists[-1]) == 1:
                return None
            operation, *values = open_lists.pop()
            open_lists[-1].append(OPERATIONS[operation](values))
        elif token:
            open_lists[-1].append(token - 1)
    return open_lists[0][1] if len(open_lists) == 1 and len(open_lists[0]) == 2 else None


def depth_of(tokens: Sequence[int]) -> int:
    """How many operations are open at once, at most."""
    return max(accumulate((token in OPERATIONS) - (token == CLOSE) for token in tokens))


def draw_listops(length: int) -> tuple[list[int], int]:
    tokens = _expression(random.randint(max(length // 2, 4), length))
    label = value_of(tokens)
    assert label is not None
    return tokens, label


def _expression(size: int) -> list[int]:
    """Exactly `size` tokens, which is 1 or at least 4, with up to 10 arguments to an operation."""
    if size == 1:
        return [random.randint(1, 10)]
    room = size - 2
    count = random.choice([n for n in range(2, min(room, 10) + 1) if not 0 < room - n < 3])
    sizes, spare = [1] * count, room - count
    for index in random.sample(range(count), count):
        share = random.randint(3, spare) if spare else 0
        last = sizes.count(1) == 1
        sizes[index] += spare if last or spare - share < 3 else share
        spare -= sizes[index] - 1
    return [random.randint(11, 14), *(token for each in sizes for token in _expression(each)), CLOSE]


def read_listops(file: str | os.PathLike[str], *, max_len: int | None = None) -> tuple[Tensor, Tensor]:
    """Padded [rows, T] tokens and their labels. Rows longer than `max_len` are left out, never cut.

    A row is a label and an expression, in either order. Round brackets carry no meaning.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "rows.csv").write_text("label,expression\\n4,[MAX 2 [MIN 4 5 ] ]\\n")
    ...     read_listops(Path(folder, "rows.csv"))
    (tensor([[11,  3, 12,  5,  6, 15, 15]]), tensor([4]))
    """
    path, rows, labels = Path(file), [], []
    for number, label, text in _labelled(path):
        tokens = _tokens(path, number, text)
        if max_len is None or len(tokens) <= max_len:
            rows.append(tokens)
            labels.append(label)
    if not rows:
        raise CompnetsError(f"{path} has no ListOps row" + (f" of up to {max_len} tokens" if max_len else ""))
    if len(rows) * max(map(len, rows)) > _MOST_TOKENS:
        raise CompnetsError(f"{path} would pad to more than {_MOST_TOKENS:,} tokens; give max_len")
    return padded(rows, max(map(len, rows))), torch.tensor(labels)


def _labelled(path: Path) -> Iterator[tuple[int, int, str]]:
    lines = read_rows(path, lambda cells: len(cells) > 1 and any("]" in cell for cell in cells)).rows
    nested = next((i for i, line in enumerate(lines) if any("]" in cell for cell in line.cells[-3:])), None)
    if nested is None:
        return
    cells = lines[nested].cells
    column = max(i for i, cell in enumerate(cells) if "]" in cell)
    label_follows = column + 1 < len(cells) and whole_number(cells[column + 1]) is not None
    beside = column + 1 if label_follows else column - 1
    for index, (number, cells, _) in enumerate(lines):
        label = whole_number(cells[beside]) if len(cells) > max(column, beside) and beside >= 0 else None
        if label is None and index < nested:
            continue  # a header or a title
        if label is None or label > 9:
            raise CompnetsError(f"{path}, line {number}: a row needs a label from 0 to 9 and an expression")
        bare = whole_number(cells[column])  # the original data has single digits too
        yield number, label, cells[column] if bare is None else str(bare)


def _tokens(path: Path, number: int, text: str) -> list[int]:
    symbols = re.findall(r"\[\s*[A-Z]*|\]|[^\s()\[\]]+", text.upper())
    tokens = [_IDS.get("".join(symbol.split()), 0) for symbol in symbols]
    if 0 in tokens:
        raise CompnetsError(f"{path}, line {number}: {symbols[tokens.index(0)][:20]!r} is no ListOps symbol")
    if len(tokens) > _LONGEST:
        raise CompnetsError(f"{path}, line {number}: the limit is {_LONGEST:,} tokens a row")
    if value_of(tokens) is None:
        raise CompnetsError(f"{path}, line {number}: the square brackets do not make one expression")
    return tokens


def padded(rows: Sequence[list[int]], length: int) -> Tensor:
    return torch.tensor([row + [0] * (length - len(row)) for row in rows])
