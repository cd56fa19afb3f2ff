"""Examples as pytrees of tensors, with an example a row."""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from compnets._support.errors import CompnetsError
from compnets._support.randomness import derive, seeded

Batch = tuple[Any, Any]  # inputs and targets


class Batches:
    """What `fit` is given: `batch(step)` is a batch, alike in every arm of a seed.

    `batch.data` is the whole `(inputs, targets)` to train on, or None if examples are drawn afresh.
    """

    def __init__(self, data: Batch | Callable[[int], Batch], count: int, seed: int) -> None:
        """`data` is all the examples, to be taken `count` at a time, or a function of the step."""
        self.data = None if callable(data) else as_batch(data, "train")
        self._source, self._count, self._seed = data, count, seed
        self._drawn, self._seeded_by_caller = 0, False
        self._order: tuple[int, Tensor] | None = None  # an epoch, and its order of the rows

    def __call__(self, step: int) -> Batch:
        if callable(self._source) and self._seeded_by_caller:
            return as_batch(self._source(step), "train")
        if callable(self._source):
            # Dropout draws from the same stream, and an arm without it would get other data.
            self._drawn += 1
            with seeded(derive(self._seed, "own loop", self._drawn)):
                return as_batch(self._source(step), "train")
        epoch, index = divmod(step, max(size(self.data) // self._count, 1))
        if self._order is None or self._order[0] != epoch:
            stream = torch.Generator().manual_seed(derive(self._seed, "order", epoch))
            self._order = epoch, torch.randperm(size(self.data), generator=stream)
        return as_batch(rows(self.data, self._order[1][index * self._count :][: self._count]), "train")

    @contextmanager
    def seeded_by_caller(self) -> Iterator[None]:
        """For a loop that seeds the streams before each batch itself, as `train` does."""
        self._seeded_by_caller = True
        try:
            yield
        finally:
            self._seeded_by_caller = False


def tensors(data: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(data) if isinstance(leaf, Tensor)]


def size(data: Any) -> int:
    return next(len(tensor) for tensor in tensors(data) if tensor.ndim)


def is_divisible(data: Any) -> bool:
    """Whether the tensors all have a row an example. A batch of graphs, with its list of edges, has not."""
    return len({len(tensor) for tensor in tensors(data) if tensor.ndim}) == 1


def rows(data: Any, index: Tensor) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[index] if tensor.ndim else tensor, data)


def split(data: Any, count: int) -> list[Any]:
    """Batches of `count` rows, or the whole if it cannot be divided."""
    if not is_divisible(data):
        return [data]
    return [rows(data, part) for part in torch.arange(size(data)).split(count)]


def joined(outputs: list[Any]) -> Any:
    """The outputs for several batches as one. A single number, such as a loss, is averaged."""

    def join(*parts: Any) -> Any:
        if not isinstance(parts[0], Tensor):
            return parts[0]
        return torch.cat(parts) if parts[0].ndim else torch.stack(parts).float().mean()

    return tree_map(join, *outputs)


def to_device(data: Any, device: torch.device) -> Any:
    # A copy to a card need not be waited for. One from a card must be.
    return tree_map_only(Tensor, lambda t: t.to(device, non_blocking=device.type == "cuda"), data)


def checksum(data: Any, start: int = 0) -> int:
    for tensor in tensors(data):
        if tensor.layout == torch.strided:
            flat = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            start = zlib.crc32(flat.view(torch.uint8).numpy().data, start)
    return start


def row_digests(data: Any) -> Iterator[bytes]:
    """For each example, a value that is equal only for equal examples."""
    tables = [t.detach().cpu().reshape(len(t), -1).contiguous() for t in tensors(data) if t.ndim]
    for parts in zip(*(table.view(torch.uint8).numpy() for table in tables), strict=True):
        yield hashlib.blake2b(b"".join(part.tobytes() for part in parts), digest_size=12).digest()


def share_among(examples: Any, others: Any) -> float:
    known = set(row_digests(others))
    return sum(digest in known for digest in row_digests(examples)) / size(examples)


def as_batch(data: Any, what: str) -> Batch:
    pair = list(data) if isinstance(data, tuple | list) and len(data) == 2 else [None, None]
    # A tokenizer's output is a mapping, but no pytree.
    x, y = (dict(side) if isinstance(side, Mapping) and not tensors(side) else side for side in pair)
    if not all(any(tensor.ndim for tensor in tensors(side)) for side in (x, y)):
        raise CompnetsError(f"{what} must give a pair (inputs, targets) of tensors")
    if not size(y) or (is_divisible(x) and not is_divisible((x, y))):
        sizes = sorted({len(tensor) for tensor in tensors((x, y)) if tensor.ndim})
        raise CompnetsError(f"{what} must give as many targets as inputs, and at least one, not {sizes}")
    return x, y
