"""One call of an operator, as a rule sees it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from compnets.engine.proof.trusted.concrete.shadow import UNKNOWN, Shadow, constant, converted, union


@dataclass
class Call:
    """A rule may use its tensors' shapes and types, and their shadows. It never looks at their values."""

    operator: OpOverload
    arguments: dict[str, Any]  # by the schema's names, with defaults
    shadows: dict[int, Shadow]  # by the id of each tensor, from before the kernel ran
    outputs: list[Tensor]
    assumptions: set[str]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.arguments.get(name, default)

    @property
    def name(self) -> str:
        return name_of(self.operator)

    @property
    def first(self) -> Any:
        return next(iter(self.arguments.values()))

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def operands(self) -> list[Tensor]:
        """The tensors that it reads: all but those given as `out=`."""
        skipped = out_arguments(self.operator)
        return list(tensors_in([value for name, value in self.arguments.items() if name not in skipped]))

    def of(self, value: Tensor | complex | None) -> Shadow:
        if value is None:
            return UNKNOWN
        if isinstance(value, Tensor):
            return self.shadows[id(value)]
        return constant(value)

    def copied(self, value: Tensor | complex) -> Shadow:
        """The shadow of a value once it is copied into the output's type."""
        if isinstance(value, Tensor) and value.dtype == self.output.dtype:
            return self.of(value)
        shadow = self.of(value)
        if isinstance(value, Tensor) and value.dtype == torch.bool:
            shadow = shadow.between(shadow.least.clamp(min=0), shadow.most.clamp(max=1))
        return converted(shadow, self.output.dtype)

    def others(self, *handled: Tensor | None) -> Shadow:
        """All that the remaining operands read, such as a layer's weights."""
        remaining = self.operands
        for tensor in handled:  # once each: a tensor may also be passed in another role
            if tensor is not None:
                del remaining[[id(each) for each in remaining].index(id(tensor))]
        return union(*(self.of(tensor).whole() for tensor in remaining))

    def assume(self, assumption: str) -> None:
        self.assumptions.add(assumption)


# A rule gives a shadow for each output, or one for all. With None it declines, and all read everything.
Rule = Callable[[Call], Shadow | Sequence[Shadow] | None]


@cache
def name_of(operator: OpOverload) -> str:
    """The name that `add`, `add_` and `add.out` share."""
    name: str = operator._schema.name.split("::")[1]
    return name if name.endswith("__") else name.removesuffix("_")


@cache
def out_arguments(operator: OpOverload) -> frozenset[str]:
    return frozenset(argument.name for argument in operator._schema.arguments if argument.is_out)


@cache
def written_arguments(operator: OpOverload) -> tuple[str, ...]:
    arguments = operator._schema.arguments
    return tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write)


@cache
def _defaults(operator: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def by_name(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = _defaults(operator)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def tensors_in(value: Any) -> Iterator[Tensor]:
    """An operator's arguments nest in lists alone, and this is on the path of every call."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def dims_of(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """Axes as torch takes them: one, several, or all of them for None or an empty list."""
    if isinstance(dims, int):
        dims = [dims]
    return sorted({dim % rank for dim in dims or range(rank)}) if rank else []
