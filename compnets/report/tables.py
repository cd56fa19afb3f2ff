"""Tables as terminal text, CSV and Markdown."""

import csv
import io
import json
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from compnets._support.files import file_name, write_atomically

Rows = Sequence[Mapping[str, Any]]

_SHOWN = 60  # rows of a table that a terminal gets
_BY_FILE_ONLY = ("seeds", "curves", "specificity", "audit")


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


def all_tables(findings: Mapping[str, Any]) -> dict[str, Rows]:
    tables = {
        "rows": findings["rows"],
        **findings["tables"],
        "counterexamples": findings["counterexamples"],
        "cells": findings["cells"],
    }
    return {name: rows for name, rows in tables.items() if rows}


def render_findings(findings: Mapping[str, Any]) -> str:
    parts = [
        f"{findings['outcome'].upper()}  {findings['experiment']}",
        textwrap.fill(
            findings["message"],
            100,
            initial_indent="  ",
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        ),
    ]
    for name, rows in all_tables(findings).items():
        if name == "cells":
            rows = [row for row in rows if row["status"] != "finished"]
        if rows and name not in _BY_FILE_ONLY:
            parts += ["", *([] if name == "rows" else [f"  {name}"]), render_table(rows)]
    return "\n".join(parts)


def render_table(rows: Rows) -> str:
    names = [name for name in columns(rows) if any(show(row.get(name)) for row in rows)]
    grid = [names, *([" ".join(show(row.get(name)).split()) for name in names] for row in rows[:_SHOWN])]
    widths = [max(len(line[index]) for line in grid) for index in range(len(names))]
    aligns = [str.rjust if is_numeric(rows, name) else str.ljust for name in names]
    lines = [
        "  "
        + "  ".join(
            align(text, width) for text, width, align in zip(line, widths, aligns, strict=True)
        ).rstrip()
        for line in grid
    ]
    return "\n".join(lines + ([f"  and {len(rows) - _SHOWN} more rows"] if len(rows) > _SHOWN else []))


def write_tables(folder: Path, findings: Mapping[str, Any]) -> None:
    for name, rows in all_tables(findings).items():
        write_table(folder, name, rows)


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
