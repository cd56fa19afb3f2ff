"""Finite groups, and the Hodge decomposition."""

from typing import TYPE_CHECKING

from compnets._lazy import on_first_use
from compnets.algebra._groups import Group

__all__ = ["Group", "Hodge"]

if TYPE_CHECKING:
    from compnets.algebra._hodge import Hodge
else:
    __getattr__ = on_first_use(__name__, {"Hodge": "_hodge"})
