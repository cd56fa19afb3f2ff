"""Shadows, kept by storage and read through each tensor's own strides, so that views need no rules."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor, UntypedStorage

from compnets.engine.proof.trusted.concrete.shadow import Field, Shadow, compact, constant, settled
from compnets.engine.proof.trusted.stops import Unsupported

# A storage that is written in part gets a shadow for each element, at 24 bytes each: 1.6 GB for this many.
_MOST_ELEMENTS = 2**26
# Coordinates are remembered for views up to this size, since each layer of a model takes the same views.
_REMEMBERED_ELEMENTS = 2**18
MOST_LAYOUTS = 4  # that are kept of one shadow, for the next layer: the stored one, and a few views

Axes = tuple[tuple[int, int], ...]  # a size and a stride for each axis


@dataclass
class Record:
    """The shadow of one storage, laid out as the tensor that filled it."""

    shadow: Shadow | None  # None: every value is known, and the storage holds it
    dtype: torch.dtype
    axes: Axes = ()
    flat: bool = False  # the fields are this record's own, an entry an element, and are written in place
    history: int = 0  # equal for storages that the same operators made from the same operands
    exposed: bool = False  # NumPy or a pointer can read it unseen
    last_read: tuple[object, Shadow] | None = None  # of known values, which each layer reads again


def axes_of(tensor: Tensor) -> Axes:
    return tuple(zip(tensor.shape, tensor.stride(), strict=True))


def fills_storage(tensor: Tensor) -> bool:
    """Whether the tensor has exactly one element for each place in its storage."""
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != step:
            return False
        step *= size
    return tensor.storage_offset() == 0 and step * tensor.itemsize == tensor.untyped_storage().nbytes()


def addresses(tensor: Tensor) -> Tensor:
    return _addresses(axes_of(tensor), int(tensor.storage_offset()), range(tensor.ndim))


def _addresses(axes: Axes, offset: int, dims: Sequence[int]) -> Tensor:
    """Where each element lies in the storage, moving along `dims` alone."""
    found = torch.full([1] * len(axes), offset)
    for dim in dims:
        size, stride = axes[dim]
        found = found + (torch.arange(size) * stride).view([-1] + [1] * (len(axes) - dim - 1))
    return found


def _coordinate(view: Axes, offset: int, size: int, stride: int) -> Tensor:
    """For each element of a view, its index along one axis of the storage's layout."""
    moving = [dim for dim, (length, step) in enumerate(view) if length > 1 and step % (size * stride)]
    # Steps that are no multiple of the stride change the index only if they add up to a carry.
    inner = [dim for dim in moving if view[dim][1] % stride]
    if offset % stride + sum((view[dim][0] - 1) * view[dim][1] for dim in inner) < stride:
        moving = [dim for dim in moving if dim not in inner]
    return compact_index(_addresses(view, offset, moving) // stride % size, len(view))


def compact_index(index: Tensor, rank: int) -> Tensor:
    smaller = compact(index)
    return smaller.clone() if smaller.ndim else smaller.reshape([1] * rank)


_remembered_coordinate = lru_cache(maxsize=256)(_coordinate)


def _viewed(field: Field, layout: Axes, view: Axes, offset: int) -> Field:
    small = math.prod(size for size, _ in view) <= _REMEMBERED_ELEMENTS
    coordinate = _remembered_coordinate if small else _coordinate
    varying = [axis for axis, size in zip(layout, field.shape, strict=True) if size > 1]
    return field.squeeze()[tuple(coordinate(view, offset, *axis) for axis in varying)]


def _derived(shadow: Shadow, layout: object, derive: Callable[[Shadow], Shadow]) -> Shadow:
    if layout in shadow.derived:
        return shadow.derived[layout]
    result = derive(shadow)
    if len(shadow.derived) < MOST_LAYOUTS:
        shadow.derived[layout] = result
    return result


class Memory:
    def __init__(self) -> None:
        self.records: weakref.WeakKeyDictionary[UntypedStorage, Record] = weakref.WeakKeyDictionary()

    def __getitem__(self, tensor: Tensor) -> Record:
        return self.records[tensor.untyped_storage()]

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self.records

    def declare(self, tensor: Tensor, everywhere: Shadow | None) -> Record:
        """Give a whole storage one shadow without axes, or with None, make it known."""
        record = self.records[tensor.untyped_storage()] = Record(everywhere, tensor.dtype)
        return record

    def read(self, tensor: Tensor) -> Shadow:
        record = self[tensor]
        if tensor.numel() == 0:
            return Shadow()
        if record.shadow is None:
            return self._known(tensor, record)
        if tensor.dtype != record.dtype or tensor.is_neg():
            return self._reinterpreted(tensor, record, record.shadow.labels())
        view, offset = axes_of(tensor), int(tensor.storage_offset())
        if record.flat:
            shape, strides = tensor.shape, tensor.stride()
            return record.shadow.each(lambda field: compact(field.as_strided(shape, strides, offset)).clone())
        if view == record.axes and offset == 0:
            return record.shadow
        return _derived(
            record.shadow,
            (record.axes, view, offset),
            lambda whole: whole.each(lambda field: compact(_viewed(field, record.axes, view, offset))),
        )

    def _known(self, tensor: Tensor, record: Record) -> Shadow:
        if record.exposed or not tensor.untyped_storage().resizable():  # it may change through no operator
            return constant(tensor)
        view = (record.history, axes_of(tensor), tensor.storage_offset(), tensor.dtype, tensor.is_neg())
        if record.last_read is None or record.last_read[0] != view:
            record.last_read = view, constant(tensor)
        return record.last_read[1]

    def _reinterpreted(self, tensor: Tensor, record: Record, labels: Shadow) -> Shadow:
        """Read bytes as another type, as `view_as_complex` does: an element reads what its bytes do."""
        layout = tuple((size, stride * record.dtype.itemsize) for size, stride in record.axes)
        view = tuple((size, stride * tensor.itemsize) for size, stride in axes_of(tensor))
        parts = (max(1, tensor.itemsize // record.dtype.itemsize), record.dtype.itemsize)
        offset = int(tensor.storage_offset()) * tensor.itemsize
        return labels.mixed(lambda field: compact(_viewed(field, layout, (*view, parts), offset).amax(-1)))

    def prepare(self, tensor: Tensor) -> None:
        """Call before a kernel writes unknown values to part of a storage, while its known ones are there."""
        record = self[tensor]
        if record.flat or fills_storage(tensor) or tensor.numel() == 0:
            return
        storage = tensor.untyped_storage()
        count = storage.nbytes() // record.dtype.itemsize
        if count > _MOST_ELEMENTS:
            raise Unsupported(f"a tensor of more than {_MOST_ELEMENTS:,} elements is written in part")
        if record.shadow is None:
            everything = torch.empty(0, dtype=record.dtype, device=tensor.device).set_(storage)
            record.shadow, record.axes = constant(everything), ((count, 1),)
        shape, strides = [size for size, _ in record.axes], [stride for _, stride in record.axes]

        def flattened(field: Field) -> Field:
            flat = field.new_empty(count)
            flat.as_strided(shape, strides).copy_(field)
            return flat

        record.shadow, record.axes, record.flat = record.shadow.each(flattened), ((count, 1),), True

    def write(self, tensor: Tensor, shadow: Shadow) -> None:
        record = self[tensor]
        if tensor.numel() == 0:
            return
        if tensor.is_neg():
            shadow = shadow.labels()
        shadow = _derived(shadow, tensor.shape, lambda raw: settled(raw, tensor.shape))
        if shadow.huge and not tensor.is_floating_point() and not tensor.is_complex():
            shadow = replace(shadow, huge=False)
        if fills_storage(tensor):
            record.shadow, record.dtype = shadow, tensor.dtype
            record.axes, record.flat = axes_of(tensor), False
            return
        self.prepare(tensor)
        assert record.shadow is not None
        count = record.axes[0][0]
        if tensor.dtype != record.dtype or count * tensor.itemsize != tensor.untyped_storage().nbytes():
            raise Unsupported("part of a tensor is written after a change of its type or size")
        if _overlaps_itself(tensor):
            raise Unsupported("a tensor whose elements share memory is written")
        low, high, least, most = (
            _overwritten(old, new, tensor, count)
            for old, new in zip(record.shadow.fields, shadow.fields, strict=True)
        )
        record.shadow = Shadow(low, high, least, most, record.shadow.huge or shadow.huge)


def _overwritten(old: Field, new: Field, tensor: Tensor, count: int) -> Field:
    if old.ndim == 0:
        if new.ndim == 0 and old.item() == new.item():
            return old
        old = old.repeat(count)
    old.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(new)
    return old


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def share_elements(first: Tensor, second: Tensor) -> bool:
    if first.untyped_storage() is not second.untyped_storage():
        return False
    return first.dtype != second.dtype or bool(torch.isin(addresses(first), addresses(second)).any())


def same_view(first: Tensor, second: Tensor) -> bool:
    same_start = first.storage_offset() == second.storage_offset() and first.dtype == second.dtype
    return same_start and axes_of(first) == axes_of(second)
