"""Flows on edges, from TNTP flow files and CSV edge lists."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from compnets._support.errors import CompnetsError
from compnets._support.table_files import Line, read_numbers, read_table

_HEADINGS = {
    "source": ("source", "from", "tail", "origin", "src", "init", "start", "u", "node1", "a"),
    "target": ("target", "to", "head", "destination", "dst", "dest", "term", "end", "v", "node2", "b"),
    "flow": ("flow", "volume", "flows", "vol", "value", "amount", "count", "weight"),
}
_UNIT = re.compile(r"\s*[(\[].*[)\]]$")
_FILLER = re.compile(r"(?<=.)(node|nodeid|id|name)$|^(node|link|edge)(?=[a-z])")
_WHOLE = re.compile(r"'?(0|[1-9][0-9]*)[.,]0{1,2}")


class Flows(NamedTuple):
    nodes: list[str]
    ends: NDArray[np.intp]
    flow: NDArray[np.float64]
    weights: NDArray[np.float64]

    def netted(self) -> "Flows":
        """One edge for each pair of nodes, turned as it first appears. A loop nets to nothing, and goes."""
        keep = self.ends[:, 0] != self.ends[:, 1]
        ends, flow, weights = self.ends[keep], self.flow[keep], self.weights[keep]
        _, first, pair = np.unique(
            ends.min(1) * len(self.nodes) + ends.max(1), return_index=True, return_inverse=True
        )
        signed, order = np.where(ends[:, 0] == ends[first[pair], 0], flow, -flow), first.argsort()
        net, gross = np.bincount(pair, signed), np.bincount(pair, np.abs(flow))
        net = np.where(np.abs(net) > 1e-15 * gross, net, 0.0)  # what is left of 0.1 + 0.2 - 0.3
        return Flows(
            self.nodes,
            ends[first[order]],
            net[order].astype(float),
            (np.bincount(pair, weights) / np.bincount(pair))[order],
        )


def read_flows(
    path: Path, *, flow: str | None = None, weight: str | None = None, decimal: str | None = None
) -> Flows:
    rows = [row for row in read_table(path, spaces=True) if not re.fullmatch(r"<[A-Z ]+>.*", row.cells[0])]
    for row in rows:  # TNTP's own marks: ~ before the header, : before the numbers and ; after them
        if row.cells[0].startswith("~") or row.cells[-1].endswith(";") or ":" in row.cells:
            cells = [row.cells[0].lstrip("~ "), *row.cells[1:]]
            row.cells[:] = [cell for each in cells if (cell := each.rstrip("; ")) not in ("", ":")]
    columns, body = _columns(path, [row for row in rows if row.cells], flow, weight)
    index: dict[str, int] = {}
    ends = []
    for line, cells in body:
        for name, column in columns.items():
            if column >= len(cells) or not cells[column]:
                raise CompnetsError(f"{path}, line {line}: the {name} is missing")
        names = (cells[columns["source"]], cells[columns["target"]])
        ends.append([index.setdefault(m[1] if (m := _WHOLE.fullmatch(n)) else n, len(index)) for n in names])
    numbers = {
        name: np.array(read_numbers(path, name, [(line, cells[column]) for line, cells in body], decimal))
        for name, column in list(columns.items())[2:]
    }
    weights = numbers.get("weight", np.ones(len(body)))
    if (weights <= 0).any():
        raise CompnetsError(
            f"{path}, line {body[int((weights <= 0).argmax())].number}: a weight must be above 0"
        )
    return Flows(list(index), np.array(ends, dtype=np.intp), numbers["flow"], weights)


def _columns(
    path: Path, rows: list[Line], flow: str | None, weight: str | None
) -> tuple[dict[str, int], list[Line]]:
    wanted = _HEADINGS | {
        name: (_plain(given),) for name, given in (("flow", flow), ("weight", weight)) if given
    }
    for start, row in enumerate(rows[:100]):
        headings = [_plain(cell) for cell in row.cells]
        found = {name: _place(headings, names) for name, names in wanted.items()}
        if found["source"] is None or found["target"] is None or _is_edge(row):
            continue
        if found["flow"] is None and not flow and len(headings) == 3:
            found["flow"] = 3 - found["source"] - found["target"]
        for name, column in found.items():
            if column is None:
                raise CompnetsError(
                    f"{path}, line {row.number}: no {name} column is among {', '.join(row.cells)}. "
                    f"Name it with --{name} COLUMN"
                )
            if headings.count(headings[column]) > 1:
                raise CompnetsError(
                    f"{path}, line {row.number}: two columns are called {row.cells[column]!r}"
                )
        columns = {name: column for name, column in found.items() if column is not None}
        body = [each for each in rows[start + 1 :] if each.cells != row.cells]
        break
    else:
        if (
            flow
            or weight
            or not rows
            or not all(len(row.cells) == 3 for row in rows)
            or not _is_edge(rows[0])
        ):
            raise CompnetsError(
                f"{path} needs a header with the columns source, target, flow, or from, to, volume"
            )
        columns, body = {"source": 0, "target": 1, "flow": 2}, rows
    while body and _is_footer(body[-1], columns):
        body.pop()
    if not body:
        raise CompnetsError(f"{path} has a header but no edges")
    return columns, body


def _plain(heading: str) -> str:
    return _FILLER.sub("", re.sub(r"[\W_]", "", _UNIT.sub("", heading).lower()))


def _place(headings: Sequence[str], names: Sequence[str]) -> int | None:
    return next((headings.index(name) for name in names if name in headings), None)


def _is_edge(row: Line) -> bool:
    """As in `a,b,3`, where a and b are nodes and not headings."""
    return len(row.cells) == 3 and bool(re.fullmatch(r"[-+]?[0-9.,]+([eE][-+]?[0-9]+)?", row.cells[2]))


def _is_footer(row: Line, columns: dict[str, int]) -> bool:
    """A total or a note under the table. An edge that was cut short is neither."""
    has_both = all(columns[end] < len(row.cells) and row.cells[columns[end]] for end in ("source", "target"))
    first = next(filter(None, row.cells))
    labelled = re.match(r"(grand )?(totals?|sum|summe|gesamt)\b|(notes?|source):", first, re.IGNORECASE)
    return not has_both and bool(labelled or (len(row.cells) == 1 and len(first.split()) > 3))
