"""Data generators, file readers and distances."""

from typing import TYPE_CHECKING

from compnets._support.lazy import on_first_use

if TYPE_CHECKING:
    from compnets.tasks.array_files import read_cifar10, read_hapt
    from compnets.tasks.curves import chamfer, curve_loss, ordered_error
    from compnets.tasks.listops import read_listops
    from compnets.tasks.sequences import SEQUENCE_TASKS
    from compnets.tasks.text import Corpus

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
    "SEQUENCE_TASKS": "sequences",
    "Corpus": "text",
    **dict.fromkeys(("chamfer", "curve_loss", "ordered_error"), "curves"),
    **dict.fromkeys(("read_cifar10", "read_hapt"), "array_files"),
    "read_listops": "listops",
}

if not TYPE_CHECKING:
    __getattr__ = on_first_use(__name__, _HOMES)
