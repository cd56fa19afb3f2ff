"""Data generators, file readers and distances."""

from importlib import import_module
from typing import TYPE_CHECKING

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

# Imported on first use, since `compnets audit` and `compnets words` need no torch.
_HOMES = {
    "SEQUENCE_TASKS": "_sequences",
    "Corpus": "_text",
    **dict.fromkeys(("chamfer", "curve_loss", "ordered_error"), "_curves"),
    **dict.fromkeys(("read_cifar10", "read_hapt"), "_array_files"),
    "read_listops": "_listops",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'compnets.tasks' has no attribute {name!r}")
        return getattr(import_module(f"compnets.tasks.{_HOMES[name]}"), name)
