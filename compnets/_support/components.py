"""Naming a part of a model, and taking it out without changing the model's code or its other weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from compnets._support.errors import CompnetsError
from compnets._support.modules import find_modules

Bypass = Literal["zero", "identity"] | Callable[..., Any]


@dataclass(frozen=True)
class Component:
    """The submodules at `path`, such as `blocks.*.mlp`, and how to bypass them.

    "zero" makes the output zero, for a branch that is added to a residual stream. "identity" returns the
    first argument, for a layer in the stream. A function `(module, *args, **kwargs)` replaces the forward.

    >>> Component("blocks.*.mlp", "zero")
    Component(path='blocks.*.mlp', bypass='zero')
    """

    path: str
    bypass: Bypass

    def __post_init__(self) -> None:
        if not callable(self.bypass) and self.bypass not in ("zero", "identity"):
            raise CompnetsError(f'bypass must be "zero", "identity" or a function, not {self.bypass!r}')


def find(model: nn.Module, component: Component) -> list[nn.Module]:
    return list(find_modules(model, component.path).values())


@contextmanager
def bypassed(model: nn.Module, components: Iterable[Component]) -> Iterator[None]:
    with ExitStack() as undo:
        for component in components:
            for part in find(model, component):
                undo.enter_context(_forward_replaced(part, bypass_of(part, component)))
        yield


def bypass_of(part: nn.Module, component: Component) -> Callable[..., Any]:
    if callable(component.bypass):
        return partial(component.bypass, part)
    return _identity if component.bypass == "identity" else partial(_zero, part.forward)


def _identity(*args: Any, **kwargs: Any) -> Any:
    return next(iter((*args, *kwargs.values())))


def _zero(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # The module runs only to give the shapes, so its work is hidden from the count of an arm's compute.
    with torch.no_grad(), _disable_current_modes():
        output = forward(*args, **kwargs)
    return tree_map_only(Tensor, lambda t: torch.zeros_like(t) if t.is_floating_point() else t, output)


def keep_off_fast_paths(part: nn.Module) -> RemovableHandle:
    """In eval mode torch's encoder layers read their parts' weights directly, unless a part has a hook."""
    return part.register_forward_pre_hook(lambda *_: None)


@contextmanager
def _forward_replaced(part: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(part).get("forward")
    vars(part)["forward"] = forward
    try:
        with keep_off_fast_paths(part):
            yield
    finally:
        del vars(part)["forward"]
        if own:
            vars(part)["forward"] = own
