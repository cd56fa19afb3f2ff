"""A small GPT that needs no download, with the attribute names of transformers' GPT-2."""

import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError, require_count
from compnets.models.positions import sinusoids

_HEADS = 4
_LIMITS = {"vocab": 2**20, "width": 8192, "layers": 128, "positions": 65_536}
_WIDTH_STEP = 16  # CCT's components take sixteenths of the width


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        joined = self.attend(hidden).unflatten(-1, (3, self._heads, -1))  # [B, T, 3, heads, size]
        query, key, value = joined.permute(2, 0, 3, 1, 4)  # each [B, heads, T, size]
        read = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.merge(read.transpose(1, 2).flatten(2))
        return torch.add(hidden, self.mlp(hidden))


class SmallGPT(nn.Module):
    """Maps [B, T] tokens, with T up to `positions`, to [B, T, vocab] logits. By default, of bytes.

    >>> SmallGPT()(torch.randint(256, (2, 8))).shape
    torch.Size([2, 8, 256])
    """

    def __init__(self, vocab: int = 256, *, width: int = 64, layers: int = 2, positions: int = 256) -> None:
        super().__init__()
        self.settings = {"vocab": vocab, "width": width, "layers": layers, "positions": positions}
        for name, value in self.settings.items():
            require_count(name, value, 1, _LIMITS[name])
        if width % _WIDTH_STEP:
            raise CompnetsError(f"width must be a multiple of {_WIDTH_STEP}, not {width}")
        self.wte, self.wpe = nn.Embedding(vocab, width), nn.Embedding(positions, width)
        # Learned, but smooth from the start, as GPT-2's are after pretraining.
        self.wpe.weight.data = sinusoids(torch.zeros(1, positions, width))
        self.h = nn.ModuleList(Block(width, _HEADS) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]  # [B, T, width]
        for block in self.h:
            hidden = block(hidden)
        logits: Tensor = self.head(hidden)
        return logits
