"""A `BlockMask` in a subject's example.

It was made for the example's sizes, and maybe from the example's documents or lengths. Where its `mask_mod`
says all that there is to it, it is made again for each call. Otherwise the call must keep its sizes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from compnets.engine.sandbox.flex.blocks import MadeMask, allowed_pairs, visits
from compnets.engine.sandbox.flex.pairs import HEAD, ROW
from compnets.subjects.leaves import Tensors


class MaskInExample:
    def __init__(self, mask: BlockMask, example: Tensors) -> None:
        """`example` holds the user's very tensors, which `mask_mod` may close over."""
        self.mask, self._inputs = mask, {id(value): name for name, value in example.items()}
        self.sizes, self.device = (1, 1, *mask.shape)[-4:], mask.kv_indices.device
        allowed = allowed_pairs(mask.mask_mod, self.sizes, self.device)
        counts = visits(mask, allowed.values, self.sizes)
        self.has_rows = ROW in allowed.axes or bool((counts != counts[:1]).any())
        self._read = {id(each) for each in allowed.tables}
        self.obstacle = ""  # to making it again
        if not bool((counts == allowed.values).all()):
            self.obstacle = "its block lists say other than its mask_mod"
        elif allowed.steps is None:
            self.obstacle = "its mask_mod does more than arithmetic on single entries"
        elif self._read - self._inputs.keys():
            self.obstacle = "its mask_mod reads a tensor that is no input of the model"
        elif self.has_rows and not self._read:
            self.obstacle = "it differs from row to row"
        self._is_stretched = False
        self.serves_all_rows: bool | None = None  # with one row of lists. The example's own call tells

    def for_call(self, values: Mapping[str, Tensor]) -> BlockMask:
        if not self.obstacle:
            new = {key: values[name] for key, name in self._inputs.items() if key in self._read}
            return FollowingMask(
                self, partial(_reading, new, self.mask.mask_mod) if new else self.mask.mask_mod
            )
        return FollowingMask(self, self._repeated) if self._is_stretched else self.mask

    @contextmanager
    def stretched(self) -> Iterator[None]:
        """While the axes are being found, it repeats itself to any size."""
        self._is_stretched = True
        try:
            yield
        finally:
            self._is_stretched = False

    def _repeated(self, *indices: Tensor) -> Tensor:
        b, h, q, k = (each % size for each, size in zip(indices, self.sizes, strict=True))
        return self.mask.mask_mod(b, h, q, k)


class FollowingMask(BlockMask):
    """It takes the sizes of the attention that it is given to. To any other use it shows the example's."""

    def __init__(self, source: MaskInExample, mask_mod: Callable[..., Tensor]) -> None:
        self._source, self._mask_mod = source, mask_mod

    def at(self, sizes: Sequence[int], device: Any) -> BlockMask:
        source = self._source
        if source.serves_all_rows is None:
            source.serves_all_rows = source.sizes[ROW] == 1 < sizes[ROW]
        rows, heads = 1 if source.serves_all_rows else sizes[ROW], source.sizes[HEAD]
        made = self._used if "_used" in vars(self) else self._made((rows, heads, *sizes[2:]), device)
        # What the model has set, such as another `mask_mod`.
        vars(made).update({name: value for name, value in vars(self).items() if not name.startswith("_")})
        return made

    def to(self, device: torch.device | str) -> BlockMask:
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("mask_mod", "BLOCK_SIZE"):
            return self._mask_mod if name == "mask_mod" else self._source.mask.BLOCK_SIZE
        if "_used" not in vars(self):
            self._used = self._made(self._source.sizes, self._source.device)
        return getattr(self._used, name)

    def _made(self, sizes: Sequence[int], device: Any) -> MadeMask:
        mask, (rows, heads, queries, keys) = self._source.mask, sizes
        is_separate = mask.full_kv_indices is not None
        return MadeMask(
            self._mask_mod,
            rows,
            heads,
            queries,
            keys,
            device,
            mask.BLOCK_SIZE,
            separate_full_blocks=is_separate,
        )


def _reading(new: Mapping[int, Tensor], mask_mod: Callable[..., Tensor], *indices: Tensor) -> Tensor:
    with _Replacing(new):
        return mask_mod(*indices)


class _Replacing(TorchFunctionMode):
    """Puts this call's inputs in the place of the example's."""

    def __init__(self, new: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._new = new

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda each: self._new.get(id(each), each), (args, kwargs or {}))
        return func(*args, **kwargs)
