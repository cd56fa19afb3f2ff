"""Tiles. C-Former's own is a centre, an inner ring of six nodes and an outer ring of six, with 24 edges."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from compnets import algebra  # Hodge loads SciPy's sparse solvers, which no other model needs

RING = 6  # nodes in each ring, and so tokens on a tile
ORBITS = [1, RING, RING]  # of the tile's symmetry group, D6: the centre, the inner ring, the outer ring
NODES = sum(ORBITS)
CENTRE, INNER, OUTER = slice(0, 1), slice(1, 1 + RING), slice(1 + RING, NODES)

# paper: gradient, cycle, and the edges that touch the boundary. orthogonal: ranks 7, 12 and 5.
# Two controls. random: the paper's ranks in a basis that knows nothing of the graph. none: no projection.
Split = Literal["paper", "orthogonal", "random", "none"]


def _edges() -> list[tuple[int, int]]:
    edges = []
    for place in range(RING):
        inner, next_inner = 1 + place, 1 + (place + 1) % RING
        outer, next_outer = inner + RING, next_inner + RING
        edges += [(0, inner), (inner, next_inner), (inner, outer), (outer, next_outer)]
    return edges


EDGES = _edges()


class Tile(NamedTuple):
    """A graph on the nodes 0 to `nodes` - 1."""

    nodes: int
    edges: Sequence[tuple[int, int]]
    boundary: Sequence[int]

    def incidence(self) -> Tensor:
        """[edges, nodes]: +1 at each edge's head and -1 at its tail."""
        ends = torch.nn.functional.one_hot(torch.tensor(self.edges), self.nodes).float()
        return ends[:, 1] - ends[:, 0]

    def projectors(self, split: Split) -> list[Tensor]:
        """The [edges, edges] matrices of the three channels, in float64."""
        count = len(self.edges)
        if split == "none":
            return [torch.eye(count, dtype=torch.float64) for _ in range(3)]
        on_edges = {node for edge in self.edges for node in edge}
        parts = algebra.Hodge(self.edges, boundary=on_edges.intersection(self.boundary)).projectors()
        if split == "orthogonal":
            return [parts["interior"], parts["cycle"], parts["boundary"]]
        touches_boundary = self.incidence()[:, list(self.boundary)].any(1)
        matrices = [parts["gradient"], parts["cycle"], touches_boundary.double().diag()]
        if split == "paper":
            return matrices
        turn = torch.linalg.qr(torch.randn(count, count, dtype=torch.float64)).Q
        return [turn @ matrix @ turn.T for matrix in matrices]


DOUBLE_RING = Tile(NODES, EDGES, range(NODES)[OUTER])


def basis_of(projector: Tensor) -> Tensor:
    """Orthonormal columns that span its image. They differ between builds of LAPACK, so models store them."""
    values, vectors = torch.linalg.eigh(projector)
    columns: Tensor = vectors[:, values > 0.5]  # a projector's eigenvalues are 0 and 1
    return columns
