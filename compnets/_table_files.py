"""The one reader of delimited text, for files as editors, Windows and spreadsheets save them."""

import codecs
import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from compnets._errors import CompnetsError

LARGEST_FILE = 512 * 2**20
_DELIMITERS = ",;\t|"
# A comment or a Markdown fence. A row that starts with a spreadsheet's #N/A or ##### is neither.
_ASIDE = re.compile(r'[" ]*(```|#(?![A-Z/0#_]+[!?]?"?[,;\t|]|[,;\t|]))')
_MARKS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
_BINARY = {
    b"PK\x03\x04": "a spreadsheet or an archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x1f\x8b": "compressed",
}


class Line(NamedTuple):
    number: int
    cells: list[str]


def read_table(path: Path, *, spaces: bool = False) -> list[Line]:
    """The rows that hold something, trimmed, without comments or empty columns at either side.

    With `spaces`, a file that has no other delimiter is split at white space.
    """
    text = _decode(path).replace("\ufeff", "").replace("\u200b", "").rstrip("\x1a")
    lines = io.StringIO(text, newline=None).readlines()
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


def _decode(path: Path) -> str:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise CompnetsError(f"{path} is larger than the limit of {LARGEST_FILE // 2**20} MB")
        data = path.read_bytes()
    except OSError as error:
        raise CompnetsError(f"cannot read {path}: {error.strerror}") from error
    for start, kind in _BINARY.items():
        if data.startswith(start):
            raise CompnetsError(f"{path} is {kind}, not text; save it as CSV")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:64]:
        encoding = "utf-16-le" if data[1:64:2].count(0) > data[:64:2].count(0) else "utf-16-be"
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding:
            raise CompnetsError(f"{path} is not a text file") from error
        return data.decode("cp1252", errors="replace")


def _delimiter(lines: list[str]) -> str | None:
    """The one that parts the most lines. Commas lose a tie: they also stand in lists and decimals."""
    sample = [re.sub(r'"[^"]*"', "", line).strip(" \n") for line in lines[:200] if line.strip()]
    counts = {
        mark: sum(mark in line.strip() or line.count(mark) > 1 for line in sample) for mark in _DELIMITERS
    }
    best = max(reversed(_DELIMITERS), key=counts.__getitem__)
    return best if 2 * counts[best] > len(sample) or counts[best] > 1 else None
