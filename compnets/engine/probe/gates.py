"""Gates: numbers that are zero now and multiply an activation, so that training or a schedule may open them.

A weight that can be trained is moved by every search. This finds the others: Python floats, buffers and
frozen parameters. A zero that multiplies nothing, such as a dropout rate, is left alone.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from compnets.engine.probe.profile import Profile
from compnets.engine.sandbox.sandbox import MODES, Inapplicable, ModelRaised, Setting
from compnets.subjects.leaves import Tensors

_PRODUCTS = ("mul", "lerp", "linear", "conv", "einsum", "mm")  # parts of the names of torch's functions


def gates_of(profile: Profile) -> tuple[str, ...]:
    """By their paths in the module."""
    sandbox, watcher = profile.sandbox, _Products()

    def watched(values: Tensors) -> None:
        for path, part in sandbox.module.named_modules():
            for name, value in {**vars(part), **part._buffers, **part._parameters}.items():
                own = frozenset([f"{path}.{name}".lstrip(".")])
                if type(value) is float and value == 0:
                    vars(part)[name] = _Zero(own)  # the sandbox puts it back
                elif isinstance(value, Tensor) and not value.requires_grad and _is_zero(value):
                    watcher.zeros[id(value)] = value, own
        with watcher:
            sandbox.call(values)

    for mode in MODES:
        sandbox.load(Setting(mode=mode))
        with suppress(ModelRaised, Inapplicable):
            sandbox.run(watched, sandbox.prepare(profile.sample({})))
    return tuple(sorted(watcher.gates))


def _is_zero(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.any()


class _Zero(float):
    """It keeps its name through a product with another number."""

    names: frozenset[str]

    def __new__(cls, names: frozenset[str]) -> "_Zero":
        zero = super().__new__(cls, 0.0)
        zero.names = names
        return zero

    def __mul__(self, other: Any) -> Any:
        return self if isinstance(other, int | float) else NotImplemented

    __rmul__ = __truediv__ = __mul__


class _Products(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.zeros: dict[int, tuple[Tensor, frozenset[str]]] = {}  # with the names that each comes from
        self.gates: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, given = func(*args, **kwargs or {}), tree_leaves([args, kwargs])
        tensors = [each for each in given if isinstance(each, Tensor)]
        sources = [each.names for each in given if isinstance(each, _Zero)]
        sources += [self.zeros[id(each)][1] for each in tensors if id(each) in self.zeros]
        names = frozenset[str]().union(*sources)
        if names and any(id(each) not in self.zeros for each in tensors):
            is_scale = isinstance((kwargs or {}).get("alpha"), _Zero)
            if is_scale or any(part in getattr(func, "__name__", "") for part in _PRODUCTS):
                self.gates |= names
        elif names and isinstance(result, Tensor) and _is_zero(result):  # as through tanh, or a view
            self.zeros[id(result)] = result, names
        return result
