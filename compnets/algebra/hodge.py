"""The Hodge decomposition of flows on a graph."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csgraph, diags_array

from compnets._support.errors import CompnetsError
from compnets.algebra.graphs import as_graph
from compnets.algebra.laplacians import Floats, LeastSquares

MOST_DENSE_EDGES = 5000

Map = Callable[[Floats], Floats]


class Hodge:
    """Splits flows on one graph into parts that are orthogonal under the sum of weight * f * g.

    `graph` is a networkx graph, a sparse adjacency matrix, or (tail, head) pairs. A flow has one number for
    each of `edges` on its last axis, as an array or a tensor. The first flow pays for the factorisation.

    >>> Hodge([(0, 1), (1, 2), (2, 0)]).split([3, 0, 0])["cycle"].round(9).tolist()
    [1.0, 1.0, 1.0]
    """

    def __init__(
        self,
        graph: Any,
        *,
        weights: Any = None,
        triangles: Iterable[Sequence[Hashable]] | Literal["all"] | None = None,
        boundary: Iterable[Hashable] | None = None,
    ) -> None:
        self._graph = as_graph(graph, weights)
        self.nodes = self._graph.nodes
        self._incidence = self._graph.incidence()
        self._pieces = csgraph.connected_components(self._incidence.T @ self._incidence, directed=False)[1]
        self._fits: dict[str, LeastSquares] = {}
        self._free = self._unpinned(np.zeros(0, np.intp))
        self._add("gradient", self._incidence[:, self._free])
        if triangles is not None:
            # Divided by the weights, a round of a triangle is orthogonal to every gradient.
            rounds = self._graph.circulation(self._triangles(triangles))
            self._add("curl", diags_array(1 / self._graph.weights) @ rounds, independent=False)
        if boundary is not None:
            self._add("interior", self._incidence[:, self._unpinned(self._graph.indices(boundary))])

    @cached_property
    def edges(self) -> list[tuple[Hashable, Hashable]]:
        return [(self.nodes[tail], self.nodes[head]) for tail, head in self._graph.ends.tolist()]

    @property
    def betti(self) -> tuple[int, int]:
        """The graph's number of connected pieces, and of independent cycles."""
        pieces = int(self._pieces.max()) + 1
        return pieces, len(self._graph.ends) - len(self.nodes) + pieces

    def split(self, flow: Any) -> dict[str, Any]:
        """`gradient` + `cycle` = flow; `curl` + `harmonic` = cycle; `interior` + `boundary` = gradient."""
        flow = self._checked(flow)
        parts = {"gradient": self._projected("gradient", flow)}
        parts["cycle"] = flow - parts["gradient"]
        for whole, part, rest in (("cycle", "curl", "harmonic"), ("gradient", "interior", "boundary")):
            if part in self._fits:
                parts[part] = self._projected(part, flow)
                parts[rest] = parts[whole] - parts[part]
        return parts

    def potential(self, flow: Any) -> Any:
        """Values at `nodes` that rise along each edge by its gradient part. Each piece has mean zero."""
        fit, sizes = self._fits["gradient"], np.bincount(self._pieces)

        def centred(values: Floats) -> Floats:
            means = np.stack([np.bincount(self._pieces, column) / sizes for column in values.T], axis=1)
            return np.asarray(values - means[self._pieces])

        def forwards(flows: Floats) -> Floats:
            values = np.zeros((len(self.nodes), flows.shape[1]))
            values[self._free] = fit(flows)
            return centred(values)

        return _applied(
            forwards, lambda values: fit.adjoint(centred(values)[self._free]), self._checked(flow)
        )

    def energy(self, flow: Any) -> dict[str, Any]:
        """Each part's share of the flow's energy."""
        flow = self._checked(flow)
        weights = (
            torch.from_numpy(self._graph.weights).to(flow) if torch.is_tensor(flow) else self._graph.weights
        )
        if not (largest := abs(flow).max()):
            raise CompnetsError("the flow is zero on every edge, so it has no energy to share out")
        flow = flow / largest
        total = (weights * flow**2).sum(-1)
        return {name: (weights * part**2).sum(-1) / total for name, part in self.split(flow).items()}

    def projectors(self) -> dict[str, torch.Tensor]:
        """For a small graph, each part as a float64 matrix P, with part = P @ flow."""
        if (count := len(self._graph.ends)) > MOST_DENSE_EDGES:
            raise CompnetsError(
                f"dense projectors take up to {MOST_DENSE_EDGES:,} edges, not {count:,}; use split"
            )
        return {name: torch.from_numpy(part.T.copy()) for name, part in self.split(np.eye(count)).items()}

    def _add(self, name: str, operator: Any, *, independent: bool = True) -> None:
        self._fits[name] = LeastSquares(operator, self._graph.weights, independent=independent)

    def _unpinned(self, pinned: NDArray[np.intp]) -> NDArray[np.intp]:
        """The nodes whose potential is free, once each piece has at least one held at zero."""
        free = np.ones(len(self.nodes), dtype=bool)
        free[pinned] = False
        firsts = np.unique(self._pieces, return_index=True)[1]
        free[np.delete(firsts, self._pieces[pinned])] = False
        return np.flatnonzero(free)

    def _triangles(self, triangles: Iterable[Sequence[Hashable]] | str) -> NDArray[np.intp]:
        if isinstance(triangles, str) and triangles == "all":
            return self._graph.all_triangles()
        listed = list(triangles)
        if any(isinstance(each, str) or len(each) != 3 for each in listed):
            raise CompnetsError('triangles is "all", or a list of triples of nodes')
        return self._graph.indices(node for each in listed for node in each).reshape(-1, 3)

    def _projected(self, name: str, flow: Any) -> Any:
        fit, weights = self._fits[name], self._graph.weights[:, None]

        def forwards(flows: Floats) -> Floats:
            return np.asarray(fit.operator @ fit(flows))

        return _applied(forwards, lambda flows: weights * forwards(flows / weights), flow)

    def _checked(self, flow: Any) -> Any:
        if torch.is_tensor(flow):
            flow = flow if flow.is_floating_point() else flow.double()
        else:
            flow = np.asarray(flow, dtype=float)
        if tuple(flow.shape[-1:]) != (len(self._graph.ends),):
            raise CompnetsError(
                f"a flow has {len(self._graph.ends):,} numbers on its last axis, one for each edge, "
                f"but this one has shape {list(flow.shape)}"
            )
        if not (abs(flow) < np.inf).all():
            raise CompnetsError("the flow holds NaN or infinity")
        return flow


def _applied(forwards: Map, adjoint: Map, values: Any) -> Any:
    if torch.is_tensor(values):
        return _Linear.apply(values, forwards, adjoint)
    result = forwards(values.reshape(-1, values.shape[-1]).T).T
    return result.reshape(*values.shape[:-1], result.shape[-1])


class _Linear(torch.autograd.Function):
    """A linear map that SciPy computes, in float64 on the CPU."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, forwards: Map, adjoint: Map) -> torch.Tensor:
        ctx.maps = adjoint, forwards
        return torch.from_numpy(_applied(forwards, adjoint, values.detach().cpu().double().numpy())).to(
            values
        )

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, None, None]:
        return _Linear.apply(gradients[0], *ctx.maps), None, None
