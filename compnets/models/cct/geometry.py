"""GT-Full: messages over the edges and triangles of a nearest-neighbour graph on the tokens."""

import torch
from torch import Tensor, nn

from compnets._support.errors import require_count
from compnets.models.cct.trace import Trace, earlier, full_precision, normed, zeroed
from compnets.models.masks import blanked, real_positions

NEIGHBOURS = 6  # this and the next two are the paper's (§4.3)
_LARGEST_COORDINATE = 20
_GATE_BIAS = -5.0
_ROUNDINGS = 16  # within which two distances count as equal
_SHORTEST = 1e-4  # squared length, so that points which coincide have a curvature


class GTFull(nn.Module):
    """Maps [B, T, width] states to the same states, plus a gated message from each token's neighbours.

    A token's neighbours are the six nearest in a learned space, and messages pass over the edges and the
    triangles among them. With `causal`, neighbours are earlier tokens and a triangle messages its newest
    vertex. Without it the layer reads later tokens. It starts as the identity, to join a trained model.

    >>> layer, hidden = GTFull(16), torch.randn(2, 10, 16)
    >>> torch.equal(layer(hidden, mask=torch.arange(10) < torch.tensor([[10], [7]])), hidden)
    True
    """

    def __init__(self, width: int, *, causal: bool = True) -> None:
        super().__init__()
        require_count("width", width, 2, 2**20)
        self.causal, half = causal, width // 2
        self.coordinates = nn.Linear(width, half)
        self.edge_in, self.edge_out = nn.Linear(2 * half, half), nn.Linear(half, half)
        self.triangle_in, self.triangle_out = nn.Linear(3 * half, half), nn.Linear(half, half)
        self.gate, self.readout = nn.Linear(width, width), zeroed(half, width)
        nn.init.constant_(self.gate.bias, _GATE_BIAS)

    def forward(self, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` [B, T] is False at padding, which is nobody's neighbour and is returned as it came."""
        kept = real_positions(hidden, mask)
        given = normed(blanked(hidden, kept))
        gate, message = self._message(given, *self._graph(given, kept))
        return hidden + blanked(gate * message, kept)

    def neighbours(self, points: Tensor, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """[B, T, k] positions, nearest first, and which of them exist."""
        past = earlier(points)
        allowed = past if self.causal else past | past.T
        if kept is not None:
            allowed = allowed & kept[:, None]
        # The mask comes before the top-k: after it, later tokens would still push earlier ones out.
        distances, near = self._nearest(squared_distances(points).masked_fill_(~allowed, torch.inf), points)
        return near, distances < torch.inf

    def edges(self, points: Tensor, near: Tensor, real: Tensor) -> Tensor:
        own, other = _by_vertex(self.edge_in, points, 2)
        return _pooled(self.edge_out, (gathered(other, near) + own[:, :, None]).relu_(), real)

    def triangles(self, points: Tensor, near: Tensor, real: Tensor) -> Tensor:
        """A token and two of its neighbours make a triangle if one of the two is the other's neighbour."""
        first, second = torch.triu_indices(near.shape[2], near.shape[2], 1, device=near.device)
        theirs = gathered(near.masked_fill(~real, -1), near)  # [B, T, k, k]: each neighbour's neighbours
        links = (theirs[..., None] == near[:, :, None, None]).any(3)  # [B, T, k, k]
        closed = (links | links.mT)[:, :, first, second] & real[:, :, second]  # [B, T, pairs]
        own, nearer, farther = _by_vertex(self.triangle_in, points, 3)
        corners = gathered(nearer, near[:, :, first]) + gathered(farther, near[:, :, second])
        return _pooled(self.triangle_out, corners.add_(own[:, :, None]).relu_(), closed)

    def _graph(self, given: Tensor, kept: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """[B, T, half] points, with their neighbours and which of those exist."""
        points = self.coordinates(given).clamp(-_LARGEST_COORDINATE, _LARGEST_COORDINATE)
        with torch.no_grad(), full_precision(points):
            exact = points.to(torch.promote_types(given.dtype, torch.float32))
            return points, *self.neighbours(exact, kept)

    def _message(self, given: Tensor, points: Tensor, near: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """The gate, and what it lets through."""
        message = self.edges(points, near, real) + self.triangles(points, near, real)
        return self.gate(given).sigmoid(), self.readout(message)

    def _nearest(self, distances: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Equal states tie, up to rounding. The earliest is taken, whatever the length and the padding."""
        own, values, positions = points.square().sum(-1, keepdim=True), [], []
        for _ in range(NEIGHBOURS):
            least = distances.amin(-1, keepdim=True)  # [B, T, 1]
            slack = _ROUNDINGS * torch.finfo(distances.dtype).eps * (least.abs() + own)
            earliest = (distances <= least + slack).byte().argmax(-1, keepdim=True)
            distances = distances.scatter(-1, earliest, torch.inf)
            values.append(least)
            positions.append(earliest)
        return torch.cat(values, dim=-1), torch.cat(positions, dim=-1)


class Geometry(GTFull):
    """GT-Full as a component of CCT, which can also measure the graph for the consistency losses."""

    def forward(self, hidden: Tensor, trace: Trace) -> Tensor:  # type: ignore[override]
        given = normed(hidden)  # [B, T, width]
        graph = self._graph(given, None)
        if not {"sheaf", "adjunction", "curvature", "mean curvature"}.isdisjoint(trace.wanted):
            self._measure(given, *graph, trace)
        return torch.addcmul(hidden, *self._message(given, *graph))

    def _nearest(self, distances: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        # GPT-2's states carry their positions and do not tie, so the faster top-k serves.
        found = distances.topk(min(NEIGHBOURS, distances.shape[1]), largest=False)
        return found.values, found.indices

    def _measure(self, given: Tensor, points: Tensor, near: Tensor, real: Tensor, trace: Trace) -> None:
        around, count = gathered(points, near), real.sum(2, keepdim=True).clamp(min=1)
        lengths = (around - points[:, :, None]).square().mean(-1)
        # Ollivier's curvature, with the transport cost of two neighbourhoods taken between their centres.
        centres = (points + (around * real[..., None]).sum(2)) / (1 + real.sum(2, keepdim=True))
        moved = (gathered(centres, near) - centres[:, :, None]).square().mean(-1)
        curvature = 1 - ((moved + _SHORTEST) / (lengths + _SHORTEST)).sqrt()
        for name, values in (("sheaf", lengths), ("curvature", curvature**2), ("mean curvature", curvature)):
            trace.note(name, (values * real).sum(2, keepdim=True) / count)
        trace.note("adjunction", (points @ self.coordinates.weight - given).square())


def squared_distances(points: Tensor) -> Tensor:
    """[B, T, T], less a constant in each row."""
    return torch.baddbmm(points.square().sum(-1)[:, None], points, points.mT, alpha=-2)


def gathered(values: Tensor, near: Tensor) -> Tensor:
    """[B, T, k, C] from [B, T, C] values and [B, T, k] positions."""
    starts = torch.arange(near.shape[0], device=near.device)[:, None, None] * values.shape[1]
    return values.flatten(0, 1).index_select(0, (near + starts).flatten()).view(*near.shape, values.shape[-1])


def _by_vertex(layer: nn.Linear, points: Tensor, vertices: int) -> list[Tensor]:
    """A linear map of joined vertices is a sum of one map a vertex, which can run once a token."""
    weights = layer.weight.chunk(vertices, dim=1)
    return [nn.functional.linear(points, w, None if index else layer.bias) for index, w in enumerate(weights)]


def _pooled(layer: nn.Linear, simplices: Tensor, real: Tensor) -> Tensor:
    """The mean of `layer` over the real simplices, which is `layer` of their mean."""
    shares = real.to(simplices.dtype) / real.sum(2, keepdim=True).clamp(min=1)
    pooled: Tensor = layer((simplices * shares[..., None]).sum(2)) * real.any(2, keepdim=True)
    return pooled
