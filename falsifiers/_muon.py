"""Muon (Jordan et al. 2024), with which a small model learns in a minute what AdamW teaches it in several.

torch's own Muon takes matrices alone and works in bfloat16, which most CPUs only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_QUINTIC = (3.4445, -4.775, 2.0315)  # Muon's Newton-Schulz step, which drives each singular value to near 1
_ITERATIONS = 5


class Muon(torch.optim.AdamW):
    """Steps `matrices` along their orthogonalised momentum at the rate `lr`, and `rest` as Adam does."""

    def __init__(self, matrices: Iterable[nn.Parameter], lr: float, rest: list[dict[str, Any]]) -> None:
        groups = [{"params": list(matrices), "lr": lr}, *rest]
        super().__init__(groups, betas=(0.9, 0.95), weight_decay=0, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        for matrix in group["params"]:
            if matrix.grad is None:
                continue
            state = self.state[matrix]
            if not state:  # AdamW looks for "step" when it loads a checkpoint
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(matrix))
            momentum = state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
            rows, columns = matrix.shape
            size = group["lr"] * max(1, rows / columns) ** 0.5
            matrix.sub_(_orthogonalised(matrix.grad.lerp(momentum, _MOMENTUM)), alpha=size)
            matrix.grad = None  # so that Adam passes over it
        return super().step(closure)


def _orthogonalised(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:  # the Gram matrix of the short side is the cheaper
        return _orthogonalised(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    matrix = nn.functional.normalize(matrix, dim=(0, 1))  # type: ignore[arg-type]
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix
