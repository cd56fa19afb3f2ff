"""Data generators, file readers and distances."""

from typing import TYPE_CHECKING

from compnets._lazy import on_first_use

if TYPE_CHECKING:
    from compnets.tasks._array_files import read_cifar10, read_hapt
    from compnets.tasks._curves import chamfer, curve_loss, ordered_error
    from compnets.tasks._listops import read_listops
    from compnets.tasks._sequences import SEQUENCE_TASKS
    from compnets.tasks._text import Corpus

__all__ = [
    "SEQUENCE_TASKS",
    "Corpus",
    "chamfer",
    "curve_loss",
    "ordered_error",
    "read_cifar10",
    "read_hapt",
    "read_listops",
]

_HOMES = {
    "SEQUENCE_TASKS": "_sequences",
    "Corpus": "_text",
    **dict.fromkeys(("chamfer", "curve_loss", "ordered_error"), "_curves"),
    **dict.fromkeys(("read_cifar10", "read_hapt"), "_array_files"),
    "read_listops": "_listops",
}

if not TYPE_CHECKING:
    __getattr__ = on_first_use(__name__, _HOMES)
