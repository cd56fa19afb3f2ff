"""One self-contained page for the findings and claims of a run."""

import base64
from collections import Counter
from collections.abc import Mapping
from typing import Any

from compnets._support.tables import Rows, show
from compnets.protocols.verdicts.conditions import by_conditions, condition_rows
from compnets.protocols.verdicts.findings_tables import all_tables
from compnets.report.overview import forest, papers
from compnets.report.page_tables import MOST_ROWS, heading, page_columns, within_bounds
from compnets.report.plots import draw
from compnets.report.templates import render

Documents = Mapping[str, Mapping[str, Any]]  # by the names of their folders


def render_page(title: str, claims: Documents, runs: Documents) -> str:
    """`claims` has each verdict in the words of its kind."""
    planted = _planted_runs(claims)
    return render(
        "page.html",
        title=title,
        papers=papers(claims),
        claims=[
            {
                **judged,
                "name": name,
                "rows": _claim_rows(judged["claims"]),
                "setups": _setups(judged["claims"]),
            }
            for name, judged in claims.items()
        ],
        runs=[_run(name, findings, name in planted) for name, findings in runs.items()],
        page_columns=page_columns,
        heading=heading,
        show=show,
        forest=forest,
        MOST_ROWS=MOST_ROWS,
    )


def _claim_rows(claims: Rows) -> Rows:
    statements = Counter(claim["statement"] for claim in claims)
    rows = []
    for claim in claims:
        statement = claim["statement"]
        if statements[statement] > 1:  # only their names tell such claims apart
            statement += f" ({claim['claim']})"
        source = claim.get("source") if claim["kind"] == "paper" else f"our {claim['kind']}"
        rest = ("expected", "measured", "low", "high", "competent", "control_detected", "note")
        rows.append(
            {"verdict": claim["verdict"], "claim": statement, "source": source}
            | {k: claim.get(k) for k in rest}
        )
    return rows


def _setups(claims: Rows) -> list[tuple[list[str], Rows]]:
    """Each distinct list of conditions as a table, after the statements that were judged under it."""
    return [
        ([row["statement"] for row in rows], condition_rows(rows[0]["conditions"]))
        for rows in by_conditions(claims)
    ]


def _planted_runs(claims: Documents) -> set[str]:
    """The runs of the controls that hold. A model in one is falsified because it was built to be."""
    names = set()
    for folder, judged in claims.items():
        for claim in judged["claims"]:
            if claim["kind"] == "control" and claim["verdict"] == "holds":
                # Claims stored without their runs' names kept planted models in the run `controls`.
                for run in claim.get("needs", ["controls"]):
                    names |= {run, f"{folder}/{run}"}
    return names


def _run(name: str, findings: Mapping[str, Any], planted: bool) -> dict[str, Any]:
    metric = findings["config"].get("metric")
    tables = {title: within_bounds(rows, metric) for title, rows in all_tables(findings).items()}
    drawn = ((plot["title"], draw(plot, tables)) for plot in findings["plots"])
    images = [(caption, base64.b64encode(svg).decode()) for caption, svg in drawn if svg]
    return {"name": name, "findings": findings, "tables": tables, "images": images, "planted": planted}
