"""Refusing an index past the end of a table before a kernel sees it.

Limits are found by going past them. On the CPU that raises. On CUDA it trips an assertion on the device,
after which every later call in the process fails.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from compnets.engine.sandbox.dispatch import Interceptor, named_arguments, operator_name

_ALONG_DIM = {
    *("index_select", "gather", "index_add", "index_copy", "index_fill", "index_reduce"),
    *("scatter", "scatter_add", "scatter_reduce"),
}
_BY_LIST = {"index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put"}
_LOOKUPS = {"embedding", "embedding_renorm", "_embedding_bag", "_embedding_bag_forward_only"}
_LOSSES = {"nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"}
_INDEXING = {"take", *_ALONG_DIM, *_BY_LIST, *_LOOKUPS, *_LOSSES}


class IndexGuard(Interceptor):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        if name in _INDEXING:
            for index, lowest, size in _bounds(name, named_arguments(func, args, kwargs)):
                if index.numel() and not index.is_meta:
                    _require_within(name, index, lowest, size)
        return func(*args, **kwargs)


def _require_within(name: str, index: Tensor, lowest: int, size: int) -> None:
    for value in (int(index.min()), int(index.max())):
        if not lowest <= value < size:
            raise IndexError(f"{name} was given the index {value}, and its table has {size} entries")


def _bounds(name: str, given: dict[str, Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each index tensor, its lowest value and the size of what it indexes."""
    if name in _LOOKUPS:
        yield given["indices"], 0, len(given["weight"] if "weight" in given else given["self"])
        return
    table = given["self"]
    if name in _LOSSES:
        target = given["target"]
        yield target[target != given.get("ignore_index", -100)], 0, table.shape[min(1, table.ndim - 1)]
    elif name == "take":
        yield given["index"], -table.numel(), table.numel()
    elif name in _ALONG_DIM:
        size = table.shape[given["dim"]] if table.ndim else 1
        yield given["index"], -size * (name == "index_fill"), size
    else:
        dim = 0
        for index in given["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and dim < table.ndim:
                yield index, -table.shape[dim], table.shape[dim]
            dim += index.ndim if is_mask else 1
