"""Flows on edges, from TNTP flow files and CSV edge lists."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from compnets._support.errors import CompnetsError
from compnets._support.number_cells import read_numbers
from compnets._support.table_files import LARGEST_FILE, SPACES, Line, read_rows, read_table
from compnets._support.text_files import read_text

_HEADINGS = {
    "source": ("source", "from", "tail", "origin", "src", "init", "start", "u", "node1", "a"),
    "target": ("target", "to", "head", "destination", "dst", "dest", "term", "end", "v", "node2", "b"),
    "flow": ("flow", "volume", "flows", "vol", "value", "amount", "count", "weight"),
}
_UNIT = re.compile(r"\s*[(\[].*[)\]]$")
_FILLER = re.compile(r"(?<=.)(node|nodeid|id|name)$|^(node|link|edge)(?=[a-z])")
# A file under another name is TNTP if it has TNTP's tags, its header, or a row that ends as its rows do.
_TNTP_SIGNS = re.compile(
    r'^"?<(NUMBER OF [A-Z]+|END OF METADATA)>|\A\s*~\s|^[ \t]*\d+[ \t]+\d+[ \t][\d \t.:eE+-]+;[ \t]*$',
    re.MULTILINE,
)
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
    text = read_text(path, LARGEST_FILE)
    is_tntp = path.suffix.lower() == ".tntp" or bool(_TNTP_SIGNS.search(text))
    if is_tntp:
        text = "\n".join(map(_without_tntp_marks, text.split("\n")))
    table = read_table(path, _is_header, spaces=True, text=text)
    if table.header:
        columns = _columns(path, table.header, flow, weight)
    else:
        table, columns = (
            read_rows(path, _is_edge, spaces=True, text=text),
            {"source": 0, "target": 1, "flow": 2},
        )
        if (
            flow
            or weight
            or not table.rows
            or not _is_edge(table.rows[0].cells)
            or any(len(row.cells) != 3 for row in table.rows)
        ):
            raise CompnetsError(
                f"{path} needs a header with the columns source, target, flow, or from, to, volume"
            )
    body = table.rows
    while body and _is_footer(body[-1], columns):
        body.pop()
    if not body:
        raise CompnetsError(f"{path} has a header but no edges")
    if not is_tntp:  # whose headings often miss a column
        table.require_aligned(
            list(columns.values())[2:], "put a name or a number that holds the delimiter in quotes"
        )
    if is_tntp and table.delimiter == "\t":
        table = table._replace(delimiter=SPACES)  # programs write it, so its point is a decimal one
    index: dict[str, int] = {}
    ends = []
    for line, cells, _ in body:
        for name, column in columns.items():
            if column >= len(cells) or not cells[column]:
                raise CompnetsError(f"{path}, line {line}: the {name} is missing")
        names = (cells[columns["source"]], cells[columns["target"]])
        ends.append([index.setdefault(m[1] if (m := _WHOLE.fullmatch(n)) else n, len(index)) for n in names])
    numbers = {
        name: np.array(read_numbers(table, name, [(line, cells[column]) for line, cells, _ in body], decimal))
        for name, column in list(columns.items())[2:]
    }
    weights = numbers.get("weight", np.ones(len(body)))
    if (weights <= 0).any():
        raise CompnetsError(
            f"{path}, line {body[int((weights <= 0).argmax())].number}: a weight must be above 0"
        )
    return Flows(list(index), np.array(ends, dtype=np.intp), numbers["flow"], weights)


def _without_tntp_marks(line: str) -> str:
    """TNTP has <TAGS> for metadata, ~ before a comment or the header, : before numbers and ; after them."""
    if re.match(r'[\s"]*<[A-Z ]+>', line):
        return ""
    if line.lstrip().startswith("~"):
        line = line.lstrip().removeprefix("~").lstrip()
        if not _is_header(re.split(r"[\t,;]", line)) and not _is_header(line.split()):
            return ""
    return re.sub(r"(?<=\s):\s+", "", line).strip().removesuffix(";")


def _is_header(cells: list[str]) -> bool:
    headings = [_plain(cell) for cell in cells]
    has_ends = all(_place(headings, _HEADINGS[end]) is not None for end in ("source", "target"))
    return has_ends and not _is_edge(cells)


def _columns(path: Path, header: Line, flow: str | None, weight: str | None) -> dict[str, int]:
    chosen = {name: (_plain(given),) for name, given in (("flow", flow), ("weight", weight)) if given}
    headings = [_plain(cell) for cell in header.cells]
    columns: dict[str, int] = {}
    for name, known in (_HEADINGS | chosen).items():
        column = _place(headings, known)
        if column is None and name == "flow" and not flow and len(headings) == 3:
            (column,) = {0, 1, 2} - set(columns.values())
        if column is None:
            raise CompnetsError(
                f"{path}, line {header.number}: no {name} column is among {', '.join(header.cells)}. "
                f"Name it with --{name} COLUMN"
            )
        if headings.count(headings[column]) > 1:
            raise CompnetsError(
                f"{path}, line {header.number}: two columns are called {header.cells[column]!r}"
            )
        columns[name] = column
    return columns


def _plain(heading: str) -> str:
    return _FILLER.sub("", re.sub(r"[\W_]", "", _UNIT.sub("", heading).lower()))


def _place(headings: Sequence[str], names: Sequence[str]) -> int | None:
    return next((headings.index(name) for name in names if name in headings), None)


def _is_edge(cells: list[str]) -> bool:
    """As in `a,b,3`, where a and b are nodes and not headings."""
    return len(cells) == 3 and bool(re.fullmatch(r"[-+]?[0-9.,]+([eE][-+]?[0-9]+)?", cells[2].strip('"')))


def _is_footer(row: Line, columns: dict[str, int]) -> bool:
    """A total or a note under the table. An edge that was cut short is neither."""
    has_both = all(columns[end] < len(row.cells) and row.cells[columns[end]] for end in ("source", "target"))
    first = next(filter(None, row.cells))
    labelled = re.match(r"(grand )?(totals?|sum|summe|gesamt)\b|(notes?|source):", first, re.IGNORECASE)
    return not has_both and bool(labelled or (len(row.cells) == 1 and len(first.split()) > 3))
