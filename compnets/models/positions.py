"""Position codes with no length limit."""

import torch
from torch import Tensor


def sinusoids(hidden: Tensor) -> Tensor:
    length, width = hidden.shape[1:]
    rates = torch.logspace(0, -4, width // 2, device=hidden.device)
    phases = torch.arange(length, device=hidden.device)[:, None] * rates
    return torch.cat([phases.sin(), phases.cos()], dim=-1).to(hidden.dtype)
