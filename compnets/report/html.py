"""One self-contained page for the findings and claims of a run."""

import base64
from collections.abc import Mapping
from typing import Any

import jinja2

from compnets.report.plots import draw
from compnets.report.tables import all_tables, columns, is_numeric, show


def render_page(
    title: str, claims: Mapping[str, Mapping[str, Any]], runs: Mapping[str, Mapping[str, Any]]
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("compnets.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"columns": columns, "is_numeric": is_numeric, "show": show}
    sections = [
        {"name": name, "findings": each, "tables": all_tables(each), "images": _images(each)}
        for name, each in runs.items()
    ]
    return environment.get_template("page.html").render(title=title, claims=claims, runs=sections)


def _images(findings: Mapping[str, Any]) -> list[tuple[str, str]]:
    drawn = ((plot["title"], draw(plot, all_tables(findings))) for plot in findings["plots"])
    return [(title, base64.b64encode(svg).decode()) for title, svg in drawn if svg]
