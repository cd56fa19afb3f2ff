"""What a model takes, and how values for it are drawn from a seed."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError, require_count

LENGTH_LIMIT = 65_536
VOCAB_LIMIT = 2**24
FEATURE_LIMIT = 2**20

# plain: uniform tokens or normal features. skewed: a few tokens in runs, or large features with a
# common offset; these fill capacity limits and cross thresholds. sweep: token ids in a fixed order.
Style = Literal["plain", "skewed", "sweep"]


@dataclass(frozen=True)
class Inputs:
    kind: Literal["tokens", "features"]
    size: int
    max_len: int | None = None
    min_len: int | None = None
    multiple_of: int | None = None

    def __post_init__(self) -> None:
        if self.kind == "tokens":
            require_count("the vocabulary size", self.size, 2, VOCAB_LIMIT)
        else:
            require_count("the feature size", self.size, 1, FEATURE_LIMIT)
        for name in ("max_len", "min_len", "multiple_of"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), 1, LENGTH_LIMIT)
        if self.max_len and self.shortest > self.max_len:
            raise CompnetsError(
                f"max_len is {self.max_len}, but the shortest input has length {self.shortest}"
            )

    @property
    def shortest(self) -> int:
        step = self.multiple_of or 1
        return -(-(self.min_len or 1) // step) * step

    def draw(self, batch: int, length: int, seed: int, style: Style = "plain") -> tuple[Tensor, Tensor]:
        """Two inputs of one shape that differ at every position."""
        generator = torch.Generator().manual_seed(seed)
        if self.kind == "features":
            return self._features(batch, length, style, generator)
        if style == "sweep":
            x = self._sweep(batch, length, seed)
        elif style == "skewed":
            x = self._runs(batch, length, generator)
        else:
            x = torch.randint(self.size, (batch, length), generator=generator)
        return x, (x + torch.randint(1, self.size, x.shape, generator=generator)) % self.size

    def _features(self, batch: int, length: int, style: Style, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        pair = torch.randn(2, batch, length, self.size, generator=rng, dtype=torch.float32)
        if style == "skewed":
            pair = 3 * pair + 2 * torch.randn(2, 1, 1, self.size, generator=rng, dtype=torch.float32)
        return pair[0], pair[1]

    def _sweep(self, batch: int, length: int, start: int) -> Tensor:
        """Row r holds id number `start + r`, counted from both ends, where special tokens live."""
        rank = (start + torch.arange(batch)[:, None] + torch.arange(length)) % self.size
        return torch.where(rank % 2 == 0, rank // 2, self.size - 1 - rank // 2)

    def _runs(self, batch: int, length: int, rng: torch.Generator) -> Tensor:
        ends = torch.tensor([0, 1, self.size - 1])
        few = torch.cat([ends, torch.randint(self.size, (2,), generator=rng)])
        run = int(torch.randint(1, 9, (), generator=rng))
        picks = torch.randint(len(few), (batch, -(-length // run)), generator=rng)
        return few[picks].repeat_interleave(run, dim=1)[:, :length].contiguous()


def tokens(
    vocab: int, max_len: int | None = None, *, min_len: int | None = None, multiple_of: int | None = None
) -> Inputs:
    """`[B, T]` token ids below `vocab`. Limits on T that are not given are found by trying the model."""
    return Inputs("tokens", vocab, max_len, min_len, multiple_of)


def features(
    dim: int, max_len: int | None = None, *, min_len: int | None = None, multiple_of: int | None = None
) -> Inputs:
    """`[B, T, dim]` real features. Limits on T that are not given are found by trying the model."""
    return Inputs("features", dim, max_len, min_len, multiple_of)
