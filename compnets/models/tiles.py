"""C-Former's tile: a centre, an inner ring of six nodes and an outer ring of six, with 24 edges."""

from typing import Literal

import torch
from torch import Tensor

from compnets import algebra  # Hodge loads SciPy's sparse solvers, which no other model needs

CENTRE, INNER, OUTER = slice(0, 1), slice(1, 7), slice(7, 13)
EDGES = [
    pair
    for i in range(6)
    for pair in ((0, 1 + i), (1 + i, 1 + (i + 1) % 6), (1 + i, 7 + i), (7 + i, 7 + (i + 1) % 6))
]

# paper: gradient, cycle, and the edges that touch the outer ring. orthogonal: ranks 7, 12 and 5.
# random: a control with the paper's ranks in a basis that knows nothing of the graph.
Split = Literal["paper", "orthogonal", "random"]


def incidence() -> Tensor:
    """[24, 13]: +1 at each edge's head and -1 at its tail."""
    ends = torch.nn.functional.one_hot(torch.tensor(EDGES), 13).float()
    return ends[:, 1] - ends[:, 0]


def projectors(split: Split) -> list[Tensor]:
    """The [24, 24] matrices of the three channels, in float64."""
    parts = algebra.Hodge(EDGES, boundary=range(7, 13)).projectors()
    if split == "orthogonal":
        return [parts["interior"], parts["cycle"], parts["boundary"]]
    matrices = [parts["gradient"], parts["cycle"], incidence()[:, OUTER].any(1).double().diag()]
    if split == "paper":
        return matrices
    turn = torch.linalg.qr(torch.randn(24, 24, dtype=torch.float64)).Q
    return [turn @ matrix @ turn.T for matrix in matrices]


def basis_of(projector: Tensor) -> Tensor:
    """Orthonormal columns that span its image. They differ between builds of LAPACK, so models store them."""
    values, vectors = torch.linalg.eigh(projector)
    columns: Tensor = vectors[:, values > 0.5]
    return columns
