"""A progress bar on a terminal, and silence anywhere else."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from compnets.protocols.runner.folder import Key, cell_folder
from compnets.protocols.runner.job import Record


def with_progress(
    name: str, folder: Path, keys: Sequence[Key], total: int, records: Iterable[Record | None]
) -> Iterator[Record]:
    """Pass on the records of `keys`, the cells still to run out of `total`."""
    if not sys.stderr.isatty():
        yield from filter(None, records)
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    left = list(keys)
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(name, total=total)
        for record in records:
            if record:
                left.remove((record["arm"], record["seed"]))
                yield record
            done = total - len(left)
            running = sum(_fraction(folder, key) for key in left[:64])
            bar.update(task, completed=done + running, description=f"{name}: {done}/{total} cells")


def _fraction(folder: Path, key: Key) -> float:
    with suppress(OSError, ValueError):
        return float((cell_folder(folder, key) / "progress").read_text())
    return 0.0
