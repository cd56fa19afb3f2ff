"""From nested arguments and outputs to tensors by name, and back.

One function, `parts_of`, knows how to open a container and how to make another like it. It opens torch's
pytrees, any mapping, and any plain object, such as a dataclass, a distribution or a graph library's batch.
"""

import copy
import dataclasses
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import SUPPORTED_NODES, tree_flatten_with_path, tree_unflatten

from compnets._support.errors import CompnetsError

Tensors = dict[str, Tensor]
Parts = dict[Any, Any]
Maker = Callable[[Mapping[str, Tensor]], Any]  # of one argument, from the values of all leaves

# The names under which models take and return what they carry from one call to the next.
CACHES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
LONGEST_SEGMENT = re.compile(r"max_(seq_?len|length)(_[qk])?")  # beside offsets, as flash attention takes it
DEEPEST = 8  # containers inside one another
_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_SPARSE: dict[torch.layout, Callable[[Tensor], Tensor]] = {
    torch.sparse_coo: Tensor.to_sparse,
    torch.sparse_csr: Tensor.to_sparse_csr,
    torch.sparse_csc: Tensor.to_sparse_csc,
}


def parts_of(value: Any) -> tuple[Parts, Callable[[Parts], Any]] | None:
    """What a container holds, and a function that makes a like one from other parts. None for the rest."""
    if type(value) is dict:
        return value, dict
    if isinstance(value, Mapping):
        return dict(value), lambda parts: _filled(value, parts, operator.setitem)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True)), lambda parts: tuple.__new__(
            type(value), parts.values()
        )
    if isinstance(value, tuple | list):
        return dict(enumerate(value)), lambda parts: type(value)(parts.values())
    if any(kind.__module__ == "torch_geometric.data.data" for kind in type(value).__mro__) and hasattr(
        value, "_store"
    ):
        return value.to_dict(), lambda parts: _graph_like(value, parts)
    if isinstance(value, type | ModuleType) or (callable(value) and not dataclasses.is_dataclass(value)):
        return None
    if type(value) in SUPPORTED_NODES and not hasattr(value, "__dict__"):
        leaves, spec = tree_flatten_with_path(value, is_leaf=lambda part: part is not value)
        return dict(enumerate(leaf for _, leaf in leaves)), lambda parts: tree_unflatten(parts.values(), spec)
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
    fields = {name: getattr(value, name) for name in slots if "__" not in name and hasattr(value, name)}
    fields |= getattr(value, "__dict__", {})
    return (fields, lambda parts: _filled(value, parts, object.__setattr__)) if fields else None


def _filled(original: Any, parts: Parts, put: Callable[[Any, Any, Any], None]) -> Any:
    made = copy.copy(original)
    for key, part in parts.items():
        put(made, key, part)
    return made


def _graph_like(original: Any, parts: Parts) -> Any:
    """A batch of torch-geometric also keeps counts, which must follow its tensors."""
    made = _filled(original, parts, type(original).__setitem__)
    if "ptr" in parts:
        made._num_graphs = len(parts["ptr"]) - 1
    if "num_nodes" in parts and "batch" in parts:
        made.num_nodes = len(parts["batch"])
    return made


def tensors_in(tree: Any, name: str, depth: int = DEEPEST) -> Tensors:
    """Everything numeric in what a model returned, under names such as `return.logits`.

    Arrays and lists of numbers become tensors. A number that stands alone does not: it may be a timing.
    """
    if isinstance(tree, Tensor):
        return {name: tree}
    if (array := _as_array(tree)) is not None:
        return {name: torch.from_numpy(array)}
    opened = parts_of(tree) if depth and not isinstance(tree, (*_NUMBERS, str, type(None))) else None
    found: Tensors = {}
    for key, part in opened[0].items() if opened else ():
        found |= tensors_in(part, f"{name}.{key}", depth - 1)
    return found


def numbers_in(tree: Any, name: str, depth: int = DEEPEST) -> list[str]:
    """The names of the lone numbers and the texts that `tensors_in` leaves out."""
    if isinstance(tree, (*_NUMBERS, str)):
        return [name]
    is_open = depth and isinstance(tree, Mapping | tuple) and (opened := parts_of(tree))
    parts = opened[0].items() if is_open and opened else ()
    return [each for key, part in parts for each in numbers_in(part, f"{name}.{key}", depth - 1)]


def _as_array(value: Any) -> Any:
    first = value
    while type(first) is list and first:
        first = first[0]
    if not (isinstance(value, np.ndarray) or (first is not value and isinstance(first, _NUMBERS))):
        return None
    try:
        array = np.array(value)
    except (ValueError, TypeError, RuntimeError):  # its rows differ, so each is taken alone
        return None
    return array if array.dtype.kind in "biufc" else None


@dataclass(frozen=True)
class CallForm:
    """The structure of an example call, without the values of its tensors."""

    make: Maker  # gives the positional arguments and the keyword arguments
    positional: tuple[str, ...]  # the names of the positional arguments
    keywords: tuple[str, ...]
    bare: bool  # the example was one argument, and no tuple or dictionary of them
    # Arguments with numbers inside that are passed as they are, unless `values` has a stand-in of that name.
    sealed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    longest: Mapping[str, int] = dataclasses.field(
        default_factory=dict
    )  # numbers such as `max_seqlen`, likewise

    def arguments(self, values: Mapping[str, Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = self.make(values)
        return args, kwargs

    def example(self, values: Mapping[str, Tensor]) -> Any:
        """The values as the user wrote the example: one argument, a tuple or a dictionary."""
        args, kwargs = self.arguments(values)
        if self.bare:
            return args[0]
        return args or kwargs


def read_call(example: Any, parameters: Sequence[str], *, bare: bool = False) -> tuple[CallForm, Tensors]:
    """Positional arguments take the names of the forward's `parameters`, or else their numbers.

    With `bare`, even a tuple or a mapping is one argument.
    """
    bare = bare or not isinstance(example, Mapping | tuple)
    args: tuple[Any, ...] = (example,) if bare else ()
    kwargs = dict(example) if not bare and isinstance(example, Mapping) else {}
    if not bare and isinstance(example, tuple):
        args = tuple(example)
    positional = [*parameters, *map(str, range(len(parameters), len(args)))][: len(args)]
    reader = _ArgumentReader()
    by_place = [reader.maker(each, name) for name, each in zip(positional, args, strict=True)]
    by_name = {name: reader.maker(each, str(name)) for name, each in kwargs.items()}
    if not reader.values:
        raise CompnetsError(
            f"the example holds no tensor. It is a {type(example).__name__}, and should be a dictionary of "
            "keyword arguments, a tuple of positional ones, a tensor, or a batch from a data loader"
        )

    def make(values: Mapping[str, Tensor]) -> Any:
        return tuple(each(values) for each in by_place), {
            name: each(values) for name, each in by_name.items()
        }

    return CallForm(
        make, tuple(positional), tuple(kwargs), bare, reader.sealed, reader.longest
    ), reader.values


class _ArgumentReader:
    def __init__(self) -> None:
        self.values: Tensors = {}
        self.sealed: dict[str, Any] = {}
        self.longest: dict[str, int] = {}

    def maker(self, value: Any, name: str, depth: int = DEEPEST) -> Maker:
        if isinstance(value, Tensor):
            return self._leaf(value, name)
        if type(value) is int and LONGEST_SEGMENT.fullmatch(name.rpartition(".")[2]):
            self.longest[name] = value
            return lambda values: values.get(name, value)
        if _as_array(value) is not None or (_has_rules_of_its_own(value) and tensors_in(value, name)):
            self.sealed[name] = value
            return lambda values: values.get(name, value)
        opened = parts_of(value) if depth and not _has_rules_of_its_own(value) else None
        if opened is None:
            return lambda values: value
        parts, rebuild = opened
        count = len(self.values)
        makers = {key: self.maker(part, f"{name}.{key}", depth - 1) for key, part in parts.items()}
        if len(self.values) == count:
            return lambda values: value
        return lambda values: rebuild({key: each(values) for key, each in makers.items()})

    def _leaf(self, tensor: Tensor, name: str) -> Maker:
        """A sparse input is drawn and cut as a dense one, and made sparse again for the call."""
        sparse = _SPARSE.get(tensor.layout)
        self.values[name] = tensor.to_dense() if sparse else tensor
        return lambda values: sparse(values[name]) if sparse else values[name]


def _has_rules_of_its_own(value: Any) -> bool:
    """A cache object, or one of torch's own, such as a block mask: its tensors must agree with each other."""
    return type(value).__module__.startswith("torch.") or type(value).__name__.endswith("Cache")
