"""Inputs whose values index an axis, as an edge list's do."""

from dataclasses import dataclass

import torch
from torch import Tensor

from compnets.subjects.axes import BATCH
from compnets.subjects.domains import Domain, Drawing, Leaf


@dataclass(frozen=True)
class Indices(Domain):
    """Entries that point into an axis. Each stays within one graph of a batch."""

    groups: str | None = None  # the batch vector of that axis

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        target, shape = str(leaf.axes.indexes), leaf.shape(drawing.sizes)
        if target not in leaf.axes or not self.groups:
            return drawing.integers(0, drawing.sizes[target], shape)
        own = leaf.axes.spread(torch.arange(drawing.sizes[target]), [target])[0].expand(shape)
        return _in_same_graph(own, drawing.made[self.groups], drawing)


@dataclass(frozen=True)
class Edges(Indices):
    """An edge list, in one leaf or several, with the habits of the example's."""

    ends: tuple[str, ...] = ()  # all the leaves that hold ends of these edges
    width: int = 2  # ends an edge
    loops: bool = False
    undirected: bool = False

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        axis = edge_axis(leaf)
        key = f"the ends along {axis}"
        if key not in drawing.made:
            drawing.made[key] = self._draw_ends(drawing.sizes[str(leaf.axes.indexes)], axis, drawing)
            drawing.sizes[axis] = drawing.made[key].shape[1]  # repeats and loops have been dropped
        ends = drawing.made[key].chunk(len(self.ends))[self.ends.index(leaf.name)]
        dim, shape = leaf.axes.names.index(axis), leaf.shape(drawing.sizes)
        return ends.reshape(*shape[:dim], *shape[dim + 1 :], shape[dim]).movedim(-1, dim)

    def _draw_ends(self, nodes: int, axis: str, drawing: Drawing) -> Tensor:
        """[width, edges]"""
        count = drawing.sizes[axis]
        graph_of = drawing.made[self.groups] if self.groups else torch.zeros(nodes, dtype=torch.long)
        first = drawing.integers(0, nodes, (2 * count,))  # twice as many, since some are dropped
        rest = _in_same_graph(first.expand(self.width - 1, -1), graph_of, drawing)
        edges = [tuple(edge) for edge in torch.cat([first[None], rest]).T.tolist()]
        edges = [edge for edge in edges if self.loops or len(set(edge)) == self.width]
        if self.undirected:
            pairs = list(dict.fromkeys(tuple(sorted(edge)) for edge in edges))[: (count + 1) // 2]
            edges = [edge for pair in pairs for edge in (pair, pair[::-1])]
            count = len(edges)
        kept = sorted(list(dict.fromkeys(edges))[:count])
        return torch.tensor(kept, dtype=torch.long).reshape(-1, self.width).T


def edge_axis(leaf: Leaf) -> str:
    """The one axis along which a leaf lists edges, or "" if it is no plain edge list."""
    named = leaf.axes.named
    plain = len(named) == 1 and named[0] not in (BATCH, leaf.axes.indexes)
    return named[0] if plain and leaf.axes.indexes else ""


def ends_of(leaves: list[Leaf], values: dict[str, Tensor]) -> Tensor:
    """[width, edges], from the leaves of one edge list."""
    parts = [values[leaf.name].movedim(leaf.axes.names.index(edge_axis(leaf)), -1) for leaf in leaves]
    return torch.cat([part[None].flatten(0, -2) for part in parts]).long()


def is_undirected(ends: Tensor) -> bool:
    edges = set(map(tuple, ends.T.tolist()))
    return len(ends) == 2 and all(edge[::-1] in edges for edge in edges)


def _in_same_graph(nodes: Tensor, graph_of: Tensor, drawing: Drawing) -> Tensor:
    """For each of `nodes`, a random node of its graph."""
    graph_of = graph_of.long()
    counts = torch.bincount(graph_of)
    starts = counts.cumsum(0) - counts
    graphs = graph_of[nodes]
    return starts[graphs] + (drawing.uniform(tuple(nodes.shape)) * counts[graphs]).long()
