"""What each output may read, as a picture and in a few lines."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from compnets.laws.reads.depends import Dependencies
from compnets.report.figures import image

_COLOURS = {"proved not to read": "#eef1f4", "may read": "#1f5fa8"}
_DIFFERENCES = {"may read, but the law bars it": "#c62828", "allowed, but never read": "#f2b134"}
_MOST_RULED = 64  # positions; past it, lines between the cells would hide them


def summary(found: Dependencies) -> str:
    reads = np.array(found.reads)
    rows, columns = reads.nonzero()
    lines = [
        f"{found.subject}, {found.output}, {found.mode} mode: {len(rows):,} of {reads.size:,} pairs of an "
        f"output and an input along {found.axis} may be read"
    ]
    if len(rows) and found.output_axis == found.axis and reads.shape[0] == reads.shape[1]:
        back, ahead = (max(0, int(gaps.max())) for gaps in (rows - columns, columns - rows))
        lines.append(f"  reach     {back} back and {ahead} ahead, of {len(reads)} positions")
    if found.allowed is not None:
        gaps = reads - np.array(found.allowed)
        lines.append(
            f"  {'law':<9} {found.law} bars {(gaps > 0).sum():,} of them, and allows {(gaps < 0).sum():,} "
            f"that are never read"
        )
    return "\n".join([*lines, *(f"  assumes   {assumption}" for assumption in found.assumes)])


def plot_dependencies(path: Path, found: Dependencies) -> None:
    reads, colours = np.array(found.reads), _COLOURS
    panels = {f"{found.subject}: {found.output}, {found.mode} mode": reads}
    if found.allowed is not None:
        allowed, colours = np.array(found.allowed), _COLOURS | _DIFFERENCES
        marked = np.select([reads > allowed, reads < allowed], [2, 3], reads)  # places among the colours
        panels = {f"what {found.law} allows": allowed, **dict.fromkeys(panels, marked)}
    with image(path, (5.2 * len(panels), 5.4 if len(reads) > 1 else 2)) as figure:
        for number, (title, cells) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), number)
            _draw_cells(axes, cells, list(colours.values()))
            axes.set_xlabel(f"input, along {found.axis}")
            axes.set_ylabel(f"output, along {found.output_axis}" if found.output_axis else "output")
            axes.set_title(title, wrap=True)
        handles = [Patch(color=colour, label=label) for label, colour in colours.items()]
        figure.legend(handles=handles[::-1], loc="outside lower center", ncols=len(handles), frameon=False)


def _draw_cells(axes: Axes, cells: np.ndarray, colours: list[str]) -> None:
    axes.imshow(
        cells,
        cmap=ListedColormap(colours),
        vmin=0,
        vmax=len(colours) - 1,
        aspect="auto",
        interpolation_stage="rgba",
    )
    for axis, count in zip((axes.yaxis, axes.xaxis), cells.shape, strict=True):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if max(cells.shape) <= _MOST_RULED:
            axis.set_ticks(np.arange(1, count) - 0.5, minor=True)
    axes.grid(which="minor", color="white", linewidth=0.6)
    axes.tick_params(which="minor", length=0)
