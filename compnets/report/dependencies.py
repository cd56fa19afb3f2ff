"""What each output may read, as a picture and in a few lines."""

from pathlib import Path

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from compnets.laws.reads.depends import Dependencies
from compnets.report.figures import image

_COLOURS = {"proved not to read": "#eef1f4", "may read": "#1f5fa8"}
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
    return "\n".join([*lines, *(f"  assumes   {assumption}" for assumption in found.assumes)])


def plot_dependencies(path: Path, found: Dependencies) -> None:
    reads = np.array(found.reads)
    with image(path, (5.2, 5.4 if len(reads) > 1 else 2)) as figure:
        axes = figure.add_subplot()
        colours = ListedColormap(list(_COLOURS.values()))
        axes.imshow(reads, cmap=colours, vmin=0, vmax=1, aspect="auto", interpolation_stage="rgba")
        for axis, count in zip((axes.yaxis, axes.xaxis), reads.shape, strict=True):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            if max(reads.shape) <= _MOST_RULED:
                axis.set_ticks(np.arange(1, count) - 0.5, minor=True)
        axes.grid(which="minor", color="white", linewidth=0.6)
        axes.tick_params(which="minor", length=0)
        axes.set_xlabel(f"input, along {found.axis}")
        axes.set_ylabel(f"output, along {found.output_axis}" if found.output_axis else "output")
        axes.set_title(f"{found.subject}: {found.output}, {found.mode} mode", wrap=True)
        handles = [Patch(color=colour, label=label) for label, colour in _COLOURS.items()]
        figure.legend(handles=handles[::-1], loc="outside lower center", ncols=2, frameon=False)
