"""`tokens` and `features`: short ways to make the example of a model that takes one [batch, time, ...]."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError, require_count
from compnets.subjects.axes import BATCH, TIME, UNNAMED, Axes
from compnets.subjects.domains import Leaf, Real, Style, Tokens
from compnets.subjects.signature import Signature

LENGTH_LIMIT = 2**17
VOCAB_LIMIT = 2**24
FEATURE_LIMIT = 2**20

INPUT = "x"  # the name of the one input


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
        x, other = self._signature(1).draw({BATCH: batch, TIME: length}, seed, style, start=seed)
        return x[INPUT], other[INPUT]

    def _signature(
        self, length: int, dtype: torch.dtype = torch.float32, within: tuple[float, float] | None = None
    ) -> Signature:
        """That of an example with two rows of this length."""
        if self.kind == "tokens":
            leaf = Leaf(
                INPUT,
                Axes((BATCH, TIME)),
                torch.zeros(2, length, dtype=torch.long),
                Tokens(min(int(within[1]) + 1, self.size), first=int(within[0]))
                if within
                else Tokens(self.size),
            )
        else:
            example = torch.zeros((), dtype=dtype).expand(2, length, self.size)
            leaf = Leaf(INPUT, Axes((BATCH, TIME, UNNAMED)), example, Real(within=within))
        return Signature({INPUT: leaf})


def tokens(
    vocab: int, max_len: int | None = None, *, min_len: int | None = None, multiple_of: int | None = None
) -> Inputs:
    """`[B, T]` token ids below `vocab`. Limits on T that are not given are found by trying the model.

    >>> import compnets, torch
    >>> subject = compnets.Subject(torch.nn.Embedding(50, 4), compnets.tokens(50, max_len=16))
    >>> compnets.check(subject, "causal", effort=0.1).outcome
    'passed'
    """
    return Inputs("tokens", vocab, max_len, min_len, multiple_of)


def features(
    dim: int, max_len: int | None = None, *, min_len: int | None = None, multiple_of: int | None = None
) -> Inputs:
    """`[B, T, dim]` real features. Limits on T that are not given are found by trying the model.

    >>> import compnets, torch
    >>> subject = compnets.Subject(torch.nn.Softmax(dim=1), compnets.features(4))
    >>> compnets.check(subject, "causal").outcome
    'falsified'
    """
    return Inputs("features", dim, max_len, min_len, multiple_of)
