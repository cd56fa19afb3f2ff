"""Leaving padded positions out of a comparison. Two correct computations may put different things there."""

from collections.abc import Mapping

from torch import Tensor

from compnets.engine.law import Tensors
from compnets.subjects.axes import Axes
from compnets.subjects.signature import Signature


def at_real_positions(
    signature: Signature, layouts: Mapping[str, Axes], values: Tensors, outputs: Tensors
) -> Tensors:
    """The outputs for the inputs `values`, with zeros at the padding."""
    kept = dict(outputs)
    for axis, real in signature.real_positions(values).items():
        for name, axes in layouts.items():
            if name in kept and axis in axes and axis not in axes.strided:
                for flags in signature.spread_rows(axes, real.to(kept[name].device), axis):
                    kept[name] = _masked(kept[name], flags)
    return kept


def _masked(output: Tensor, flags: Tensor) -> Tensor:
    fits = output.ndim == flags.ndim and all(
        n in (1, m) for n, m in zip(flags.shape, output.shape, strict=True)
    )
    return output.masked_fill(~flags, 0) if fits else output  # a wrong shape is the comparison's to report
