"""From the ways in which people hold a graph to numbered nodes and oriented edges."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from compnets._support.errors import CompnetsError

Indices = NDArray[np.intp]

MOST_TRIANGLES = 5_000_000


class Graph(NamedTuple):
    nodes: Sequence[Hashable]
    ends: Indices  # [edges, 2]: the tail and the head
    weights: NDArray[np.float64]

    def indices(self, names: Iterable[Hashable]) -> Indices:
        index = {node: number for number, node in enumerate(self.nodes)}
        try:
            return np.array([index[name] for name in names], dtype=np.intp)
        except KeyError as error:
            raise CompnetsError(f"the graph has no node {error.args[0]!r}") from None

    def incidence(self) -> Any:
        """[edges, nodes]: it takes a potential to its rise along each edge."""
        count = len(self.ends)
        entries = np.tile([-1.0, 1.0], count), (np.arange(count).repeat(2), self.ends.ravel())
        return sparse.csr_array(entries, shape=(count, len(self.nodes)))

    def circulation(self, triangles: Indices) -> Any:
        """[edges, triangles]: a unit flow round each. Of parallel edges, a triangle uses the first."""
        sides = np.stack([triangles, np.roll(triangles, -1, axis=1)], axis=-1).reshape(-1, 2)
        keys, first = np.unique(self._keys(self.ends), return_index=True)
        found = np.searchsorted(keys, self._keys(sides)).clip(max=len(keys) - 1)
        if (missing := (keys[found] != self._keys(sides)) | (sides[:, 0] == sides[:, 1])).any():
            tail, head = (self.nodes[end] for end in sides[missing.argmax()])
            raise CompnetsError(
                f"a triangle has the side {tail!r} to {head!r}, which is no edge between two nodes"
            )
        signs = np.where(self.ends[first[found], 0] == sides[:, 0], 1.0, -1.0)
        entries = signs, (first[found], np.arange(len(triangles)).repeat(3))
        return sparse.csr_array(entries, shape=(len(self.ends), len(triangles)))

    def all_triangles(self) -> Indices:
        later: dict[int, set[int]] = {}
        for tail, head in np.sort(self.ends, axis=1).tolist():
            later.setdefault(tail, set()).update({head} - {tail})
        found: list[tuple[int, int, int]] = []
        for first, seconds in later.items():
            found += [(first, b, c) for b in seconds if b in later for c in seconds & later[b]]
            if len(found) > MOST_TRIANGLES:
                raise CompnetsError(f"the graph has more triangles than the limit of {MOST_TRIANGLES:,}")
        return np.array(found, dtype=np.intp).reshape(-1, 3)

    def _keys(self, pairs: Indices) -> Indices:
        return np.asarray(pairs.min(1) * len(self.nodes) + pairs.max(1))


def as_graph(source: Any, weights: Any) -> Graph:
    """Weights are never taken unasked: an attribute or an entry is as often the flow itself."""
    if sparse.issparse(source):
        nodes, ends = _from_adjacency(source)
    elif hasattr(source, "adjacency") and hasattr(source, "nodes"):  # networkx
        nodes, ends = _from_pairs(source.edges(), source.nodes)
        if isinstance(weights, str):
            weights = [weight for *_, weight in source.edges(data=weights, default=np.nan)]
    else:
        nodes, ends = _from_pairs(source.cpu().numpy() if hasattr(source, "cpu") else source, ())
    if not len(ends):
        raise CompnetsError("the graph has no edges")
    if isinstance(weights, str):
        raise CompnetsError("only a networkx graph has named weights; give one number for each edge")
    values = np.ones(len(ends)) if weights is None else np.asarray(weights, dtype=float)
    if values.shape != (len(ends),) or not (np.isfinite(values) & (values > 0)).all():
        raise CompnetsError(f"weights must be {len(ends):,} finite numbers above 0, one for each edge")
    return Graph(nodes, ends, values)


def _from_adjacency(matrix: Any) -> tuple[Sequence[Hashable], Indices]:
    if matrix.shape[0] != matrix.shape[1]:
        raise CompnetsError(f"an adjacency matrix is square, not {matrix.shape[0]} by {matrix.shape[1]}")
    rows: Any = sparse.csr_array(matrix, dtype=float, copy=True)
    rows.sum_duplicates()
    ends = np.stack(rows.nonzero(), axis=1).astype(np.intp)
    undirected = not (rows != rows.T).nnz or not (rows != -rows.T).nnz
    return range(matrix.shape[0]), ends[ends[:, 0] <= ends[:, 1]] if undirected else ends


def _from_pairs(pairs: Any, known: Iterable[Hashable]) -> tuple[Sequence[Hashable], Indices]:
    """Whole numbers are put in order. Other names keep the order in which they appear."""
    if isinstance(pairs, np.ndarray) and pairs.dtype.kind in "iu" and pairs.shape[1:] == (2,):
        names, numbers = np.unique(pairs, return_inverse=True)
        return names.tolist(), numbers.reshape(-1, 2)
    index = {node: number for number, node in enumerate(known)}
    listed = bool(index)
    try:
        pairs = pairs.tolist() if isinstance(pairs, np.ndarray) else list(pairs)
        ends = [[index.setdefault(u, len(index)), index.setdefault(v, len(index))] for u, v in pairs]
    except (TypeError, ValueError) as error:
        raise CompnetsError(
            "a graph is a networkx graph, a sparse adjacency matrix, or a list of (tail, head) pairs"
        ) from error
    if index and not listed and all(type(node) is int and abs(node) < 2**63 for node in index):
        return _from_pairs(np.array(pairs), ())
    return list(index), np.array(ends, dtype=np.intp).reshape(-1, 2)
