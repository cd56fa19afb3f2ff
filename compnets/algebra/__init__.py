"""Finite groups, and the Hodge decomposition."""

from typing import TYPE_CHECKING

from compnets._support.lazy import on_first_use
from compnets.algebra.groups import Group

__all__ = ["Group", "Hodge"]

if TYPE_CHECKING:
    from compnets.algebra.hodge import Hodge
else:
    __getattr__ = on_first_use(__name__, {"Hodge": "hodge"})
