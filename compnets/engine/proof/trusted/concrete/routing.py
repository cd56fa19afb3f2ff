"""Expert routing: tokens are sorted by expert, transformed in groups, and put back.

Each sorted row may read every token, and the ordinary shadows say so. Beside them this keeps a sharper fact:
"row i of this tensor is row `order[i]` of an unsorted one, whose shadow is this". Operators that treat each
row alike keep the fact, any other drops it, and undoing the sort makes the unsorted shadow the real one.
"""

import weakref
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, UntypedStorage

from compnets.engine.proof.trusted.concrete.call import Call, dims_of
from compnets.engine.proof.trusted.concrete.memory import Memory, fills_storage
from compnets.engine.proof.trusted.concrete.rules import pointwise, rule_for
from compnets.engine.proof.trusted.concrete.shadow import LARGEST_LABEL, UNKNOWN, Shadow, constant, union
from compnets.engine.proof.trusted.stops import ROUTED

# Beside plain sorted rows: the sorted keys, the count of each key, the ends of the groups, the way back.
Role = Literal["rows", "keys", "counts", "ends", "inverse"]

_ELEMENTWISE = frozenset({"_to_copy", "clone", "where", "masked_fill"})
_ALONG_DIM = frozenset({"cat", "sum", "mean", "amax", "linalg_vector_norm", "_softmax", "glu"})
_HOLDS_KEYS = (torch.int32, torch.int64, torch.float32, torch.float64)


@dataclass(frozen=True, eq=False)
class _Sort:
    keys: Shadow  # before sorting
    length: int


@dataclass(frozen=True)
class _Fact:
    sort: _Sort
    role: Role
    rows: int
    row_size: int
    dtype: torch.dtype


class Routing:
    def __init__(self) -> None:
        self._facts: weakref.WeakKeyDictionary[UntypedStorage, _Fact] = weakref.WeakKeyDictionary()
        self._unsorted = Memory()

    def follow(self, call: Call, written: list[Tensor]) -> Shadow | None:
        """Note what the call does to sorted rows. Returns its output's shadow if it undoes a sort."""
        if not self._facts and call.name != "sort":
            return None
        facts = {id(tensor): fact for tensor in call.operands if (fact := self._fact(tensor))}
        rows = [tensor for tensor in call.operands if _role(facts, tensor) in ("rows", "keys")]
        unsorted = replace(
            call, shadows=call.shadows | {id(each): self._unsorted.read(each) for each in rows}
        )
        for tensor in written:
            self.forget(tensor)
        sorts = {fact.sort for fact in facts.values()}
        if not sorts and call.name == "sort":
            self._begin(call)
        if len(sorts) != 1:
            return None
        (sort,) = sorts
        if restored := _restored(unsorted, facts):
            call.assume(ROUTED)
            return restored
        self._carry(unsorted, facts, sort)
        return None

    def forget(self, tensor: Tensor) -> None:
        self._facts.pop(tensor.untyped_storage(), None)

    def _fact(self, tensor: Tensor) -> _Fact | None:
        """The fact of its storage, if this view has the same rows along its first axis."""
        fact = self._facts.get(tensor.untyped_storage())
        if fact is None or tensor.ndim == 0 or tensor.dtype != fact.dtype:
            return None
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        within_row = tensor.storage_offset() + reach - (len(tensor) - 1) * tensor.stride(0) < fact.row_size
        same_rows = len(tensor) == fact.rows and tensor.stride(0) == fact.row_size and within_row
        return fact if same_rows and (fact.role == "rows" or tensor.ndim == 1) else None

    def _note(self, tensor: Tensor, sort: _Sort, role: Role, shadow: Shadow = UNKNOWN) -> None:
        if tensor.is_contiguous() and fills_storage(tensor):
            fact = _Fact(sort, role, len(tensor), tensor.numel() // len(tensor), tensor.dtype)
            self._facts[tensor.untyped_storage()] = fact
            self._unsorted.declare(tensor, UNKNOWN)
            self._unsorted.write(tensor, shadow)

    def _begin(self, call: Call) -> None:
        keys = call["self"]
        if keys.ndim == 1 and len(keys) > 1 and not keys.is_floating_point() and not call["descending"]:
            sort = _Sort(call.of(keys), len(keys))
            self._note(call.outputs[0], sort, "keys", sort.keys)
            self._note(call.outputs[1], sort, "rows", constant(torch.arange(len(keys))))

    def _carry(self, call: Call, facts: dict[int, _Fact], sort: _Sort) -> None:
        role = _role(facts, call.first)
        least, most = sort.keys.least.min(), sort.keys.most.max()
        small_keys = least >= 0 and most < LARGEST_LABEL
        if role == "keys" and call.name == "_to_copy" and small_keys and call.output.dtype in _HOLDS_KEYS:
            self._note(call.output, sort, "keys", sort.keys)
        elif role == "keys" and call.name == "histc":
            # With every key in range, a row's group follows from its own key.
            in_range = call["min"] <= least and most <= call["max"] and call["min"] < call["max"]
            if in_range and sort.length < LARGEST_LABEL:  # or float32 could not count them
                self._note(call.output, sort, "counts")
        elif role == "counts" and call.name == "cumsum" and call.output.dtype in _HOLDS_KEYS:
            self._note(call.output, sort, "ends")
        elif call.name == "sort" and _is_order(call, facts, call.first) and not call["descending"]:
            self._note(call.outputs[1], sort, "inverse")
        elif call.name == "index_put" and _inverts(call, facts):
            self._note(call.output, sort, "inverse")
        elif call.name == "_grouped_mm":
            grouped = (role, _role(facts, call["offs"]), _role(facts, call["mat2"])) == ("rows", "ends", None)
            if grouped and call["self"].ndim == 2 and call["mat2"].ndim == 3 and call["bias"] is None:
                own = union(call.of(call["self"]).along([1]), sort.keys.each(lambda field: field[:, None]))
                self._note(call.output, sort, "rows", union(own, call.of(call["mat2"]).whole()))
        elif _treats_rows_alike(call, facts) and (shadow := _by_rule(call)):
            self._note(call.output, sort, "rows", shadow)


def _role(facts: dict[int, _Fact], value: object) -> Role | None:
    fact = facts.get(id(value))
    return fact.role if fact else None


def _by_rule(call: Call) -> Shadow | None:
    rule = rule_for(call.operator)
    result = rule(call) if rule and len(call.outputs) == 1 else None
    return result if isinstance(result, Shadow) or result is None else result[0]


def _counts_up(shadow: Shadow, tensor: Tensor) -> bool:
    return tensor.ndim == 1 and bool((shadow.known & (shadow.least == torch.arange(len(tensor)))).all())


def _is_order(call: Call, facts: dict[int, _Fact], tensor: Tensor) -> bool:
    """Whether the tensor is the sort's own permutation: its unsorted form is 0, 1, 2..."""
    return _role(facts, tensor) == "rows" and _counts_up(call.of(tensor), tensor)


def _row_index(call: Call) -> Tensor | None:
    """The index of a call that picks or places whole rows."""
    if call.name in ("index", "index_put") and len(call["indices"]) == 1:
        index: Tensor = call["indices"][0]
    elif call.name in ("index_select", "index_copy", "index_add") and call["dim"] == 0:
        index = call["index"]
    else:
        return None
    return index if index.ndim == 1 and index.dtype in (torch.int32, torch.int64) else None


def _inverts(call: Call, facts: dict[int, _Fact]) -> bool:
    """`inverse[order] = arange(n)`"""
    index, values = _row_index(call), call["values"]
    if index is None or call["accumulate"] or not call.output.shape == index.shape == values.shape:
        return False
    return _is_order(call, facts, index) and id(values) not in facts and _counts_up(call.of(values), values)


def _treats_rows_alike(call: Call, facts: dict[int, _Fact]) -> bool:
    def is_sorted(tensor: Tensor | None) -> bool:
        return _role(facts, tensor) in ("rows", "keys")

    if call.name in ("index", "index_select"):
        return is_sorted(_row_index(call)) and id(call.first) not in facts
    if call.name in _ALONG_DIM:
        rank = call.operands[0].ndim
        return all(map(is_sorted, call.operands)) and 0 not in dims_of(call.get("dim"), rank)
    if call.name not in _ELEMENTWISE and rule_for(call.operator) is not pointwise.pointwise:
        return False
    # Any other operand must be the same for every row. Dropout's mask, for one, is not.
    rank = call.output.ndim
    return all(
        tensor.ndim == rank if is_sorted(tensor) else tensor.ndim < rank or len(tensor) == 1
        for tensor in call.operands
    )


def _restored(call: Call, facts: dict[int, _Fact]) -> Shadow | None:
    index = _row_index(call)
    if index is None:
        return None
    if call.name in ("index", "index_select"):
        undone = _role(facts, index) == "inverse" and _role(facts, call.first) == "rows"
        return call.of(call.first) if undone else None
    source = call.get("source", call.get("values"))
    if id(call.first) in facts or source.ndim != call.first.ndim:
        return None
    if not _role(facts, index) == _role(facts, source) == "rows":
        return None
    # Which of two rows is written last depends on the order, but their sum does not.
    adds = call.name == "index_add" or call.get("accumulate")
    return _by_rule(call) if adds or _is_order(call, facts, index) else None
