"""Finite groups, and running words through them."""

from compnets.algebra._groups import Group

__all__ = ["Group"]
