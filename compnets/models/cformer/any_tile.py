"""C-Former's layer on a tile of your choice, from hidden states to hidden states."""

from collections.abc import Hashable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from compnets import algebra
from compnets._support.errors import CompnetsError, require_count, unknown
from compnets.models.cformer.layer import CHANNELS, Channels, Exchange, mlp
from compnets.models.cformer.tiles import DOUBLE_RING, Tile
from compnets.models.masks import blanked, real_positions

_SPLITS = ("paper", "orthogonal")


class CFormerLayer(Channels):
    """Maps [B, T, width] states to the same states, plus what v3's three channels bring to each.

    `tile` is a graph with a cycle, in any form that `compnets.algebra.Hodge` takes, and `boundary` names some
    of its nodes. The default is C-Former's own, of 13 nodes. Positions fill the tile's `nodes` in order, and
    then a next tile, whose boundary is linked to the last one's. So the layer is not causal, and a position
    reads its own tile and the two beside it. The "orthogonal" `split` has channels that do not overlap, and
    it treats alike any nodes that a symmetry of the tile and its boundary exchanges.

    >>> square = [(0, 1), (1, 2), (2, 3), (3, 0), (0, 2)]
    >>> layer = CFormerLayer(16, square, boundary=[1, 3])
    >>> layer(torch.randn(2, 10, 16), mask=torch.arange(10) < torch.tensor([[10], [7]])).shape
    torch.Size([2, 10, 16])
    """

    boundary_nodes: Tensor

    def __init__(
        self,
        width: int,
        tile: Any = None,
        *,
        boundary: Iterable[Hashable] | None = None,
        split: Literal["paper", "orthogonal"] = "paper",
    ) -> None:
        require_count("width", width, 4, 2**20)
        if split not in _SPLITS:
            raise unknown("split", split, _SPLITS)
        if tile is None:
            tile, boundary = DOUBLE_RING.edges, DOUBLE_RING.boundary if boundary is None else boundary
        hodge = algebra.Hodge(tile)
        outer = hodge._graph.indices(dict.fromkeys(() if boundary is None else boundary)).tolist()
        if not outer:
            raise CompnetsError("give boundary=, the nodes by which a tile meets the next")
        if not hodge.betti[1]:
            raise CompnetsError("this tile has no cycle, so its cycle channel would be dead")
        edges = [(tail, head) for tail, head in hodge._graph.ends.tolist()]
        super().__init__(Tile(len(hodge.nodes), edges, outer), width, width // 2, "v3", split)
        self.nodes = list(hodge.nodes)
        self.register_buffer("boundary_nodes", torch.tensor(outer))
        self.merge = mlp(len(CHANNELS) * (width // 2), 2 * width, width)
        self.exchange = Exchange(width, symmetric=split == "orthogonal")

    def forward(self, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` [B, T] is False at padding, which counts as zero and is returned as it came.

        A position decides its node, so put the padding last.
        """
        real, count = real_positions(hidden, mask), len(self.nodes)
        padded = nn.functional.pad(blanked(hidden, real), (0, 0, 0, -hidden.shape[1] % count))
        nodes = padded.unflatten(1, (-1, count)).permute(2, 0, 1, 3)  # [nodes, B, tiles, width]
        force = self.merge(self.messages(nodes))
        heard = self.exchange(nodes.index_select(0, self.boundary_nodes), nodes.new_ones(()))
        force = force.index_add(0, self.boundary_nodes, heard.to(force.dtype))
        return hidden + blanked(force.permute(1, 2, 0, 3).flatten(1, 2)[:, : hidden.shape[1]], real)
