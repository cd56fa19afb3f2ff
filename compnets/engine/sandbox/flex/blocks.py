"""Block masks, and the pairs of positions that each of torch's two kernels attends to under one."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask

from compnets.engine.sandbox.flex.pairs import HEAD, ROW, Evaluation, evaluate

USUAL_BLOCK = 128
_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
_met: WeakSet[UntypedStorage] = WeakSet()  # the memory of every block list that a kernel has walked


class MadeMask(BlockMask):
    """What `create_block_mask` returns during a check. It makes its lists only when someone reads them.

    Until then they are known to be right for `mask_mod` as it was, and a proof need not follow them.
    """

    def __init__(
        self,
        mask_mod: Callable[..., Tensor],
        B: int | None,  # the arguments are those of `create_block_mask`
        H: int | None,
        Q_LEN: int,
        KV_LEN: int,
        device: Any = None,
        BLOCK_SIZE: int | tuple[int, int] = USUAL_BLOCK,
        _compile: bool = False,
        separate_full_blocks: bool = True,
        *_: object,
        **__: object,
    ) -> None:
        self.mask_mod, self.seq_lengths = mask_mod, (Q_LEN, KV_LEN)
        self.BLOCK_SIZE = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
        self.sizes = (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN)
        self.has_full_blocks = separate_full_blocks
        self.made = allowed_pairs(
            mask_mod, self.sizes, device or torch.accelerator.current_accelerator() or "cpu"
        )

    @property
    def has_lists(self) -> bool:
        """If so, the model may have changed them."""
        return any(name in vars(self) for name in _LISTS)

    @property
    def shape(self) -> tuple[int, ...]:
        return super().shape if self.has_lists else (*self.sizes[:2], *self.seq_lengths)

    def to(self, device: torch.device | str) -> BlockMask:
        if self.has_lists:
            return super().to(device)
        moved = copy.copy(self)
        moved.made = replace(self.made, values=self.made.values.to(device))
        return moved

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "made" not in vars(self) or "q_indices" in vars(self):
            raise AttributeError(name)
        partial, full = self.blocks()
        lists = [*_ordered(partial), *(_ordered(full) if self.has_full_blocks else (None, None))]
        real = BlockMask.from_kv_blocks(*lists, self.BLOCK_SIZE, self.mask_mod, self.seq_lengths)  # type: ignore[call-arg, arg-type]
        vars(self).update(vars(real) | vars(self))
        return getattr(self, name)

    def blocks(self) -> tuple[Tensor, Tensor]:
        """Flags for the partial and the full ones, [rows, heads, query blocks, key blocks]."""
        # Of `any` and `all` the solver would make formulas, and take long over them. These it cannot open.
        most = least = self.made.values.expand(self.sizes).float()
        for size in reversed(self.BLOCK_SIZE):  # the keys, and then the queries
            most, least = _in_blocks(most, size).amax(-1).mT, _in_blocks(least, size).amin(-1).mT
        some, every = most > 0, least > 0
        return (some & ~every, every) if self.has_full_blocks else (some, torch.zeros_like(some))


def allowed_pairs(mask_mod: Callable[..., Tensor], sizes: Sequence[int], device: Any) -> Evaluation:
    """What the eager kernel attends to."""
    found = evaluate(mask_mod, sizes, device)
    if found.values.dtype != torch.bool:
        raise ValueError(f"mask_mod must return true or false, not {found.values.dtype}")
    return found


def surely_agrees(mask: BlockMask, now: Evaluation, sizes: Sequence[int]) -> bool:
    """Whether the lists were made from these very values of `mask_mod`, whatever the model's inputs hold."""
    if not isinstance(mask, MadeMask) or mask.has_lists or now.steps is None or now.steps != mask.made.steps:
        return False
    pairs = enumerate(zip(sizes, mask.sizes, strict=True))
    return all(size <= made for axis, (size, made) in pairs if axis in now.axes or axis not in (ROW, HEAD))


def visits(mask: BlockMask, allowed: Tensor, sizes: Sequence[int], *, contiguous: bool = False) -> Tensor:
    """How often the fused kernel counts each pair: as flags, or as numbers if a block may be listed twice.

    With `contiguous`, it walks on from each list's first block, whichever blocks the list names.
    """
    if isinstance(mask, MadeMask) and not (mask.has_lists or contiguous):
        partial, full = (_by_pair(each, mask, sizes) for each in mask.blocks())
        return full | (partial & allowed)
    columns = -(-sizes[-1] // mask.BLOCK_SIZE[1])
    partial = _listed(mask.kv_num_blocks, mask.kv_indices, columns, contiguous)
    counts = _by_pair(partial, mask, sizes) * allowed
    if mask.full_kv_num_blocks is None or mask.full_kv_indices is None:
        return counts
    full = _listed(mask.full_kv_num_blocks, mask.full_kv_indices, columns, contiguous)
    return counts + _by_pair(full, mask, sizes)


def is_a_block_list(storage: UntypedStorage) -> bool:
    """A short one holds one value throughout, and is still no gate that training could move."""
    return storage in _met


def _listed(lengths: Tensor, indices: Tensor, columns: int, contiguous: bool) -> Tensor:
    """How often each block is in its row's list, [rows, heads, query blocks, key blocks]."""
    with torch._C.DisableTorchFunction():
        _met.update(each.untyped_storage() for each in (lengths, indices))
    places = torch.arange(indices.shape[-1], device=indices.device)
    named = (indices[..., :1] + places if contiguous else indices).long()
    counts = (places < lengths[..., None]) & (named >= 0) & (named < columns)
    table = torch.zeros((*counts.shape[:-1], columns), dtype=torch.long, device=indices.device)
    table = table.scatter_add(-1, named.clamp(0, columns - 1).expand_as(counts), counts.long())
    return table[(None,) * (4 - table.ndim)]


def _by_pair(table: Tensor, mask: BlockMask, sizes: Sequence[int]) -> Tensor:
    """A mask with fewer rows or heads than the query is used over and over, as the kernel does."""
    for axis, size in enumerate(sizes):
        index = torch.arange(size, device=table.device)
        if axis not in (ROW, HEAD):
            table = table.index_select(axis, index // mask.BLOCK_SIZE[axis - 2])
        elif table.shape[axis] != 1 and table.shape[axis] != size:
            table = table.index_select(axis, index % table.shape[axis])
    return table


def _in_blocks(flags: Tensor, size: int) -> Tensor:
    """torch fills the last block with False, so that one is never full."""
    return torch.unflatten(F.pad(flags, (0, -flags.shape[-1] % size)), -1, (-1, size))


def _ordered(flags: Tensor) -> tuple[Tensor, Tensor]:
    numbers = flags.int()
    order = numbers.argsort(dim=-1, descending=True, stable=True)
    return numbers.sum(-1).int().contiguous(), order.int().contiguous()
