"""Decoders from a word in a, b, A, B (tokens 0 to 3) to a loop on the torus: [B, T] to [B, 32 T, 3]."""

import math

import torch
from torch import Tensor, nn

from compnets.models._positions import sinusoids
from compnets.spaces._torus import TURNS, embed, walk

POINTS = 32  # per letter
_MODES = 12


class TorusTransport(nn.Module):
    """One learned loop per generator, joined by concatenation: a strict monoidal functor at any weights."""

    turns: Tensor
    modes: Tensor

    def __init__(self) -> None:
        super().__init__()
        times = (torch.arange(POINTS) + 0.5) / POINTS
        self.register_buffer("turns", torch.tensor(TURNS[:2]), persistent=False)
        self.register_buffer(
            "modes", torch.cos(math.pi * times[:, None] * torch.arange(1, _MODES + 1)), persistent=False
        )
        self.shape = nn.Parameter(0.02 * torch.randn(2, _MODES, 2))  # [generator, mode, angle]

    def forward(self, words: Tensor) -> Tensor:
        # The table does not depend on the input and a lookup does no arithmetic, so composition is bit-exact.
        loops = embed(walk(self.turns, self.modes @ self.shape))  # [2, POINTS, 3]
        # An inverse is the closed loop reversed, without its last point: it starts at the base point too.
        inverses = loops.flip(1).roll(1, dims=1)
        table = torch.cat([loops, inverses]).flatten(1)
        return nn.functional.embedding(words, table).view(len(words), words.shape[1] * POINTS, 3)


class TorusTransformer(nn.Module):
    """Attention over the letters shapes one loop with the right winding numbers. It does not compose."""

    turns: Tensor

    def __init__(self, width: int = 128, layers: int = 4, heads: int = 4) -> None:
        super().__init__()
        self.register_buffer("turns", torch.tensor(TURNS), persistent=False)
        self.letters = nn.Embedding(len(TURNS), width)
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, heads, 2 * width, dropout=0.0, batch_first=True)
                for _ in range(layers)
            )
        )
        self.wiggle = nn.Linear(width, POINTS * 2)

    def forward(self, words: Tensor) -> Tensor:
        batch, length = words.shape
        hidden = self.letters(words)  # [B, T, width]
        if not length:
            return self.wiggle.bias.new_zeros(batch, 0, 3)
        hidden = self.blocks(hidden + sinusoids(hidden))
        return embed(walk(self.turns[words].sum(1), self.wiggle(hidden).view(batch, length * POINTS, 2)))
