"""From what a user calls a model (a module, a factory or a plain function) to one `nn.Module`."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from compnets._support.errors import USER_FAULTS, CompnetsError, describe

# From Python 3.14 on, a signature evaluates annotations, whose names may be imported only for type checking.
_UNEVALUATED: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _UNEVALUATED = {"annotation_format": Format.STRING}


class Function(nn.Module):
    """A plain function. The modules that it uses become submodules, so their weights are searched."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        for name, value in _held_by(function).items():
            free_name = f"{name}_" if hasattr(self, name) else name
            if isinstance(value, nn.Module | nn.Parameter):
                setattr(self, free_name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def build(model: Any) -> nn.Module:
    made = _made_by(model) if _may_be_factory(model) else model
    if isinstance(made, nn.Module):
        return made
    if not callable(made):
        raise CompnetsError(f"the factory returned {type(made).__name__}, not a torch.nn.Module")
    return Function(made)


def is_factory_of(model: Any, module: nn.Module) -> bool:
    """Whether `model` made the module, as opposed to being it."""
    return not isinstance(model, nn.Module) and getattr(module, "function", None) is not model


def forward_of(module: nn.Module) -> Callable[..., Any]:
    while "_orig_mod" in module._modules:  # torch.compile's wrapper takes any arguments, and passes them on
        module = module.get_submodule("_orig_mod")
    return module.function if isinstance(module, Function) else module.forward


def takes(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    """Whether such a call fits the function's signature. False if it has none."""
    try:
        inspect.signature(function, **_UNEVALUATED).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function, **_UNEVALUATED).parameters)
    except (TypeError, ValueError):  # a scripted forward or a builtin has no signature
        return {}


def positional_names(function: Callable[..., Any]) -> list[str]:
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [name for name, each in parameters_of(function).items() if each.kind in kinds]


def _held_by(function: Callable[..., Any]) -> dict[str, Any]:
    if isinstance(function, partial):
        arguments = {f"argument{index}": value for index, value in enumerate(function.args)}
        return {**_held_by(function.func), **arguments, **function.keywords}
    if inspect.ismethod(function):
        return {"model": function.__self__}
    if inspect.isfunction(function):
        names = inspect.getclosurevars(function)
        return {**names.globals, **names.nonlocals}
    return dict(getattr(function, "__dict__", {}))


def _may_be_factory(model: Any) -> bool:
    if isinstance(model, nn.Module):
        return False
    return isinstance(model.func if isinstance(model, partial) else model, type) or takes(model)


def _made_by(factory: Callable[..., Any]) -> Any:
    try:
        return factory()
    except CompnetsError:
        raise
    except USER_FAULTS as error:
        # A function that takes (*args, **kwargs) only looked as if it needed no arguments.
        takes_any = any(
            each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters_of(factory).values()
        )
        if takes_any and inspect.isroutine(factory) and isinstance(error, TypeError | LookupError):
            return factory
        raise CompnetsError(f"building the model without arguments failed with {describe(error)}") from error
