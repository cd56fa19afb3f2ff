"""Flows on edges, from TNTP flow files and CSV edge lists."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from compnets._support.errors import CompnetsError, to_paste, unknown
from compnets._support.number_cells import read_numbers
from compnets._support.table_files import LARGEST_FILE, SPACES, Line, Test, read_table
from compnets._support.text_files import read_text

_HEADINGS = {
    "source": ("source", "src", "from", "fromnode", "tail", "origin", "initnode"),
    "target": ("target", "dst", "to", "tonode", "head", "destination", "termnode"),
    "flow": ("flow", "volume"),
}
_TOTALS = ("total", "totals", "subtotal", "grandtotal", "sum", "all")
_UNIT = re.compile(r"\s*[(\[].*[)\]]$")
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
    path: Path,
    *,
    source: str | None = None,
    target: str | None = None,
    flow: str | None = None,
    weight: str | None = None,
    decimal: str | None = None,
) -> Flows:
    """A column that is not named here is found by its usual name. Without `weight`, every edge weighs 1."""
    flags = {"source": source, "target": target, "flow": flow, "weight": weight}
    named = {role: heading for role, heading in flags.items() if heading}
    is_header = partial(_is_header, named)
    text = read_text(path, LARGEST_FILE)
    is_tntp = path.suffix.lower() == ".tntp" or bool(_TNTP_SIGNS.search(text))
    if is_tntp:
        text = "\n".join(_without_tntp_marks(line, is_header) for line in text.split("\n"))
    table = read_table(path, is_header, spaces=True, text=text)
    if table.header is None:
        raise CompnetsError(
            f"{path} needs a header, such as source,target,flow. If it has one with other names, give them "
            "with --source COLUMN --target COLUMN --flow COLUMN"
        )
    columns, body = _columns(path, table.header, named), table.rows
    while body and _is_labelled_total(body[-1], columns):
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
    flows = Flows(list(index), np.array(ends, dtype=np.intp), numbers["flow"], weights)
    for place in (0, -1):  # where a table has its totals
        if _may_be_a_total(flows, place):
            raise CompnetsError(
                f"{path}, line {body[place].number}: this could be an edge or a total. Delete the row if it "
                "is a total, or move it between the others"
            )
    return flows


def _without_tntp_marks(line: str, is_header: Test) -> str:
    """TNTP has <TAGS> for metadata, ~ before a comment or the header, : before numbers and ; after them."""
    if re.match(r'[\s"]*<[A-Z ]+>', line):
        return ""
    if line.lstrip().startswith("~"):
        line = line.lstrip().removeprefix("~").lstrip()
        if not is_header(re.split(r"[\t,;]", line)) and not is_header(line.split()):
            return ""
    return re.sub(r"(?<=\s):\s+", "", line).strip().removesuffix(";")


def _is_header(named: Mapping[str, str], cells: list[str]) -> bool:
    return all(_places(cells, role, named) for role in ("source", "target"))


def _places(headings: list[str], role: str, named: Mapping[str, str]) -> list[int]:
    """Where the column that a flag names stands, or else those with a usual name and any unit."""
    if role not in named:
        return [place for place, each in enumerate(headings) if _plain(each) in _HEADINGS[role]]
    for spelling in (str, str.casefold, lambda heading: _UNIT.sub("", heading).casefold()):
        wanted = named[role] if spelling is str else named[role].casefold()
        if places := [place for place, each in enumerate(headings) if spelling(each) == wanted]:
            return places
    return []


def _columns(path: Path, header: Line, named: Mapping[str, str]) -> dict[str, int]:
    where, headings = f"{path}, line {header.number}", header.cells
    columns: dict[str, int] = {}
    for role in {**_HEADINGS, **named}:
        places = _places(headings, role, named)
        if role not in named:  # a column that a flag names has its part already
            places = [
                p for p in places if not any(p in _places(headings, other, named) for other in named)
            ] or places
        if not places and role in named:
            raise CompnetsError(f"{where}: {unknown('column', named[role], filter(None, headings))}")
        if not places:
            rest = [each for place, each in enumerate(headings) if each and place not in columns.values()]
            cures = [("--flow", heading) for heading in rest[:6]]
            cause = "no column of flows is called flow or volume. Name it, if there is one"
            raise CompnetsError(f"{where}: {cause}{to_paste(cures)}")
        if len({headings[place] for place in places}) < len(places):
            raise CompnetsError(f"{where}: two columns are called {headings[places[0]]!r}")
        if len(places) > 1:
            cures = [(f"--{role}", headings[place]) for place in places]
            raise CompnetsError(f"{where}: several columns could be the {role}{to_paste(cures)}")
        if twice := [end for end in ("source", "target") if columns.get(end) == places[0]]:
            raise CompnetsError(
                f"{where}: {headings[places[0]]!r} would be both the {twice[0]} and the {role}"
            )
        columns[role] = places[0]
    return columns


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", _UNIT.sub("", heading).casefold())


def _is_labelled_total(row: Line, columns: Mapping[str, int]) -> bool:
    """As in `Total,,6`. An edge has both its ends."""
    has_both = all(columns[end] < len(row.cells) and row.cells[columns[end]] for end in ("source", "target"))
    return not has_both and _plain(next(filter(None, row.cells))) in _TOTALS


def _may_be_a_total(flows: Flows, place: int) -> bool:
    """By its name, or in any language by joining two nodes of its own with the sum of the other flows."""
    ends, others = flows.ends[place], np.delete(flows.flow, place)
    if any(_plain(flows.nodes[end]) in _TOTALS for end in ends):
        return True
    is_apart = np.isin(flows.ends, ends).sum() == 2
    return bool(
        len(others) > 1 and is_apart and np.isclose(flows.flow[place], others.sum(), rtol=1e-3, atol=0)
    )
