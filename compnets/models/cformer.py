"""C-Former: tokens sit on tiles, and each layer splits the flow on a tile's edges into three channels.

States are [13 nodes, B, tiles, width], so that every map on the graph is one matrix product.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType

import torch
from torch import Tensor, nn

from compnets._support.errors import unknown
from compnets.models.positions import sinusoids
from compnets.models.tiles import CENTRE, EDGES, INNER, OUTER, Split, basis_of, incidence, projectors

_SIZES = {"tiny": (32, 2, 64), "xs": (48, 4, 448), "s": (80, 6, 704)}  # width, layers, hidden units of a tile
_VERSIONS = ("v1", "v1.5", "v3")
_NAMES = ("gradient", "cycle", "boundary")


def _on_graph(matrix: Tensor, values: Tensor) -> Tensor:
    return (matrix @ values.flatten(1)).view(len(matrix), *values.shape[1:])


class Projector(nn.Module):
    matrix: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix.float())

    def forward(self, flow: Tensor) -> Tensor:
        return _on_graph(self.matrix, flow)


class Projections(nn.Module):
    """What each channel reads of the nodes: its own projection, or else the first channel's."""

    def __init__(self, width: int, *, separate: bool) -> None:
        super().__init__()
        self.maps = nn.ModuleList(
            nn.Linear(width, width // 4, bias=False) for _ in range(3 if separate else 1)
        )

    def forward(self, nodes: Tensor) -> list[Tensor]:
        return [each(nodes) for each in self.maps] if len(self.maps) > 1 else self.shared(nodes)

    def shared(self, nodes: Tensor) -> list[Tensor]:
        return [self.maps[0](nodes)] * 3


class FreeInjection(nn.Module):
    """The paper's: a small MLP gives free coefficients on a frozen basis of the cycles. It breaks D6."""

    basis: Tensor

    def __init__(self, cycles: Tensor) -> None:
        super().__init__()
        self.register_buffer("basis", basis_of(cycles).float())
        self.first, self.second = (
            nn.Parameter(torch.randn(16, 13) / 13**0.5),
            nn.Parameter(0.02 * torch.randn(12, 16)),
        )

    def forward(self, nodes: Tensor) -> Tensor:
        return _on_graph(self.basis @ self.second, nn.functional.gelu(_on_graph(self.first, nodes)))


class Product(nn.Module):
    """v1.5 puts a_u a_v on the edge uv. The `oriented` a_u b_v - a_v b_u is a true flow, and keeps D6."""

    ends: Tensor

    def __init__(self, edges: Tensor, *, oriented: bool) -> None:
        super().__init__()
        self._oriented = oriented
        self.register_buffer("ends", torch.stack([edges < 0, edges > 0]).float())

    def forward(self, nodes: Tensor) -> Tensor:
        tail, head = (_on_graph(end, nodes) for end in self.ends)
        return tail * head.roll(1, -1) - head * tail.roll(1, -1) if self._oriented else tail * head


class Exchange(nn.Module):
    """What each tile's outer ring hears from the tiles beside it, over two links or, to keep D6, over six."""

    def __init__(self, width: int, *, symmetric: bool) -> None:
        super().__init__()
        self._symmetric = symmetric
        self.gains = nn.Parameter(torch.full((2, width), 0.5))

    def forward(self, outer: Tensor, present: Tensor) -> Tensor:
        outer, pad = outer * present, nn.functional.pad
        ahead, behind = (outer, outer) if self._symmetric else (outer[4:], outer[:2])
        from_left = self.gains[0] * pad(ahead[:, :, :-1], (0, 0, 1, 0))
        from_right = self.gains[1] * pad(behind[:, :, 1:], (0, 0, 0, 1))
        return (
            from_left + from_right if self._symmetric else torch.cat([from_left, 0 * from_left, from_right])
        )


class Layer(nn.Module):
    """The force on each node. Weights are shared within each orbit of D6: centre, inner ring, outer ring."""

    incidence: Tensor

    def __init__(self, width: int, hidden: int, version: str, split: Split) -> None:
        super().__init__()
        matrices = projectors(split)
        self.register_buffer("incidence", incidence())
        self.project = Projections(width, separate=version == "v3")
        self.inject: nn.Module | None = None
        if version == "v3" and split != "orthogonal":
            self.inject = FreeInjection(matrices[1])
        elif version != "v1":
            self.inject = Product(self.incidence, oriented=version == "v3")
        self.gradient, self.cycle, self.boundary = map(Projector, matrices)
        self.ratios = nn.Parameter(torch.zeros(3))
        self.merge = nn.Linear(3 * (width // 4), width)
        self.tile = nn.Sequential(nn.Linear(3 * width, hidden), nn.GELU(), nn.Linear(hidden, 3 * width))
        self.exchange = Exchange(width, symmetric=split == "orthogonal") if version == "v3" else None

    def forward(self, state: Tensor, present: Tensor) -> Tensor:
        nodes = nn.functional.layer_norm(state, state.shape[-1:])
        views = self.project(nodes)
        flows = [_on_graph(self.incidence, view) for view in views]
        if self.inject is not None:
            injected = self.inject(views[1])
            flows = [
                flow + injected if view is views[1] else flow for flow, view in zip(flows, views, strict=True)
            ]
        messages = []
        for name, flow, ratio in zip(_NAMES, flows, 3 * self.ratios.softmax(0), strict=True):
            part = getattr(self, name)(flow)
            part = part * (ratio * (part.square().mean(0).mean(-1, keepdim=True) + 1e-4).rsqrt())
            # A cycle has no divergence, so it reaches the nodes only by the Moreau envelope of its size.
            envelope = nn.functional.huber_loss(part, part.new_zeros(()).expand_as(part), reduction="none")
            messages.append(
                _on_graph(self.incidence.T / 2, part) + _on_graph(self.incidence.T.abs() / 2, envelope)
            )
        centre, inner, outer = self.merge(torch.cat(messages, dim=-1)).split([1, 6, 6])
        rings = nodes.split([1, 6, 6])
        if self.exchange is not None:
            outer = outer + self.exchange(rings[2], present)
        pooled = [(ring + force).mean(0) for ring, force in zip(rings, (centre, inner, outer), strict=True)]
        shared = self.tile(torch.cat(pooled, dim=-1)).chunk(3, dim=-1)
        return torch.cat([force + each for force, each in zip((centre, inner, outer), shared, strict=True)])


class Tiling(nn.Module):
    """Lays [B, T, width] tokens on inner nodes: six to a tile along a chain, or pooled onto one tile."""

    def __init__(self, *, chain: bool) -> None:
        super().__init__()
        self._chain = chain

    def forward(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        if not self._chain:
            return self.single(tokens, mask)
        spare = -tokens.shape[1] % 6
        inner = nn.functional.pad(tokens * mask[..., None], (0, 0, 0, spare)).unflatten(1, (-1, 6))
        present = nn.functional.pad(mask, (0, spare)).unflatten(1, (-1, 6)).any(-1, keepdim=True)
        return inner.permute(2, 0, 1, 3), present

    def single(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        sixth = 6 * (mask.cumsum(1) - 1).clamp(min=0) // mask.sum(1, keepdim=True).clamp(min=1)
        shares = (nn.functional.one_hot(sixth, 6) * mask[..., None]).to(tokens.dtype).mT
        inner = shares @ tokens / shares.sum(-1, keepdim=True).clamp(min=1)
        return inner.transpose(0, 1).unsqueeze(2), mask.any(1)[:, None, None]


class CFormer(nn.Module):
    """Maps [B, T] tokens, or with `features` [B, T, inputs] numbers, to [B, classes] logits.

    `mask` is False at padding, which comes last; the token `pad` is padding too. Without `positions` and with
    the orthogonal `split`, v3 does not change when D6 moves the six tokens of every tile.
    """

    channels: Mapping[str, str] = MappingProxyType({name: f"layers.*.{name}" for name in _NAMES})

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
    ) -> None:
        super().__init__()
        splits = ("paper", "orthogonal", "random")
        for kind, value, known in (
            ("version", version, _VERSIONS),
            ("size", size, _SIZES),
            ("split", split, splits),
        ):
            if value not in known:
                raise unknown(kind, value, known)
        width, layers, hidden = _SIZES[size]
        self._positions, self._pad = positions, pad
        self.embed = nn.Linear(inputs, width) if features else nn.Embedding(inputs, width)
        self.slots = (
            nn.Parameter(torch.ones(6, 1, 1, width) + torch.randn(6, 1, 1, width)) if positions else None
        )
        self.rest = nn.Parameter(0.5 * torch.randn(2, width))  # where the centre and the outer ring start
        self.tiling = Tiling(chain=version == "v3")
        self.layers = nn.ModuleList(Layer(width, hidden, version, split) for _ in range(layers))
        self.momentum = nn.Parameter(torch.zeros(layers - 1))
        self.head = nn.Sequential(
            nn.LayerNorm(3 * width), nn.Linear(3 * width, width), nn.GELU(), nn.Linear(width, classes)
        )

    @contextmanager
    def turned(self, edges: Iterable[int]) -> Iterator[None]:
        """For a while, draw these edges, from 0 to 23, the other way, with every frozen matrix to match."""
        turn = torch.isin(torch.arange(len(EDGES)), torch.tensor(list(edges)))[:, None]
        before = [
            (part, *named) for part in self.layers.modules() for named in part.named_buffers(recurse=False)
        ]
        for part, name, matrix in before:
            signs = (1 - 2 * turn).to(matrix)
            if name == "ends":
                setattr(part, name, torch.where(signs < 0, matrix.flip(0), matrix))
            else:
                setattr(part, name, signs * matrix * signs.T if name == "matrix" else signs * matrix)
        try:
            yield
        finally:
            for part, name, matrix in before:
                setattr(part, name, matrix)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        hidden = self.embed(x)
        mask = torch.ones(x.shape[:2], dtype=torch.bool, device=x.device) if mask is None else mask.bool()
        mask = mask if self._pad is None else mask & (x != self._pad)
        inner, present = self.tiling(hidden + sinusoids(hidden) if self._positions else hidden, mask)
        inner = inner if self.slots is None else inner * self.slots
        state = torch.cat([self.rest[0] + inner.mean(0, keepdim=True), inner, self.rest[1] + inner])
        velocity = self.layers[0](state, present)
        for layer, keep in zip(self.layers[1:], self.momentum.sigmoid(), strict=True):
            state = state + velocity
            velocity = torch.addcmul(layer(state, present), velocity, keep)
        state = state + velocity
        tiles = torch.cat([state[orbit].mean(0) for orbit in (CENTRE, INNER, OUTER)], dim=-1)
        logits: Tensor = self.head((tiles * present).sum(1) / present.sum(1).clamp(min=1))
        return logits


class TransformerClassifier(nn.Module):
    """C-Former's baseline, with as near to `parameters` as its feed-forward width can bring it."""

    def __init__(self, vocab: int, classes: int, *, parameters: int, pad: int | None = None) -> None:
        super().__init__()
        layers = 2 if parameters < 300_000 else 4
        width = 8 * max(2, round((parameters / (12 * layers)) ** 0.5 / 8))
        fixed = (vocab + classes + 2) * width + classes + layers * (4 * width**2 + 9 * width)
        hidden = max(8, round((parameters - fixed) / (layers * (2 * width + 1))))
        self._pad, self.embed = pad, nn.Embedding(vocab, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, hidden, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden, padding = self.embed(tokens), None if self._pad is None else tokens == self._pad
        hidden = hidden + sinusoids(hidden)
        for block in self.blocks:
            hidden = block(hidden, src_key_padding_mask=padding)
        kept = torch.ones_like(hidden[..., :1]) if padding is None else ~padding[..., None]
        logits: Tensor = self.head((hidden * kept).sum(1) / kept.sum(1))
        return logits
