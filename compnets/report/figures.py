"""Figures that a command writes as image files."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csgraph

from compnets._support.errors import CompnetsError
from compnets._support.files import require_writable, write_atomically
from compnets.report.plots import STYLE

Points = NDArray[np.float64]

_MOST_CURVES = 33
_MOST_NODES = 1500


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


def plot_flow(
    path: Path,
    ends: NDArray[np.intp],
    parts: Mapping[str, Points],
    potential: Points,
    energy: Mapping[str, float],
) -> None:
    """Each part drawn on the graph, with nodes coloured by potential, beside the shares of energy."""
    drawn = len(potential) <= _MOST_NODES
    with image(path, (12, 4.2) if drawn else (9, 3.5)) as figure:
        *panels, bars = figure.subplots(1, 3, width_ratios=[2, 2, 1])
        bars.barh(list(energy)[::-1], list(energy.values())[::-1])
        bars.set(xlim=(0, 1), xlabel="share of energy")
        places = _layout(ends, len(potential)) if drawn else None
        largest = max(np.abs(part).max() for part in parts.values())
        for axes, (name, part) in zip(panels, parts.items(), strict=True):
            axes.set_title(f"{name} part")
            if places is None:
                axes.hist(part, bins=60, log=True)
                axes.set(xlabel="flow", ylabel="edges")
                continue
            axes.add_collection(
                LineCollection(list(places[ends]), linewidths=0.2 + 4 * np.abs(part) / largest, color="0.3")
            )
            dots = axes.scatter(*places.T, c=potential, s=min(60, 3000 / len(places)), zorder=2)
            axes.axis("off")
        if drawn:
            figure.colorbar(dots, ax=panels[0], label="potential", shrink=0.7)


def _layout(ends: NDArray[np.intp], count: int) -> Points:
    """Classical scaling of the distances along the graph."""
    links = sparse.csr_array((np.ones(len(ends)), (ends[:, 0], ends[:, 1])), shape=(count, count))
    hops = csgraph.shortest_path(links, directed=False, unweighted=True)
    squares = np.minimum(hops, hops[np.isfinite(hops)].max() + 1) ** 2
    values, vectors = np.linalg.eigh(squares.mean(0) + squares.mean(1)[:, None] - squares.mean() - squares)
    places = np.pad(vectors * np.sqrt(values.clip(0)), ((0, 0), (1, 0)))[:, -2:]
    return np.asarray(
        places + 0.05 * np.random.default_rng(0).normal(size=places.shape)
    )  # twins would coincide
