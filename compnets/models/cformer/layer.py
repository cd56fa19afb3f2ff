"""One layer of C-Former: from the nodes to three channels of flow on the edges, and back.

Values on the graph are [nodes or edges, B, tiles, features], so that every map on it is one matrix product.
"""

import torch
from torch import Tensor, nn

from compnets.models.cformer.tiles import DOUBLE_RING, ORBITS, RING, Split, Tile, basis_of

CHANNELS = ("gradient", "cycle", "boundary")

_COEFFICIENT_UNITS = 16  # hidden units of the MLP that gives the cycles' coefficients
_COEFFICIENT_SCALE = 0.02  # the paper starts the injected cycles small
_LINKS = 2  # between neighbouring tiles, which gives N tiles the paper's 13 N - 1 cycles
_ENERGY_FLOOR = 1e-4  # so that normalising does not blow a dead channel's rounding up to a signal


def _on_graph(matrix: Tensor, values: Tensor) -> Tensor:
    """[rows, columns] times [columns, B, tiles, features]. A reshape would hide the rows from a proof."""
    return torch.einsum("rc,cbtf->rbtf", matrix, values)


class Projector(nn.Module):
    matrix: Tensor  # [edges, edges]

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix.float())

    def forward(self, flow: Tensor) -> Tensor:
        return _on_graph(self.matrix, flow)


class Projections(nn.Module):
    """What each channel reads of the nodes: its own projection, or else the first channel's."""

    def __init__(self, width: int, features: int, *, separate: bool) -> None:
        super().__init__()
        count = len(CHANNELS) if separate else 1
        self.maps = nn.ModuleList(nn.Linear(width, features, bias=False) for _ in range(count))

    def forward(self, nodes: Tensor) -> list[Tensor]:
        if len(self.maps) == 1:
            return self.shared(nodes)
        return [each(nodes) for each in self.maps]

    def shared(self, nodes: Tensor) -> list[Tensor]:
        return [self.maps[0](nodes)] * len(CHANNELS)


class FreeInjection(nn.Module):
    """The paper's: a small MLP gives free coefficients on a frozen basis of the cycles. It breaks D6."""

    basis: Tensor  # [edges, cycles]

    def __init__(self, cycles: Tensor, nodes: int) -> None:
        super().__init__()
        self.register_buffer("basis", basis_of(cycles).float())
        self.first = nn.Parameter(torch.randn(_COEFFICIENT_UNITS, nodes) / nodes**0.5)
        self.second = nn.Parameter(_COEFFICIENT_SCALE * torch.randn(self.basis.shape[1], _COEFFICIENT_UNITS))

    def forward(self, nodes: Tensor) -> Tensor:
        hidden = nn.functional.gelu(_on_graph(self.first, nodes))  # [units, B, tiles, features]
        return _on_graph(self.basis @ self.second, hidden)  # [edges, B, tiles, features]


class Product(nn.Module):
    """v1.5 puts a_u a_v on the edge uv. The `oriented` a_u b_v - a_v b_u is a true flow, and keeps D6."""

    ends: Tensor  # [2, edges, nodes]: each edge's tail, then its head

    def __init__(self, edges: Tensor, *, oriented: bool) -> None:
        super().__init__()
        self._oriented = oriented
        self.register_buffer("ends", torch.stack([edges < 0, edges > 0]).float())

    def forward(self, nodes: Tensor) -> Tensor:
        tail, head = (_on_graph(end, nodes) for end in self.ends)  # [edges, B, tiles, features]
        if self._oriented:  # b is the feature before a
            return tail * head.roll(1, -1) - head * tail.roll(1, -1)
        return tail * head


class Exchange(nn.Module):
    """What each tile's boundary hears from the tiles beside it, over two links or, to keep D6, over all."""

    def __init__(self, width: int, *, symmetric: bool) -> None:
        super().__init__()
        self._symmetric = symmetric
        self.gains = nn.Parameter(torch.full((2, width), 0.5))  # from the left, and from the right

    def forward(self, outer: Tensor, present: Tensor) -> Tensor:
        outer = outer * present  # [boundary, B, tiles, width]
        if self._symmetric:
            return self._from_left(outer) + self._from_right(outer)
        # A ring's first nodes hear the last ones of the tile before, and the other way round.
        first, last = self._from_left(outer[-_LINKS:]), self._from_right(outer[:_LINKS])
        unlinked = torch.zeros_like(outer[_LINKS:])
        return torch.cat([first, unlinked]) + torch.cat([unlinked, last])

    def _from_left(self, nodes: Tensor) -> Tensor:
        return self.gains[0] * nn.functional.pad(nodes[:, :, :-1], (0, 0, 1, 0))

    def _from_right(self, nodes: Tensor) -> Tensor:
        return self.gains[1] * nn.functional.pad(nodes[:, :, 1:], (0, 0, 0, 1))


class Channels(nn.Module):
    """What every layer has: the way from a tile's nodes through the three channels, and back to them."""

    incidence: Tensor  # [edges, nodes]

    def __init__(self, tile: Tile, width: int, features: int, version: str, split: Split) -> None:
        super().__init__()
        matrices = tile.projectors(split)
        self.register_buffer("incidence", tile.incidence())
        self.project = Projections(width, features, separate=version == "v3")
        self.inject: nn.Module | None = None
        if version == "v3" and split != "orthogonal":
            self.inject = FreeInjection(matrices[CHANNELS.index("cycle")], tile.nodes)
        elif version != "v1":
            self.inject = Product(self.incidence, oriented=version == "v3")
        self.gradient, self.cycle, self.boundary = map(Projector, matrices)
        self.ratios = nn.Parameter(torch.zeros(len(CHANNELS)))

    def messages(self, nodes: Tensor) -> Tensor:
        """From [nodes, B, tiles, width] to [nodes, B, tiles, 3 * features]."""
        scales = len(CHANNELS) * self.ratios.softmax(0)  # only their ratios are learned
        parts = zip(CHANNELS, self._flows(nodes), scales, strict=True)
        return torch.cat([self._to_nodes(self.get_submodule(name)(x), scale) for name, x, scale in parts], -1)

    def _flows(self, nodes: Tensor) -> list[Tensor]:
        """What each channel is given: [edges, B, tiles, features]."""
        views = self.project(nodes)
        flows = [_on_graph(self.incidence, view) for view in views]  # gradients, which have no cycle in them
        if self.inject is None:
            return flows
        cycle_view = views[CHANNELS.index("cycle")]
        injected = self.inject(cycle_view)
        for index, view in enumerate(views):
            if view is cycle_view:  # channels that share a projection share the whole flow
                flows[index] = flows[index] + injected
        return flows

    def _to_nodes(self, flow: Tensor, scale: Tensor) -> Tensor:
        """One channel, normalised alone, as a [nodes, B, tiles, features] message."""
        energy = flow.square().mean(0).mean(-1, keepdim=True)  # [B, tiles, 1]
        flow = flow * (scale * (energy + _ENERGY_FLOOR).rsqrt())
        # A cycle has no divergence, so it reaches the nodes only by the Moreau envelope of its size.
        envelope = nn.functional.huber_loss(flow, flow.new_zeros(()).expand_as(flow), reduction="none")
        return _on_graph(self.incidence.T / 2, flow) + _on_graph(self.incidence.T.abs() / 2, envelope)


class Layer(Channels):
    """The force on each node of the double ring. Weights are shared within each orbit of D6.

    With `tile_units`, the nodes are read through a LayerNorm, and an MLP of that many hidden units mixes the
    orbits' means beside the channels. Without them it is the paper's layer, which has the channels alone.
    """

    def __init__(self, width: int, tile_units: int | None, version: str, split: Split) -> None:
        features = width // 4 if tile_units else width // 2  # of each channel
        super().__init__(DOUBLE_RING, width, features, version, split)
        self.merge: nn.Module
        self.tile: nn.Module | None = None
        if tile_units:
            self.merge = nn.Linear(len(CHANNELS) * features, width)
            self.tile = mlp(len(ORBITS) * width, tile_units, len(ORBITS) * width)
        else:
            self.merge = mlp(len(CHANNELS) * features, 2 * width, width)
        self.exchange = Exchange(width, symmetric=split == "orthogonal") if version == "v3" else None

    def forward(self, state: Tensor, present: Tensor) -> Tensor:
        """`state` is [nodes, B, tiles, width], and `present` [B, tiles, 1] is False for a tile of padding."""
        nodes = state if self.tile is None else nn.functional.layer_norm(state, state.shape[-1:])
        centre, inner, outer = self.merge(self.messages(nodes)).split(ORBITS)
        if self.exchange is not None:
            outer = outer + self.exchange(nodes[-RING:], present)
        forces = [centre, inner, outer]  # each [orbit's nodes, B, tiles, width]
        if self.tile is not None:
            means = [(ring + force).mean(0) for ring, force in zip(nodes.split(ORBITS), forces, strict=True)]
            mixed = self.tile(torch.cat(means, dim=-1)).chunk(len(ORBITS), dim=-1)  # each [B, tiles, width]
            forces = [force + each for force, each in zip(forces, mixed, strict=True)]
        return torch.cat(forces)


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))
