"""Attention whose positions are elements of Z^k (Definition G.1). With k = 1 it is rotary attention."""

import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError
from compnets.models.masks import blanked, real_positions

_ROTARY_BASE = 10_000  # RoPE's


class TransportAttention(nn.Module):
    """Self-attention in which each position is a point of a grid, such as (row, column) or (bar, beat).

    A step along axis i turns plane j of each head by the learned angle `angles[i, j]`. The turns commute,
    so the output depends only on the differences between positions. With `causal`, a token attends to no
    later one. Like `nn.MultiheadAttention`, it returns what is added to the stream.

    >>> layer, hidden = TransportAttention(8, 2, generators=2, causal=True), torch.randn(3, 6, 8)
    >>> grid = torch.cartesian_prod(torch.arange(2), torch.arange(3)).expand(3, 6, 2)
    >>> mask = torch.arange(6) < torch.tensor([[6], [4], [1]])
    >>> (hidden + layer(hidden, grid, mask)).shape
    torch.Size([3, 6, 8])
    """

    def __init__(self, width: int, heads: int, generators: int = 1, *, causal: bool = False) -> None:
        super().__init__()
        if min(width, heads, generators) < 1 or width % (2 * heads):
            raise CompnetsError(
                f"a head turns pairs of features, so width must be a multiple of 2 * heads, and there must "
                f"be a generator; these are {width}, {heads} and {generators}"
            )
        self.heads, self.causal = heads, causal
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.out = nn.Linear(width, width)
        planes = width // heads // 2
        rates = _ROTARY_BASE ** -(torch.arange(planes) / planes)
        self.angles = nn.Parameter(torch.stack([rates.roll(index) for index in range(generators)]))

    def forward(self, hidden: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """[B, T, width] states at [B, T, generators] positions. `mask` [B, T] is False at padding.

        With one generator, the positions default to a count of the real tokens.
        """
        real = real_positions(hidden, mask)
        if positions is None:
            positions = real.cumsum(1)[..., None] - 1
        if positions.shape[-1] != self.angles.shape[0]:
            raise CompnetsError(f"give positions of shape [batch, time, {self.angles.shape[0]}]")
        allowed = None
        if mask is not None:
            hidden, positions = blanked(hidden, real), blanked(positions, real)
            allowed = self._allowed(real)
        query, key, value = (  # each [B, heads, T, size]
            layer(hidden).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        # Half precision cannot tell late positions apart, so the angles are summed in float32 at least.
        exact = torch.promote_types(self.angles.dtype, torch.float32)
        turn = (positions.to(exact)[..., None] * self.angles.to(exact)).sum(-2).unsqueeze(-3)
        cos, sin = turn.cos().to(query.dtype), turn.sin().to(query.dtype)  # [B, 1, T, planes]
        mixed = nn.functional.scaled_dot_product_attention(
            _turned(query, cos, sin),
            _turned(key, cos, sin),
            value,
            attn_mask=allowed,
            is_causal=self.causal and allowed is None,
        )
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output

    def _allowed(self, real: Tensor) -> Tensor:
        """[B, 1, T, T]. Each position may attend to itself, so that padding has something to read."""
        steps = torch.arange(real.shape[1], device=real.device)
        allowed = real[:, None, None] | (steps[:, None] == steps)
        return allowed & (steps[:, None] >= steps) if self.causal else allowed


def _turned(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x, y = vectors[..., 0::2], vectors[..., 1::2]
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1).flatten(-2)
