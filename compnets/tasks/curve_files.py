"""Curves in CSV files: one point a line."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets._support.files import write_atomically
from compnets._support.number_cells import read_numbers
from compnets._support.table_files import read_table

_IDS = ("curve", "id", "sample")


def axis_names(dim: int) -> list[str]:
    return list("xyzw"[:dim]) if dim <= 4 else [f"x{index}" for index in range(1, dim + 1)]


def write_curves(path: Path, curves: Sequence[Tensor], *, numbered: bool) -> None:
    lines = [",".join(["frame"] * numbered + axis_names(curves[0].shape[1]))]
    for index, curve in enumerate(curves):
        start, digits = f"{index}," * numbered, "{!r}" if curve.dtype == torch.float64 else "{:.9g}"
        lines += [start + ",".join(digits.format(x + 0.0) for x in point) for point in curve.tolist()]
    write_atomically(path, ("\n".join(lines) + "\n").encode())


def read_curves(path: Path, dim: int, decimal: str | None = None) -> list[tuple[str, Tensor]]:
    """The columns are `word`, the axes, and `curve` to part two curves of one word."""
    table = read_table(path, lambda cells: len(cells) > 1 and "word" in map(str.lower, cells))
    axes, header = axis_names(dim), [cell.lower() for cell in table.header.cells] if table.header else []
    if not set(axes) <= set(header):
        raise CompnetsError(f"{path} needs a header with the columns word, {', '.join(axes)}")
    if extra := set(header) & {*"xyzw", f"x{dim + 1}"} - set(axes):
        raise CompnetsError(
            f"{path} has a column {min(extra)}, but points of this space are {', '.join(axes)}"
        )
    if twice := [name for name in ("word", *axes) if header.count(name) > 1]:
        raise CompnetsError(f"{path} has two columns called {twice[0]}")
    table.require_aligned([header.index(axis) for axis in axes], "put a number with a comma in quotes")
    body = [(row.number, dict(zip(header, row.cells, strict=False))) for row in table.rows]
    texts = [(line, cells.get(axis, "")) for line, cells in body for axis in axes]
    numbers = iter(read_numbers(table, "coordinate", texts, decimal))
    curves: dict[tuple[object, ...], list[list[float]]] = {}
    numbered, run, last = any(name in header for name in _IDS), 0, None
    for line, cells in body:
        point = [next(numbers) for _ in axes]
        if not cells.get("word"):
            raise CompnetsError(f"{path}, line {line}: the word is missing")
        run, last = run + (cells["word"] != last), cells["word"]
        key = (last, *(cells.get(name) for name in _IDS)) if numbered else (last, run)
        curves.setdefault(key, []).append(point)
    if not curves:
        raise CompnetsError(f"{path} has a header but no points")
    return [(str(key[0]), torch.tensor(points, dtype=torch.float64)) for key, points in curves.items()]
