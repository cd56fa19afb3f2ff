"""Finite groups, words and presentations, and the Hodge decomposition."""

from compnets.algebra._groups import Group
from compnets.algebra._hodge import Hodge

__all__ = ["Group", "Hodge"]
