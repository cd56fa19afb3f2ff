"""The one reader of delimited text, for files as editors, Windows and spreadsheets save them."""

import csv
import io
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from compnets._support.errors import CompnetsError
from compnets._support.text_files import read_text

LARGEST_FILE = 512 * 2**20
_DELIMITERS = ",;\t|"
# A comment or a Markdown fence. A row that starts with a spreadsheet's #N/A or ##### is neither.
_ASIDE = re.compile(r'[" ]*(```|#(?![A-Z/0#_]+[!?]?"?[,;\t|]|[,;\t|]))')
_GROUP_SPACE = re.compile(r"(?<=\d)[ '\u00a0\u202f\u2019](?=\d{3}(?!\d))")
_NUMBERS = {
    point: re.compile(
        rf"[+-]?(([0-9]+|[1-9][0-9]{{0,2}}([{group}][0-9]{{3}})+)([{point}][0-9]*)?|[{point}][0-9]+)([eE][+-]?[0-9]+)?"
    )
    for point, group in (".,", ",.")
}


class Line(NamedTuple):
    number: int
    cells: list[str]


def read_table(path: Path, *, spaces: bool = False) -> list[Line]:
    """The rows that hold something, trimmed, without comments or empty columns at either side.

    With `spaces`, a file that has no other delimiter is split at white space.
    """
    lines = io.StringIO(read_text(path, LARGEST_FILE)).readlines()
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\n?', lines[0], re.IGNORECASE) if lines else None
    lines = ["\n" if _ASIDE.match(line) or (declared and not i) else line for i, line in enumerate(lines)]
    delimiter = declared[1] if declared else _delimiter(lines)
    if delimiter is None and spaces:
        return [Line(number, line.split()) for number, line in enumerate(lines, 1) if line.strip()]
    limit = csv.field_size_limit(LARGEST_FILE)
    reader = csv.reader(lines, delimiter=delimiter or ",", skipinitialspace=True)
    try:
        rows = [Line(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise CompnetsError(f"{path}, line {reader.line_num}: {error}") from error
    finally:
        csv.field_size_limit(limit)
    rows = [row for row in rows if any(row.cells)]
    margin = min((next(i for i, cell in enumerate(row.cells) if cell) for row in rows), default=0)
    for row in rows:
        del row.cells[:margin]
        while not row.cells[-1]:
            row.cells.pop()
    return rows


def whole_number(text: str) -> int | None:
    """A count as a spreadsheet may have rewritten it: 7, 7.0, 7,00 or '7."""
    match = re.fullmatch(r"'?\+?([0-9]{1,18})(?:[.,]0{1,2})?", text)
    return int(match[1]) if match else None


def read_numbers(
    path: Path, what: str, cells: Sequence[tuple[int, str]], decimal: str | None = None
) -> list[float]:
    """One column's (line, text) cells, as a spreadsheet may show them: 1234.5, 1,234.5, 1.234,5 or 1 234,5.

    The column itself says whether 1,234 has a decimal mark. Where it does not, `decimal` must.
    """
    texts = [_GROUP_SPACE.sub("", text.lstrip("'").replace("\u2212", "-")) for _, text in cells]
    readings = []
    for point in decimal or (".," if any("," in text for text in texts) else "."):
        values = [_number(text, point) for text in texts]
        readings.append((values.index(None) if None in values else len(values), values))
    reached, best = max(readings, key=lambda reading: reading[0])
    if reached < len(cells):
        line, text = cells[reached]
        raise CompnetsError(f"{path}, line {line}: the {what} {text[:40]!r} is not a finite number")
    for count, values in readings:
        if count == reached and values != best:
            line, text = next(cell for cell, a, b in zip(cells, values, best, strict=True) if a != b)
            raise CompnetsError(
                f"{path}, line {line}: the comma in {text!r} could mark decimals or thousands. "
                "Say which mark is the decimal one with --decimal"
            )
    return [value for value in best if value is not None]


def _number(text: str, point: str) -> float | None:
    if not _NUMBERS[point].fullmatch(text):
        return None
    value = float(text.replace(",", "") if point == "." else text.replace(".", "").replace(",", "."))
    return value if math.isfinite(value) else None


def _delimiter(lines: list[str]) -> str | None:
    """The one that parts the most lines. Commas lose a tie: they also stand in lists and decimals."""
    sample = [re.sub(r'"[^"]*"', "_", line).strip(" \n") for line in lines[:200] if line.strip()]
    counts = {
        mark: sum(mark in line.strip() or line.count(mark) > 1 for line in sample) for mark in _DELIMITERS
    }
    best = max(reversed(_DELIMITERS), key=counts.__getitem__)
    return best if 2 * counts[best] > len(sample) or counts[best] > 1 else None
