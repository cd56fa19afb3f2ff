"""The one reader of delimited text, for files as editors, Windows and spreadsheets save them."""

import csv
import io
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from compnets._errors import CompnetsError
from compnets._text_files import read_text

LARGEST_FILE = 512 * 2**20
_DELIMITERS = ",;\t|"
# A comment or a Markdown fence. A row that starts with a spreadsheet's #N/A or ##### is neither.
_ASIDE = re.compile(r'[" ]*(```|#(?![A-Z/0#_]+[!?]?"?[,;\t|]|[,;\t|]))')
_GROUP_SPACE = re.compile(r"(?<=\d)[ '\u00a0\u202f\u2019](?=\d{3}(?!\d))")
_DECIMAL = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_ONLY_WITH_COMMA = re.compile(
    r"'?[+\u2212-]?(\d*,(\d{1,2}|\d{4,})|(0|\d{4,}|\d{1,3}(\.\d{3})+),\d+|\d,\d+(?=[eE]))([eE][+-]?\d+)?"
)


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


def real_number(text: str, *, decimal_comma: bool = False) -> float | None:
    """A finite number as a spreadsheet may show it: 1234.5, 1,234.5, 1.234,5, 1 234,5 or 1,2E+03.

    A lone mark before three digits, as in 1,234, is read as `decimal_comma` says.
    """
    try:
        number = math.nan if decimal_comma or "_" in text else float(text)
    except ValueError:
        number = math.nan
    if math.isnan(number):
        plain = _GROUP_SPACE.sub("", text.lstrip("'").replace("\u2212", "-"))
        group, point = ".," if decimal_comma else ",."
        if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{point}]\d*)?", plain):
            plain = plain.replace(group, "")
        if not _DECIMAL.fullmatch(plain):
            return None
        number = float(plain.replace(",", "."))
    return number if math.isfinite(number) else None


def uses_decimal_comma(cells: Iterable[str]) -> bool:
    """Whether any of these numbers can only be read with a decimal comma."""
    return any("," in cell and _ONLY_WITH_COMMA.fullmatch(_GROUP_SPACE.sub("", cell)) for cell in cells)


def _delimiter(lines: list[str]) -> str | None:
    """The one that parts the most lines. Commas lose a tie: they also stand in lists and decimals."""
    sample = [re.sub(r'"[^"]*"', "", line).strip(" \n") for line in lines[:200] if line.strip()]
    counts = {
        mark: sum(mark in line.strip() or line.count(mark) > 1 for line in sample) for mark in _DELIMITERS
    }
    best = max(reversed(_DELIMITERS), key=counts.__getitem__)
    return best if 2 * counts[best] > len(sample) or counts[best] > 1 else None
