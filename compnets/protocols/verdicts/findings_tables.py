"""The tables of a run's findings, for the terminal and as files."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compnets._support.tables import Rows, render_table, write_table

_BY_FILE_ONLY = ("seeds", "curves", "specificity", "audit")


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


def write_tables(folder: Path, findings: Mapping[str, Any]) -> None:
    for name, rows in all_tables(findings).items():
        write_table(folder, name, rows)
