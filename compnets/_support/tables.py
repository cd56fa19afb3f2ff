"""Tables as terminal text, CSV and Markdown."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from compnets._support.files import file_name, write_atomically

Rows = Sequence[Mapping[str, Any]]

_SHOWN = 60  # rows of a table that a terminal gets
_ANY_WIDTH = 10**6


def columns(rows: Rows) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def show(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else value if isinstance(value, str) else json.dumps(value)


def is_numeric(rows: Rows, column: str) -> bool:
    return all(row.get(column) is None or type(row[column]) in (int, float) for row in rows)


def render_table(rows: Rows) -> str:
    """Aligned columns as plain text. Cells are never cut or wrapped, so that a line can be searched for."""
    table = Table(box=None, padding=(0, 0, 0, 2))
    names = [name for name in columns(rows) if any(show(row.get(name)) for row in rows)]
    for name in names:
        table.add_column(Text(name), justify="right" if is_numeric(rows, name) else "left", no_wrap=True)
    for row in rows[:_SHOWN]:
        table.add_row(*(Text(" ".join(show(row.get(name)).split())) for name in names))  # text, not markup
    drawn = io.StringIO()
    Console(file=drawn, width=_ANY_WIDTH, color_system=None, force_jupyter=False).print(table)
    lines = [line.rstrip() for line in drawn.getvalue().splitlines()]
    if len(rows) > _SHOWN:
        lines.append(f"  and {len(rows) - _SHOWN} more rows")
    return "\n".join(lines)


def write_table(folder: Path, name: str, rows: Rows) -> None:
    names = columns(rows)
    lines = [
        [_markdown_cell(name) for name in names],
        ["---:" if is_numeric(rows, name) else "---" for name in names],
    ]
    lines += [[_markdown_cell(row.get(name)) for name in names] for row in rows]
    stem = folder / "tables" / file_name(name)
    write_csv(stem.with_suffix(".csv"), names, ([row.get(name) for name in names] for row in rows))
    write_atomically(stem.with_suffix(".md"), "".join(f"| {' | '.join(line)} |\n" for line in lines).encode())


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    sheet = io.StringIO()
    csv.writer(sheet).writerows(map(_csv_cell, row) for row in chain([header], rows))
    write_atomically(path, sheet.getvalue().encode())


def _csv_cell(value: Any) -> Any:
    """Numbers keep every digit. Text that a spreadsheet would run as a formula gets a leading quote."""
    if isinstance(value, str):
        return (
            f"'{value}"
            if value.lstrip().startswith(("=", "+", "-", "@")) or value[:1] in ("\t", "\r")
            else value
        )
    return json.dumps(value) if isinstance(value, list | tuple | dict) else value


def _markdown_cell(value: Any) -> str:
    text = " ".join(show(value).split()).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"([\\`*|\[\]~$]|(?<!\w)_|_(?!\w))", r"\\\1", text)
