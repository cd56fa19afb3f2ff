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

from compnets._errors import CompnetsError
from compnets._modules import find_modules


@dataclass(frozen=True)
class Component:
    """The submodules at `path`, in which `*` matches within one name, and how to bypass them.

    "zero" makes the output zero, for a branch that is added to a residual stream. "identity" returns the
    first argument, for a layer in the stream. A function `(module, *args, **kwargs)` replaces the forward.
    """

    path: str
    bypass: Literal["zero", "identity"] | Callable[..., Any]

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
                undo.enter_context(_forward_replaced(part, _bypass(part, component)))
        yield


class _WithStandIns(nn.Module):
    def __init__(self, model: nn.Module, stand_ins: nn.ModuleList) -> None:
        super().__init__()
        self.model, self.stand_ins = model, stand_ins

    def forward(self, x: Any) -> Any:
        return self.model(x)


def with_stand_ins(model: nn.Module, components: Iterable[Component], x: Any) -> nn.Module:
    """Replace each component by its bypass plus a plain per-position MLP with as many parameters."""
    stand_ins = nn.ModuleList()
    found = [(part, component) for component in components for part in find(model, component)]
    seen: dict[nn.Module, tuple[Any, Any]] = {}
    with ExitStack() as hooks, torch.no_grad():
        for part, _ in found:
            hooks.enter_context(
                part.register_forward_hook(lambda m, args, out: seen.update({m: (args, out)}))
            )
        model.eval()(x)
    for part, component in found:
        args, output = seen.get(part, ((), None))
        given, made = args[0] if args else None, output[0] if isinstance(output, tuple) else output
        if not (
            isinstance(given, Tensor)
            and given.is_floating_point()
            and isinstance(made, Tensor)
            and given.shape[:-1] == made.shape[:-1]
        ):
            raise CompnetsError(
                f"no MLP can stand in for {component.path}; give control= a factory of your own"
            )
        wide, narrow = given.shape[-1], made.shape[-1]
        hidden = max(
            1,
            round(
                (sum(p.numel() for p in part.parameters() if p.requires_grad) - narrow) / (wide + narrow + 1)
            ),
        )
        mlp = nn.Sequential(nn.Linear(wide, hidden), nn.GELU(), nn.Linear(hidden, narrow)).to(given.dtype)
        stand_ins.append(mlp)
        _keep_off_fast_paths(part)
        vars(part)["forward"] = partial(_stand_in, _bypass(part, component), mlp)
    return _WithStandIns(model, stand_ins)


def _stand_in(bypass: Callable[..., Any], mlp: nn.Module, *args: Any, **kwargs: Any) -> Any:
    output = bypass(*args, **kwargs)
    return (output[0] + mlp(args[0]), *output[1:]) if isinstance(output, tuple) else output + mlp(args[0])


def _bypass(part: nn.Module, component: Component) -> Callable[..., Any]:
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


def _keep_off_fast_paths(part: nn.Module) -> RemovableHandle:
    """In eval mode torch's encoder layers read their parts' weights directly, unless a part has a hook."""
    return part.register_forward_pre_hook(lambda *_: None)


@contextmanager
def _forward_replaced(part: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(part).get("forward")
    vars(part)["forward"] = forward
    try:
        with _keep_off_fast_paths(part):
            yield
    finally:
        del vars(part)["forward"]
        if own:
            vars(part)["forward"] = own
