"""A plot's description and its rows, drawn as SVG."""

import io
import warnings
from collections.abc import Mapping
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from compnets._support.tables import Rows, is_numeric, show

# Labels are the user's text, never TeX. A fixed salt makes the same data give the same file.
STYLE: Any = {
    "text.parse_math": False,
    "svg.hashsalt": "compnets",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def draw(plot: Mapping[str, Any], tables: Mapping[str, Rows]) -> bytes | None:
    x, y = plot["x"], plot["y"]
    rows = [
        row
        for name in plot["tables"]
        for row in tables.get(name, ())
        if row.get(x) is not None and row.get(y) is not None
    ]
    rows = [row for row in rows if all(row.get(key) == value for key, value in plot["where"].items())]
    if not rows:
        return None
    series: dict[str, list[Mapping[str, Any]]] = {}
    for row in rows:
        series.setdefault(show(row.get(plot["by"])), []).append(row)
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(7.5, 3.4), layout="constrained")
        axes = figure.subplots()
        handles = _lines(axes, plot, series) if is_numeric(rows, x) else _points(axes, plot, series)
        labels = list(series)
        for (label, value), style in zip(
            plot["guides"].items(), ["--", ":", "-."] * len(plot["guides"]), strict=False
        ):
            handles.append(
                (axes.axhline if is_numeric(rows, x) else axes.axvline)(
                    value, color="0.45", linestyle=style, linewidth=1
                )
            )
            labels.append(label)
        if named := [(handle, label) for handle, label in zip(handles, labels, strict=True) if label]:
            figure.legend(*zip(*named, strict=True), loc="outside right upper", frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return image.getvalue()


def _lines(axes: Any, plot: Mapping[str, Any], series: Mapping[str, Rows]) -> list[Any]:
    x, y, handles = plot["x"], plot["y"], []
    for unsorted in series.values():
        rows = unsorted if plot.get("path") else sorted(unsorted, key=lambda row: row[x])
        marker = "o" if len(rows) < 30 else None
        handles.append(
            axes.errorbar(
                [r[x] for r in rows],
                [r[y] for r in rows],
                _bars(rows, y),
                marker=marker,
                markersize=4,
                linewidth=1.3,
            )
        )
    axes.set(xlabel=x, ylabel=y)
    if plot.get("path"):
        axes.set_aspect("equal", adjustable="datalim")
    if plot.get("log_y"):
        axes.set_yscale("log")
    if plot["log_x"]:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:g}")
    return handles


def _points(axes: Any, plot: Mapping[str, Any], series: Mapping[str, Rows]) -> list[Any]:
    x, y, handles = plot["x"], plot["y"], []
    groups: dict[str, list[int]] = {}
    for rows in series.values():
        for row in rows:
            groups.setdefault(show(row[x]), []).append(id(row))
    for rows in series.values():
        places = []
        for row in rows:
            members = groups[show(row[x])]
            places.append(
                list(groups).index(show(row[x])) + 0.7 * ((members.index(id(row)) + 0.5) / len(members) - 0.5)
            )
        handles.append(
            axes.errorbar(
                [r[y] for r in rows], places, xerr=_bars(rows, y), fmt="o", markersize=4, linewidth=1.3
            )
        )
    axes.set_yticks(range(len(groups)), [label[:40] for label in groups])
    axes.set(xlabel=y, ylim=(len(groups) - 0.5, -0.5))
    return handles


def _bars(rows: Rows, y: str) -> list[list[float]] | None:
    if all(row.get("low") is None for row in rows):
        return None
    return [
        [0.0 if row.get(end) is None else abs(row[end] - row[y]) for row in rows] for end in ("low", "high")
    ]
