"""Higher layers predict lower ones at the same position, and the errors modulate the stream."""

import math

import torch
from torch import Tensor, nn

from compnets.models.cct.trace import Trace, full_precision, normed, zeroed

_LEAST_PRECISION = 1e-6  # so that its logarithm stays finite


class PrecisionWeighted(nn.Module):
    """Predicts the layer below, and weighs each feature's error by a learned precision that starts at 1."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.predict = nn.Sequential(nn.Linear(width, width // 2), nn.GELU(), nn.Linear(width // 2, width))
        self.precision = zeroed(width, width)
        nn.init.constant_(self.precision.bias, math.log(math.e - 1))  # where softplus is 1
        self.film = nn.Parameter(torch.zeros(2, width))

    def forward(self, hidden: Tensor, trace: Trace) -> Tensor:
        with full_precision(hidden):
            higher, lower = (normed(h.to(self.film.dtype)) for h in (hidden, trace.hidden[-1].detach()))
            error = lower - self.predict(higher)  # [B, T, width]
            precision = nn.functional.softplus(self.precision(higher))
            weighted = precision * error
            if "precision" in trace.wanted:  # the paper's equation 1
                trace.note("precision", (weighted * error - (precision + _LEAST_PRECISION).log()) / 2)
            change: Tensor = weighted * torch.addcmul(self.film[1], self.film[0], hidden)
            return hidden + (change * precision / (1 + precision)).to(hidden.dtype)


class TopDown(nn.Module):
    """The top layer predicts every layer below it."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.predict = nn.Sequential(
            nn.Linear(width, width // 4), nn.GELU(), nn.Linear(width // 4, layers * width)
        )
        self.mix = nn.Parameter(torch.full((layers, width), 1 / layers))
        self.film = zeroed(width, 2 * width)

    def forward(self, hidden: Tensor, trace: Trace) -> Tensor:
        below = normed(torch.stack(trace.hidden, dim=2).detach())  # [B, T, layers, width]
        errors = below - self.predict(normed(hidden)).view_as(below)
        if "top-down" in trace.wanted:
            trace.note("top-down", errors.square())
        scale, shift = self.film((errors * self.mix).sum(2)).chunk(2, dim=-1)
        return torch.addcmul(hidden + shift, hidden, scale)
