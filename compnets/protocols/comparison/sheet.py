"""A table of runs as headings and cells of text, from a file or from rows in memory."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from compnets._support.errors import CompnetsError, to_paste
from compnets._support.table_files import LARGEST_FILE, Table, read_table
from compnets._support.text_files import read_text

NUMBER = re.compile(r"'?[-+\u2212]?[.,]?[0-9][0-9.,'\s]*([eE][-+]?[0-9]+)?\s?%?|(tensor|np\.float..)\(.+\)")
_UNNAMED = "Unnamed: "  # and the column's number, as pandas calls one that has no heading
_STARTS_AS_JSON = re.compile(r"(\s*(#|//|```).*\n)*\s*(\[\s*)?\{")
_NOT_JSON = re.compile(r"^\s*(#|//|```).*", re.MULTILINE)  # comments, and the fences of a pasted block
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")
_RULE = re.compile(r"[-:=+\s]*")  # under the header of a Markdown table
_DEEPEST = 8  # levels of a nested configuration that become columns


class Row(NamedTuple):
    line: int
    cells: list[str]  # one for each heading


class Sheet(NamedTuple):
    source: Table  # its path and delimiter; rows in memory have the path `rows`
    headings: list[str]
    rows: list[Row]
    decimal: str | None = None  # the mark, where it is known

    def column(self, place: int) -> list[str]:
        return [row.cells[place] for row in self.rows]

    def is_index(self, place: int) -> bool:
        """Whether this is what pandas writes before the columns, however often the file was saved."""
        return all(heading.startswith(_UNNAMED) for heading in self.headings[: place + 1])

    def refusal(
        self, cause: str, row: Row | None = None, cures: Sequence[Sequence[str]] = ()
    ) -> CompnetsError:
        """Each of the `cures` is the words of a line to add to the command."""
        line = f", line {row.line}" if row else ""
        return CompnetsError(f"{self.source.path}{line}: {cause}{to_paste(cures)}")


def read_sheet(path: Path, is_header: Callable[[list[str]], bool]) -> Sheet:
    """Delimited text, JSON Lines or a JSON array. `is_header` knows a header by its words."""
    if not path.exists():
        raise CompnetsError(f"no such file: {path}")
    text = read_text(path, LARGEST_FILE)
    if _STARTS_AS_JSON.match(text):
        return sheet_of(_objects(path, _NOT_JSON.sub("", text)), path)
    table = read_table(path, is_header, spaces=True, text=text)
    if table.header is None:
        table = read_table(path, _starts_as_a_header, text=text)
    if table.header is None:
        raise CompnetsError(f"{path} needs a header, such as arm,seed,score, and then a row a run")
    headings = [cell or f"{_UNNAMED}{place}" for place, cell in enumerate(table.header.cells)]
    table.require_aligned(range(len(headings)), "put a name or a number that holds the delimiter in quotes")
    rows = [
        Row(line, [*cells, *[""] * len(headings)][: len(headings)])
        for line, cells, _ in table.rows
        if not _RULE.fullmatch("".join(cells))
    ]
    sheet = Sheet(table, headings, rows)
    for place in reversed(range(len(headings))):
        if headings[place].startswith(_UNNAMED) and not any(sheet.column(place)):
            sheet = _replaced(sheet, place, [], [[]] * len(rows))
        else:
            sheet = _with_dictionaries_spread(sheet, place)
    return sheet


def sheet_of(records: Iterable[tuple[int, Any]], path: Path) -> Sheet:
    """From numbered dictionaries. A nested key becomes the heading `outer.inner`."""
    flat = []
    for line, record in records:
        if not isinstance(record, Mapping):
            raise CompnetsError(
                f"{path}, line {line}: a run is a dictionary such as "
                f'{{"arm": "ours", "seed": 0, "score": 0.9}}, not {type(record).__name__}'
            )
        flat.append((line, dict(_flattened(record))))
    headings = list(dict.fromkeys(key for _, record in flat for key in record))
    rows = [Row(line, [record.get(key, "") for key in headings]) for line, record in flat]
    return Sheet(Table(path, ",", []), headings, rows, decimal=".")


def _starts_as_a_header(cells: list[str]) -> bool:
    """Of a table whose headings are not known words: it has no numbers, or only such as number columns."""
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    return len(cells) > 1 and (not numbers or (len(numbers) > 1 and all(map(str.isdecimal, numbers))))


def _objects(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each object of JSON Lines or of an array, with the line on which it starts."""
    decoder, line, counted, place = json.JSONDecoder(), 1, 0, 0
    while (gap := _BETWEEN_OBJECTS.match(text, place)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            record, place = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            raise CompnetsError(f"{path}, line {line}: this is not JSON ({cause})") from error
        yield line, record


def _flattened(record: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, Mapping) and depth < _DEEPEST:
            yield from _flattened(value, f"{prefix}{key}.", depth + 1)
            continue
        plain = value.item() if getattr(value, "ndim", None) == 0 else value  # from NumPy or torch
        is_missing = plain is None or str(plain) in ("nan", "<NA>")  # pandas has these for an empty cell
        yield f"{prefix}{key}", "" if is_missing else str(plain).strip()


def _with_dictionaries_spread(sheet: Sheet, place: int) -> Sheet:
    """The export script of Weights & Biases leaves a run's whole `config` and `summary` in one cell each."""
    cells = sheet.column(place)
    if not any(cells) or not all(cell.startswith("{") for cell in cells if cell):
        return sheet
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        held = [{sheet.headings[place]: _dictionary(cell or "{}")} for cell in cells]
        inner = sheet_of(enumerate(held), sheet.source.path)
        return _replaced(sheet, place, inner.headings, [row.cells for row in inner.rows])
    return sheet


def _replaced(sheet: Sheet, place: int, headings: list[str], cells: list[list[str]]) -> Sheet:
    """With other columns in the place of one."""
    rows = [
        Row(row.line, [*row.cells[:place], *new, *row.cells[place + 1 :]])
        for row, new in zip(sheet.rows, cells, strict=True)
    ]
    return sheet._replace(
        headings=[*sheet.headings[:place], *headings, *sheet.headings[place + 1 :]], rows=rows
    )


def _dictionary(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return ast.literal_eval(re.sub(r"(?<=: )(-?inf|nan)(?=[,}])", r"'\1'", text))
