"""Gradients of a loss that is a fixed, generic linear function of the outputs.

Such a gradient is zero, or equal on two sides, only if that is so for every loss.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from compnets.engine.sandbox.calling import as_real
from compnets.subjects.domains import Real
from compnets.subjects.leaves import Tensors
from compnets.subjects.signature import Signature

GRADIENTS = "gradients"  # the name under which all of them are compared, flattened into one row
INPUT = "the input "  # before an input's name, so that it cannot clash with a parameter's
GOLDEN_ANGLE = 2.39996  # its multiples never repeat, so no pattern in an output cancels them
MASKED_LOGIT = 1e8  # no real output is so large


@contextmanager
def differentiating() -> Iterator[None]:
    """With gradients on, and without cuDNN, whose recurrent layers have no backward in eval mode."""
    # `cudnn.flags` would read the TF32 switches too, which raises once a user has set `fp32_precision`.
    enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch._C._set_cudnn_enabled(enabled)


def real_inputs(signature: Signature, values: Tensors) -> Tensors:
    """The inputs that have gradients, which this switches on."""
    return {leaf.name: values[leaf.name].requires_grad_() for leaf, _ in signature.of_kind(Real)}


def differentiable(outputs: Tensors) -> Tensors:
    """Beside outputs that have gradients, one that has none is a metric. Alone, it has lost them."""
    real = {name: y for name, y in outputs.items() if y.is_floating_point()}
    return {name: y for name, y in real.items() if y.requires_grad} or real


def generic_weights(count: int, start: int = 1) -> Tensor:
    return torch.arange(start, start + count, dtype=torch.float64).mul(GOLDEN_ANGLE).cos()


def linear_loss(outputs: Tensors) -> Tensor:
    """In float64 on the CPU, so that summing adds no rounding of its own. Masked logits are left out."""
    loss, start = torch.zeros((), dtype=torch.float64), 1
    for y in filter(torch.is_floating_point, outputs.values()):
        flat = y.flatten().cpu().double()
        weights = generic_weights(len(flat), start)
        loss = loss + (flat.masked_fill(flat.abs() > MASKED_LOGIT, 0.0) * weights).sum()
        start += len(flat)
    return loss


def gradients_of(loss: Tensor, sources: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
    """By `backward`, which reentrant checkpoints need. None for a tensor that the loss does not reach."""
    for source in sources.values():
        source.grad = None
    try:
        if loss.requires_grad:
            loss.backward()
        return {name: source.grad for name, source in sources.items()}
    finally:
        for source in sources.values():
            source.grad = None


def flattened(gradients: Mapping[str, Tensor | None], sources: Mapping[str, Tensor]) -> Tensors:
    """One row for all, since a gradient that is zero but for rounding is small only beside the others."""
    return {GRADIENTS: flat_row(list(filled(gradients, sources).values()))}


def filled(gradients: Mapping[str, Tensor | None], sources: Mapping[str, Tensor]) -> Tensors:
    """Dense, and zero for a tensor that the loss does not reach."""
    return {
        name: torch.zeros_like(sources[name]) if gradient is None else gradient.to_dense()
        for name, gradient in gradients.items()
    }


def flat_row(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([as_real(tensor).detach().flatten() for tensor in tensors])[None]


def owner_at(position: tuple[int, ...], parameters: Mapping[str, Tensor]) -> str:
    """Whose gradient stands at a position of the row, in which the inputs' follow the parameters'."""
    ends = accumulate(each.numel() * (1 + each.is_complex()) for each in parameters.values())
    return next((name for name, end in zip(parameters, ends, strict=True) if position[1] < end), "an input")
