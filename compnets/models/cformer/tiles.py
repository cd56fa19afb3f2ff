"""C-Former's tile: a centre, an inner ring of six nodes and an outer ring of six, with 24 edges."""

from typing import Literal

import torch
from torch import Tensor

from compnets import algebra  # Hodge loads SciPy's sparse solvers, which no other model needs

RING = 6  # nodes in each ring, and so tokens on a tile
ORBITS = [1, RING, RING]  # of the tile's symmetry group, D6: the centre, the inner ring, the outer ring
NODES = sum(ORBITS)
CENTRE, INNER, OUTER = slice(0, 1), slice(1, 1 + RING), slice(1 + RING, NODES)

# paper: gradient, cycle, and the edges that touch the outer ring. orthogonal: ranks 7, 12 and 5.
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


def incidence() -> Tensor:
    """[edges, nodes]: +1 at each edge's head and -1 at its tail."""
    ends = torch.nn.functional.one_hot(torch.tensor(EDGES), NODES).float()
    return ends[:, 1] - ends[:, 0]


def projectors(split: Split) -> list[Tensor]:
    """The [edges, edges] matrices of the three channels, in float64."""
    if split == "none":
        return [torch.eye(len(EDGES), dtype=torch.float64) for _ in range(3)]
    parts = algebra.Hodge(EDGES, boundary=range(NODES)[OUTER]).projectors()
    if split == "orthogonal":
        return [parts["interior"], parts["cycle"], parts["boundary"]]
    touches_outer_ring = incidence()[:, OUTER].any(1)
    matrices = [parts["gradient"], parts["cycle"], touches_outer_ring.double().diag()]
    if split == "paper":
        return matrices
    turn = torch.linalg.qr(torch.randn(len(EDGES), len(EDGES), dtype=torch.float64)).Q
    return [turn @ matrix @ turn.T for matrix in matrices]


def basis_of(projector: Tensor) -> Tensor:
    """Orthonormal columns that span its image. They differ between builds of LAPACK, so models store them."""
    values, vectors = torch.linalg.eigh(projector)
    columns: Tensor = vectors[:, values > 0.5]  # a projector's eigenvalues are 0 and 1
    return columns
