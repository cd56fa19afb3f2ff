"""From nested arguments and outputs to tensors by name, and back."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import (
    GetAttrKey,
    MappingKey,
    SequenceKey,
    TreeSpec,
    tree_flatten_with_path,
    tree_unflatten,
)

from compnets._support.errors import CompnetsError

Tensors = dict[str, Tensor]


def tensors_in(tree: Any, name: str) -> Tensors:
    """The tensors of a pytree, a mapping or a dataclass, under names such as `return.logits`."""
    if isinstance(tree, Tensor):
        return {name: tree}
    if _is_record(tree):
        tree = dict(tree) if isinstance(tree, Mapping) else _fields(tree)
    found: Tensors = {}
    for path, leaf in tree_flatten_with_path(tree, is_leaf=_is_record)[0]:
        if path:
            found |= tensors_in(leaf, ".".join([name, *map(_key_name, path)]))
    return found


@dataclass(frozen=True)
class CallForm:
    """The structure of an example call, without the values of its tensors."""

    spec: TreeSpec
    names: tuple[str | None, ...]  # of each leaf; None for what is not a tensor
    constants: tuple[Any, ...]
    positional: tuple[str, ...]  # the names of the positional arguments
    bare: bool  # the example was one tensor
    sealed: tuple[str, ...] = ()  # constants that hold tensors, as a graph library's Data does

    def arguments(self, values: Mapping[str, Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = [
            constant if name is None else values[name]
            for name, constant in zip(self.names, self.constants, strict=True)
        ]
        args, kwargs = tree_unflatten(leaves, self.spec)
        return args, kwargs

    def example(self, values: Mapping[str, Tensor]) -> Any:
        """The values as the user wrote the example: one tensor, a tuple or a dictionary."""
        args, kwargs = self.arguments(values)
        if self.bare:
            return args[0]
        return args or kwargs


def read_call(example: Any, parameters: Sequence[str]) -> tuple[CallForm, Tensors]:
    """Positional arguments take the names of the forward's `parameters`, or else their numbers."""
    args, kwargs = split_call(example)
    positional = [*parameters, *map(str, range(len(parameters), len(args)))][: len(args)]
    leaves, spec = tree_flatten_with_path((args, kwargs))
    names: list[str | None] = []
    values: Tensors = {}
    sealed = []
    for (group, argument, *nested), leaf in leaves:
        head = _key_name(argument)
        if _key_name(group) == "0":
            head = positional[int(head)]
        name = ".".join([head, *map(_key_name, nested)])
        names.append(name if isinstance(leaf, Tensor) else None)
        if isinstance(leaf, Tensor):
            values[name] = leaf
        elif _holds_tensors(leaf):
            sealed.append(name)
    if not values:
        raise CompnetsError(
            "the example holds no tensor. Put tensors in tuples, lists or dictionaries, and build "
            "any other object from them in Subject(..., call=lambda model, **inputs: ...)"
        )
    constants = tuple(None if name else leaf for name, (_, leaf) in zip(names, leaves, strict=True))
    bare = isinstance(example, Tensor)
    return CallForm(spec, tuple(names), constants, tuple(positional), bare, tuple(sealed)), values


def split_call(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Tensor):
        return (example,), {}
    if isinstance(example, Mapping):
        return (), dict(example)
    if isinstance(example, tuple):
        return tuple(example), {}
    raise CompnetsError(
        "an example is a dictionary of keyword arguments, a tuple of positional ones, or one tensor, "
        f"not {type(example).__name__}. For such an object, give its tensors as a dictionary, and build it "
        "from them in Subject(..., call=lambda model, **inputs: ...)"
    )


def _holds_tensors(value: Any) -> bool:
    return not isinstance(value, nn.Module) and bool(tensors_in(getattr(value, "__dict__", {}).copy(), ""))


def _is_record(value: Any) -> bool:
    """A container with named fields that torch's pytrees may not know, such as a model's output class."""
    if isinstance(value, Mapping):
        return type(value) is not dict
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _key_name(key: object) -> str:
    match key:
        case MappingKey():
            return str(key.key)
        case SequenceKey():
            return str(key.idx)
        case GetAttrKey():
            return key.name
    return str(key)
