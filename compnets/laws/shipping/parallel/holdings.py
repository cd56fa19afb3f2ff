"""Which of the model's weights a rank holds, found without knowing anything about the plan.

A plan may rename parameters, wrap them in DTensors, slice them by hand, join them or pad them. So it is run
on a model whose every weight is its own number, and the numbers are read back from what it returns. What is
found is then confirmed at real weights. An entry that the plan computed, and did not just move, fails that.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from compnets.engine.law import Tensors
from compnets.engine.sandbox.calling import as_real

BASE = 128  # the numbers are written one digit at a time, and even bfloat16 holds these exactly


@dataclass(frozen=True)
class Holdings:
    """All of a rank's parameters are laid in one row, and so are the single model's trainable ones."""

    known: Tensor  # the places in the rank's row that hold one of the model's weights
    index: Tensor  # for each of those, its place in the model's row
    strangers: tuple[str, ...] = ()  # its trainable parameters that hold none
    has_dtensors: bool = False


def gathered(tensor: Tensor) -> Tensor:
    """A plain tensor on the CPU. For a DTensor this is a collective, so all ranks must ask in one order."""
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    whole = whole.wait() if hasattr(whole, "wait") else whole  # the result of a collective that is under way
    return as_real(whole.detach()).to("cpu", copy=True)


def row_of(tensors: Iterable[Tensor]) -> Tensor:
    """What this rank has of each. The shards of all ranks meet in the judging process, with no collective."""
    return torch.cat([torch.zeros(0), *(gathered(local(each)).flatten() for each in tensors)])


def local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor


def holdings(weights: Tensors, planned: Callable[[Tensors], Tensors]) -> Holdings:
    """`planned` gives the parameters of the parallel model that is made from these trainable weights."""
    whole, held = row_of(weights.values()), planned(weights)
    row = row_of(held.values())
    index, place = torch.zeros(len(row), dtype=torch.long), 1
    while place < len(whole):
        digits = row_of(planned(_numbered(weights, place)).values())
        if digits.shape != row.shape:  # the plan's shapes depend on the weights
            return Holdings(index[:0], index[:0])
        index += place * digits.nan_to_num().clamp(0, BASE - 1).long()
        place *= BASE
    is_known = (index < len(whole)) & (whole[index.clamp(max=len(whole) - 1)] == row)
    parts = is_known.split([local(each).numel() * (1 + each.is_complex()) for each in held.values()])
    strangers = [
        name
        for (name, each), flags in zip(held.items(), parts, strict=True)
        if each.requires_grad and len(flags) and not flags.any()
    ]
    has_dtensors = any(isinstance(each, DTensor) for each in held.values())
    return Holdings(is_known.nonzero()[:, 0], index[is_known], tuple(strangers), has_dtensors)


def _numbered(weights: Tensors, place: int) -> Tensors:
    """Each entry is one digit of its place in the row."""
    numbered, start = {}, 0
    for name, value in weights.items():
        real = as_real(value)
        digits = (torch.arange(start, start + real.numel()) // place % BASE).view(real.shape).to(real.dtype)
        numbered[name] = torch.view_as_complex(digits) if value.is_complex() else digits
        start += real.numel()
    return numbered
