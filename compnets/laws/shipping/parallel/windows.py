"""Which part of one of the single model's tensors a rank's tensor stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from compnets.laws.shipping.parallel.plan import Share


@dataclass(frozen=True)
class Window:
    slices: tuple[slice, ...]
    mesh_dims: tuple[int, ...] = ()  # along which the input was dealt out, and this tensor with it


def window_of(
    local: Sequence[int], whole: Sequence[int], shares: Mapping[int, Share], places: Sequence[tuple[int, int]]
) -> Window | None:
    """None if the shapes do not fit.

    `shares` are the rank's part of the input, by the tensor's dimensions. In any other dimension a smaller
    size is a shard of the plan's own making, such as a part of the vocabulary. `places` are the rank's
    coordinate and the number of ranks, for each dimension of the mesh.
    """
    if len(local) != len(whole):
        return None
    slices, mesh_dims = list[slice](), list[int]()
    for dim, (size, full) in enumerate(zip(local, whole, strict=True)):
        spans = [(0, full)]
        if size != full and dim in shares:
            share = shares[dim]
            spans = [(share.start * full // share.size, share.stop * full // share.size)]
            mesh_dims += share.mesh_dims
        elif size != full:
            spans = [_chunk(full, place, count) for place, count in reversed(places)]
        fitting = [slice(start, stop) for start, stop in spans if stop - start == size]
        if not fitting:
            return None
        slices.append(fitting[0])
    return Window(tuple(slices), tuple(mesh_dims))


def _chunk(size: int, place: int, count: int) -> tuple[int, int]:
    """As `torch.chunk` and DTensor cut it."""
    step = -(-size // count)
    return min(place * step, size), min((place + 1) * step, size)
