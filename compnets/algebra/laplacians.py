"""Least squares on a graph: one factorisation where its separators are small, else conjugate gradients."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csgraph, linalg

Floats = NDArray[np.float64]

_ACCURACY = 1e-13  # a few hundred roundings of float64, which conjugate gradients can still reach
_SOLVED = _ACCURACY / 100  # a residual that is all rounding, so that refining would gain nothing
_ITERATIONS = 3000  # of conjugate gradients, after which a factorisation is the cheaper way
_RIDGE = 1e-11  # far enough above rounding to keep pivots regular, and small enough to be refined away
_REFINEMENTS = 8  # each multiplies the ridge's error by about its own size
_SMALL = 3000  # unknowns, up to which even dense factors are cheap
_TREE_ENTRIES = 3  # in each row of a forest's Laplacian, on average
_WIDEST_FRONT, _PLANAR_FRONT = 1000, 5  # a planar graph's fronts are a few times the root of its size


class LeastSquares:
    """Finds the x for which `operator @ x` is nearest to a flow, in the norm that `weights` give.

    Unless the columns are `independent`, a small ridge makes the system regular and refinement undoes it.
    """

    def __init__(self, operator: Any, weights: Floats, *, independent: bool) -> None:
        self.operator = sparse.csr_array(operator)
        self._adjoint = sparse.csr_array(self.operator.T * weights)
        self._normal = sparse.csc_array(self._adjoint @ self.operator)
        self._ridge = 0.0 if independent else _RIDGE
        self._iterates = _fills_in(self._normal)

    def __call__(self, flows: Floats) -> Floats:
        """[edges, K] flows to [columns, K]."""
        return self.solve(self._adjoint @ flows)

    def adjoint(self, values: Floats) -> Floats:
        return np.asarray(self._adjoint.T @ self.solve(values))

    def solve(self, right: Floats) -> Floats:
        if not right.size:
            return np.zeros_like(right)
        if self._iterates and (solution := self._conjugate_gradients(right)) is not None:
            return solution
        solution = self._factors.solve(right)
        for _ in range(_REFINEMENTS if self._ridge else 1):
            residual = right - self._normal @ solution
            if (np.abs(residual).max(0) <= _SOLVED * self._size * np.abs(solution).max(0)).all():
                break
            solution += self._factors.solve(residual)
        return np.asarray(solution)

    @cached_property
    def _size(self) -> float:
        return float(self._normal.diagonal().max())

    @cached_property
    def _factors(self) -> Any:
        regular = self._normal + sparse.diags_array(self._ridge * self._normal.diagonal())
        options = {"SymmetricMode": True}
        return linalg.splu(sparse.csc_array(regular), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options)

    def _conjugate_gradients(self, right: Floats) -> Floats | None:
        jacobi, columns = sparse.diags_array(1 / self._normal.diagonal()), []
        for column in right.T:
            solution, failed = linalg.cg(self._normal, column, rtol=_ACCURACY, maxiter=_ITERATIONS, M=jacobi)
            if failed:
                self._iterates = False
                return None
            columns.append(solution)
        return np.stack(columns, axis=1)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_factors"}  # cannot be copied


def _fills_in(matrix: Any) -> bool:
    """Whether a breadth-first front is far wider than a planar graph's, so that factors would be dense."""
    size = matrix.shape[0]
    if size < _SMALL or matrix.nnz < _TREE_ENTRIES * size + _SMALL:  # small, or nearly a forest
        return False
    links = abs(matrix).T
    _, parts = csgraph.connected_components(links, directed=False)
    start = int((parts == np.bincount(parts).argmax()).argmax())
    depths = csgraph.dijkstra(links, indices=[start], unweighted=True)[0]
    fronts = np.bincount(depths[np.isfinite(depths)].astype(int))
    return bool(fronts.max() > max(_WIDEST_FRONT, _PLANAR_FRONT * math.sqrt(size)))
