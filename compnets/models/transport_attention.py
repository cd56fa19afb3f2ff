"""Attention whose positions are elements of Z^k (Definition G.1). With k = 1 it is rotary attention."""

import torch
from torch import Tensor, nn

_ROTARY_BASE = 10_000  # RoPE's


class TransportAttention(nn.Module):
    """Generator i turns plane j of each head by the learned angle `angles[i, j]`, so generators commute.

    >>> TransportAttention(8, 2, 3)(torch.randn(1, 5, 8), torch.randint(4, (1, 5, 3))).shape
    torch.Size([1, 5, 8])
    """

    def __init__(self, width: int, heads: int, generators: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.out = nn.Linear(width, width)
        planes = width // heads // 2
        rates = _ROTARY_BASE ** -(torch.arange(planes) / planes)
        self.angles = nn.Parameter(torch.stack([rates.roll(index) for index in range(generators)]))

    def forward(self, hidden: Tensor, positions: Tensor) -> Tensor:
        """[B, T, width] states at [B, T, generators] group elements."""
        query, key, value = (  # each [B, heads, T, size]
            layer(hidden).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        turn = (positions.to(hidden.dtype) @ self.angles).unsqueeze(1)  # [B, 1, T, planes]
        mixed = nn.functional.scaled_dot_product_attention(_turned(query, turn), _turned(key, turn), value)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output


def _turned(vectors: Tensor, turn: Tensor) -> Tensor:
    x, y = vectors[..., 0::2], vectors[..., 1::2]
    return torch.stack([x * turn.cos() - y * turn.sin(), x * turn.sin() + y * turn.cos()], -1).flatten(-2)
