"""Distances between curves, and the loss of a loop decoder on a batch of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Distance = Callable[[Tensor, Tensor], Tensor]


def chamfer(first: Tensor, second: Tensor) -> Tensor:
    """The mean squared distance to the other [..., points, dim] cloud's nearest point, averaged both ways.

    >>> float(chamfer(torch.eye(2), torch.eye(2).flip(0)))
    0.0
    """
    # The search needs no gradient. Centring keeps it accurate far from the origin.
    with torch.no_grad():
        centre = second.mean(-2, keepdim=True)
        gaps = torch.cdist(first - centre, second - centre)
        forwards, backwards = gaps.min(-1).indices, gaps.min(-2).indices
    there = ordered_error(first, torch.take_along_dim(second, forwards.unsqueeze(-1), dim=-2))
    back = ordered_error(second, torch.take_along_dim(first, backwards.unsqueeze(-1), dim=-2))
    return (there + back) / 2


def ordered_error(first: Tensor, second: Tensor) -> Tensor:
    """The mean squared distance between points of the same index. Unlike Chamfer's, it sees direction.

    >>> float(ordered_error(torch.eye(2), torch.eye(2).flip(0)))
    2.0
    """
    return (first - second).square().sum(-1).mean(-1)


def curve_loss(
    decode: Callable[[Tensor], Tensor],
    words: Sequence[tuple[int, ...]],
    curves: Sequence[Tensor],
    distance: Distance,
) -> Tensor:
    """The mean distance from each word's loop to its curve. Each distinct word is decoded once.

    >>> decode = lambda tokens: tokens[..., None].float()
    >>> float(curve_loss(decode, [(1, 2)], [torch.tensor([[1.0], [4.0]])], ordered_error))
    2.0
    """
    by_length: dict[int, dict[tuple[int, ...], int]] = defaultdict(dict)
    by_shape: dict[tuple[int, int], list[tuple[int, Tensor]]] = defaultdict(list)
    for word, curve in zip(words, curves, strict=True):
        distinct = by_length[len(word)]
        by_shape[len(word), len(curve)].append((distinct.setdefault(word, len(distinct)), curve))
    device = curves[0].device
    loops = {length: decode(torch.tensor(list(each), device=device)) for length, each in by_length.items()}
    sums = [
        distance(loops[length][[row for row, _ in pairs]], torch.stack([curve for _, curve in pairs])).sum()
        for (length, _), pairs in by_shape.items()
    ]
    return torch.stack(sums).sum() / len(curves)
