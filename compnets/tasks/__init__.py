"""Data generators, file readers and distances."""

from compnets.tasks._curves import chamfer, curve_loss, ordered_error

__all__ = ["chamfer", "curve_loss", "ordered_error"]
