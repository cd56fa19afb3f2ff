"""The one reader of delimited text, for files as editors, Windows and spreadsheets save them.

The caller says what a header or a row looks like, and that decides the delimiter. Whatever could be a row
of data is returned or refused, never left out.
"""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from compnets._support.errors import CompnetsError
from compnets._support.text_files import read_text

LARGEST_FILE = 512 * 2**20
SPACES = " "  # as a delimiter: any run of white space
_DELIMITERS = "|\t;,"  # the first wins a tie, since commas also stand in lists and decimals
_TOP = 200  # rows that are searched for the header
_NUMERIC = re.compile(r"[\s\[('+\u2212.-]*[0-9][0-9\s.,;'eE+\])-]*")  # a number, or a list of them
_FOOTNOTE = re.compile(r"[^\W\d]+: |\W*([^\W\d]\S* +){3}")  # `Source: ...`, or a sentence

Test = Callable[[list[str]], bool]


class Line(NamedTuple):
    number: int
    cells: list[str]  # trimmed, without the empty ones at the end
    width: int = 0  # how many cells the file has there, empty ones included


class Table(NamedTuple):
    path: Path
    delimiter: str
    rows: list[Line]
    header: Line | None = None

    def require_aligned(self, columns: Sequence[int], advice: str) -> None:
        """Refuse a row that is longer than the header if a delimiter may have split one of these columns."""
        if self.header is None:
            return
        usual = max(self.header.width, min((row.width for row in self.rows), default=0))
        for number, cells, width in self.rows:
            if len(cells) <= len(self.header.cells) and width <= usual:
                continue
            following = [cells[column + 1] for column in columns if column + 1 < len(cells)]
            if any(_NUMERIC.fullmatch(cell) for cell in following):
                raise CompnetsError(
                    f"{self.path}, line {number}: there are more cells than headings; {advice}"
                )


def read_table(path: Path, is_header: Test, *, spaces: bool = False, text: str | None = None) -> Table:
    """The rows under the first header. Where there is none, `header` is None.

    Titles above the header and footnotes under the rows are left out, and so are the header's repeats,
    which joined files have.
    """
    table = read_rows(path, is_header, spaces=spaces, text=text, enough=1)
    start = next((index for index, row in enumerate(table.rows[:_TOP]) if is_header(row.cells)), None)
    if start is None:
        return table
    header = table.rows[start]
    body = [row for row in table.rows[start + 1 :] if row.cells != header.cells]
    while body and len(body[-1].cells) == 1 and _FOOTNOTE.match(body[-1].cells[0]):
        body.pop()
    shapes = {(len(row.cells), _numeric_places(row)) for row in body[:_TOP] if _numeric_places(row)}
    for title in table.rows[:start]:
        if (len(title.cells), _numeric_places(title)) in shapes:
            raise CompnetsError(
                f"{path}, line {title.number}: this looks like a row of data, but stands above the header "
                f"on line {header.number}. Move it below the header, or delete it"
            )
    return table._replace(header=header, rows=body)


def read_rows(
    path: Path, fits: Test, *, spaces: bool = False, text: str | None = None, enough: int = _TOP
) -> Table:
    """Every row but blank ones and comments, parted by the delimiter under which the most rows fit.

    With `spaces`, white space may be that delimiter. `text` stands for the file's, if the caller has read it.
    Rows that fit are counted up to `enough`.
    """
    lines = io.StringIO(read_text(path, LARGEST_FILE) if text is None else text).readlines()
    declared = lines and re.fullmatch(r'"?sep=(.)"?[,;\t]*\n?', lines[0], re.IGNORECASE)  # Excel's first line
    if declared:
        lines[0] = "\n"
    limit = csv.field_size_limit(LARGEST_FILE)
    try:
        delimiter = declared[1] if declared else _delimiter(lines, fits, spaces, enough)
        rows = list(_split(lines, delimiter))
    except (csv.Error, ValueError) as error:
        raise CompnetsError(f"{path} is not a table: {error}") from error
    finally:
        csv.field_size_limit(limit)
    _require_closed_quotes(path, rows, delimiter)
    # A table that starts in a spreadsheet's second column has an empty first one.
    margin = min((next(i for i, cell in enumerate(row.cells) if cell) for row in rows), default=0)
    for row in rows:
        del row.cells[:margin]
    return Table(path, delimiter, _without_comments(path, rows, delimiter))


def _delimiter(lines: list[str], fits: Test, spaces: bool, enough: int) -> str:
    def fitting(delimiter: str) -> int:
        return min(enough, sum(fits(row.cells) for row in islice(_split(lines, delimiter), _TOP)))

    best = max(_DELIMITERS, key=fitting)
    # White space also parts titles and `a, b, c`, so it must fit far more rows.
    return SPACES if spaces and fitting(SPACES) > 2 * fitting(best) else best


def _split(lines: list[str], delimiter: str) -> Iterator[Line]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    numbered = ((reader.line_num, cells) for cells in reader)
    for number, raw in enumerate(map(str.split, lines), 1) if delimiter == SPACES else numbered:
        cells = [cell.strip() for cell in raw]
        while cells and not cells[-1]:
            cells.pop()
        is_fence = len(cells) == 1 and cells[0].startswith("```")
        if cells and not is_fence:
            yield Line(number, cells, len(raw))


def _require_closed_quotes(path: Path, rows: list[Line], delimiter: str) -> None:
    """A quote that is left open makes one cell of the rows after it."""
    widths = {row.width for row in rows[:_TOP]} - {1}
    for row in rows:
        for later in (line for cell in row.cells if "\n" in cell for line in cell.split("\n")[1:]):
            cells = later.split(delimiter)
            if len(cells) in widths and any(map(_NUMERIC.fullmatch, cells)):
                first = row.number - sum(cell.count("\n") for cell in row.cells)
                raise CompnetsError(
                    f"{path}, line {first}: a quote is not closed, and takes in the next rows"
                )


def _without_comments(path: Path, rows: list[Line], delimiter: str) -> list[Line]:
    """A comment starts with #, and so may a name, an id or a spreadsheet's #N/A."""
    shapes = {_numeric_places(row) for row in rows[:_TOP] if not row.cells[0].startswith("#")} - {()}
    kept: list[Line] = []
    for row in rows:
        if not row.cells[0].startswith("#"):
            kept.append(row)
            continue
        like_data = _numeric_places(row) in shapes
        if delimiter == SPACES:
            like_comment = not like_data and (not row.cells[0].strip("#") or not _numeric_places(row))
        else:
            like_comment = len(row.cells) == 1 or bool(re.match(r"#+\s", row.cells[0]))
        if like_comment and like_data and kept:  # at the top of a file it is a comment
            raise CompnetsError(
                f"{path}, line {row.number}: this could be a comment or a row of data. Delete it, or its #"
            )
        if not like_comment:
            kept.append(row)
    return kept


def _numeric_places(row: Line) -> tuple[int, ...]:
    """The columns after the first that hold numbers."""
    return tuple(place for place, cell in enumerate(row.cells) if place and _NUMERIC.fullmatch(cell))
