"""Numbers as a spreadsheet may show them: 1234.5, 1,234.5, 1.234,5 or 1 234,5."""

import math
import re
from collections.abc import Sequence

from compnets._support.errors import CompnetsError
from compnets._support.table_files import SPACES, Table

_GROUP_SPACE = re.compile(r"(?<=\d)[ '\u00a0\u202f\u2019](?=\d{3}(?!\d))")
_NUMBERS = {
    point: re.compile(
        rf"[+-]?(([0-9]+|[1-9][0-9]{{0,2}}([{group}][0-9]{{3}})+)([{point}][0-9]*)?|[{point}][0-9]+)([eE][+-]?[0-9]+)?"
    )
    for point, group in (".,", ",.")
}


def whole_number(text: str) -> int | None:
    """A count as a spreadsheet may have rewritten it: 7, 7.0, 7,00, '7 or 7.00E+00."""
    if re.fullmatch(
        r"[0-9]\.[0-9]{2}[eE]\+0[0-2]|[0-9][eE]\+00", text
    ):  # past 999, that form has lost digits
        return int(float(text)) if float(text).is_integer() else None
    match = re.fullmatch(r"'?\+?([0-9]{1,18})(?:[.,]0{1,2})?", text)
    return int(match[1]) if match else None


def read_numbers(
    table: Table, what: str, cells: Sequence[tuple[int, str]], decimal: str | None = None
) -> list[float]:
    """One column's (line, text) cells.

    The column itself says whether 1,234 or 1.234 has a decimal mark. Where it does not, `decimal` must.
    """
    texts = [_GROUP_SPACE.sub("", text.lstrip("'").replace("\u2212", "-")) for _, text in cells]
    readings = []
    for point in decimal or _possible_points(texts, table.delimiter):
        values = [_number(text, point) for text in texts]
        readings.append((values.index(None) if None in values else len(values), values))
    reached, best = max(readings, key=lambda reading: reading[0])
    if reached < len(cells):
        line, text = cells[reached]
        raise CompnetsError(f"{table.path}, line {line}: the {what} {text[:40]!r} is not a finite number")
    for count, values in readings:
        if count == reached and values != best:
            line, text = next(cell for cell, a, b in zip(cells, values, best, strict=True) if a != b)
            raise CompnetsError(
                f"{table.path}, line {line}: the {'comma' if ',' in text else 'point'} in {text!r} "
                "could mark decimals or thousands. Say which mark is the decimal one with --decimal"
            )
    return [value for value in best if value is not None]


def _possible_points(texts: Sequence[str], delimiter: str) -> str:
    # Spreadsheets part cells by semicolons where the comma is the decimal mark.
    if delimiter == ";" or any("," in text for text in texts):
        return ".,"
    # They write tabs in any language. A program that wrote 1.200 would have written 300 as 300.000.
    if delimiter not in (",", SPACES) and any("." not in text and text != "0" for text in texts):
        return ".,"
    return "."


def _number(text: str, point: str) -> float | None:
    if not _NUMBERS[point].fullmatch(text):
        return None
    value = float(text.replace(",", "") if point == "." else text.replace(".", "").replace(",", "."))
    return value if math.isfinite(value) else None
