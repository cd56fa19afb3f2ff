"""Figures that a command writes as image files."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from compnets._errors import CompnetsError
from compnets._files import require_writable, write_atomically
from compnets.report._plots import STYLE

Points = NDArray[np.float64]

_MOST_CURVES = 33


def require_image(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CompnetsError(f"a plot is a .png, .svg or .pdf file, not {path}")
    require_writable(path)


@contextmanager
def image(path: Path, size: tuple[float, float]) -> Iterator[Figure]:
    style = STYLE | {"agg.path.chunksize": 10_000}
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):
        figure, content = Figure(figsize=size, layout="constrained"), io.BytesIO()
        yield figure
        figure.savefig(content, format=path.suffix[1:].lower(), dpi=130)
    write_atomically(path, content.getvalue())


def plot_loops(path: Path, title: str, loops: Sequence[Points], outline: Sequence[Points]) -> None:
    """One loop, or a homotopy's from dark to light, over the outline of their space."""
    picks = np.unique(np.linspace(0, len(loops) - 1, _MOST_CURVES).round().astype(int))
    flat = loops[0].shape[1] == 2
    with image(path, (6, 5.5)) as figure:
        axes = figure.add_subplot(projection=None if flat else "3d")
        for line in outline:
            axes.fill(*line.T, color="0.8") if flat else axes.plot(*line.T, color="0.8", linewidth=0.6)
        for index in picks:
            closed, end = np.concatenate([loops[index], loops[index][:1]]), index in (0, len(loops) - 1)
            colour = matplotlib.colormaps["viridis"](0.1 + 0.8 * index / max(len(loops) - 1, 1))
            axes.plot(*closed.T, color=colour, linewidth=2 if end else 0.6)
        axes.plot(*max(loops, key=len)[:1].T, "o", color="crimson", label="base point")
        axes.set_aspect("equal")
        axes.set_title(title[:80])
        figure.legend(loc="outside lower right", frameon=False)
