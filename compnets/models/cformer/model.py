"""C-Former as a whole: tokens are laid on tiles, the layers move them with momentum, and a head reads all."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import NamedTuple, get_args

import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError, unknown
from compnets.models.cformer.layer import CHANNELS, Layer
from compnets.models.cformer.tiles import CENTRE, EDGES, INNER, ORBITS, OUTER, RING, Split
from compnets.models.positions import sinusoids


class Size(NamedTuple):
    width: int
    layers: int
    tile_units: int | None  # hidden units of the tile's MLP


# xs and s come near the paper's 600K and 2.2M parameters, with the tile's MLP or without it.
_SIZES = {"tiny": Size(32, 2, 64), "xs": Size(48, 4, 448), "s": Size(80, 6, 704)}
_SIZES_WITHOUT_MLP = {"tiny": Size(32, 2, None), "xs": Size(144, 4, None), "s": Size(232, 6, None)}
_VERSIONS = ("v1", "v1.5", "v3")


class Tiling(nn.Module):
    """Lays [B, T, width] tokens on inner nodes: six to a tile along a chain, or pooled onto one tile.

    It returns the [6, B, tiles, width] inner rings, and [B, tiles, 1]: whether a tile holds any real token.
    """

    def __init__(self, *, chain: bool) -> None:
        super().__init__()
        self._chain = chain

    def forward(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        if not self._chain:
            return self.single(tokens, mask)
        spare = -tokens.shape[1] % RING
        tokens = nn.functional.pad(tokens * mask[..., None], (0, 0, 0, spare))
        inner = tokens.unflatten(1, (-1, RING))  # [B, tiles, 6, width]
        present = nn.functional.pad(mask, (0, spare)).unflatten(1, (-1, RING)).any(-1, keepdim=True)
        return inner.permute(2, 0, 1, 3), present

    def single(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Each inner node gets the mean of one sixth of the real tokens."""
        places = (mask.cumsum(1) - 1).clamp(min=0)  # [B, T]
        nodes = RING * places // mask.sum(1, keepdim=True).clamp(min=1)  # [B, T]
        members = (nn.functional.one_hot(nodes, RING) * mask[..., None]).to(tokens.dtype).mT  # [B, 6, T]
        inner = members @ tokens / members.sum(-1, keepdim=True).clamp(min=1)  # [B, 6, width]
        return inner.transpose(0, 1).unsqueeze(2), mask.any(1)[:, None, None]


class CFormer(nn.Module):
    """Maps [B, T] tokens, or with `features` [B, T, inputs] numbers, to [B, classes] logits.

    `mask` is False at padding, which comes last; the token `pad` is padding too. Without `positions` and with
    the orthogonal `split`, v3 does not change when D6 moves the six tokens of every tile.

    `tile_mlp=False` builds the layer as the paper describes it: no LayerNorm, and no way between a tile's
    nodes but the three channels. The default adds an MLP beside them, which holds most of the parameters.

    >>> model = CFormer(16, 10, size="tiny", tile_mlp=False)
    >>> model(torch.randint(16, (4, 20))).shape
    torch.Size([4, 10])
    """

    channels: Mapping[str, str] = MappingProxyType({name: f"layers.*.{name}" for name in CHANNELS})

    def __init__(
        self,
        inputs: int,
        classes: int,
        *,
        version: str = "v3",
        size: str = "xs",
        split: Split = "paper",
        positions: bool = True,
        features: bool = False,
        pad: int | None = None,
        tile_mlp: bool = True,
    ) -> None:
        super().__init__()
        for kind, value, known in (
            ("version", version, _VERSIONS),
            ("size", size, _SIZES),
            ("split", split, get_args(Split)),
        ):
            if value not in known:
                raise unknown(kind, value, known)
        if split == "none" and version == "v3":
            raise CompnetsError('v3 injects cycles, which split="none" does not have; use v1 or v1.5')
        width, layers, tile_units = _SIZES[size] if tile_mlp else _SIZES_WITHOUT_MLP[size]
        self._positions, self._pad = positions, pad
        self.embed = nn.Linear(inputs, width) if features else nn.Embedding(inputs, width)
        self.slots: nn.Parameter | None = None  # tells the six places on a ring apart
        if positions:
            self.slots = nn.Parameter(1 + torch.randn(RING, 1, 1, width))
        self.rest = nn.Parameter(0.5 * torch.randn(2, width))  # where the centre and the outer ring start
        self.tiling = Tiling(chain=version == "v3")
        self.layers = nn.ModuleList(Layer(width, tile_units, version, split) for _ in range(layers))
        self.momentum = nn.Parameter(torch.zeros(layers - 1))
        pooled = len(ORBITS) * width
        norm = nn.LayerNorm(pooled) if tile_mlp else nn.Identity()
        self.head = nn.Sequential(norm, nn.Linear(pooled, width), nn.GELU(), nn.Linear(width, classes))

    @contextmanager
    def turned(self, edges: Iterable[int]) -> Iterator[None]:
        """For a while, draw these edges, from 0 to 23, the other way, with every frozen matrix to match."""
        turn = torch.isin(torch.arange(len(EDGES)), torch.tensor(list(edges)))[:, None]  # [edges, 1]
        before = [
            (part, *named) for part in self.layers.modules() for named in part.named_buffers(recurse=False)
        ]
        for part, name, matrix in before:
            setattr(part, name, _turned(name, matrix, (1 - 2 * turn).to(matrix)))
        try:
            yield
        finally:
            for part, name, matrix in before:
                setattr(part, name, matrix)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        hidden = self.embed(x)  # [B, T, width]
        if self._positions:
            hidden = hidden + sinusoids(hidden)
        inner, present = self.tiling(hidden, self._real(x, mask))  # [6, B, tiles, width], [B, tiles, 1]
        if self.slots is not None:
            inner = inner * self.slots
        centre, outer = self.rest[0] + inner.mean(0, keepdim=True), self.rest[1] + inner
        state = torch.cat([centre, inner, outer])  # [13, B, tiles, width]

        velocity = self.layers[0](state, present)
        for layer, keep in zip(self.layers[1:], self.momentum.sigmoid(), strict=True):
            state = state + velocity
            velocity = torch.addcmul(layer(state, present), velocity, keep)
        state = state + velocity

        orbits = [state[orbit].mean(0) for orbit in (CENTRE, INNER, OUTER)]
        tiles = torch.cat(orbits, dim=-1)  # [B, tiles, 3 * width]
        logits: Tensor = self.head((tiles * present).sum(1) / present.sum(1).clamp(min=1))  # [B, classes]
        return logits

    def _real(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """[B, T]: False at padding."""
        real = torch.ones(x.shape[:2], dtype=torch.bool, device=x.device) if mask is None else mask.bool()
        if self._pad is not None:
            real = real & (x != self._pad)
        return real


def _turned(name: str, matrix: Tensor, signs: Tensor) -> Tensor:
    """A layer's buffer, for edges that are reversed where `signs` [edges, 1] is -1."""
    if name == "ends":  # tails and heads change places
        return torch.where(signs < 0, matrix.flip(0), matrix)
    if name == "matrix":  # from edges to edges
        return signs * matrix * signs.T
    return signs * matrix
