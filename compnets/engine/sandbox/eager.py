"""Running a model as plain operators, which the judge and the provers can see.

What is compiled runs eagerly. `flex_attention` and `torch.cond` take functions and compile them even then, so
plain code stands in for them. A model may hold them under any name, so it is their code that is swapped.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import FunctionType
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.nn.attention import flex_attention as torch_flex

from compnets.engine.sandbox.flex.attention import Flex
from compnets.engine.sandbox.flex.blocks import MadeMask
from compnets.engine.sandbox.sandbox import Sandbox

RAN_EAGERLY = "what torch.compile makes of the model, which ran eagerly; equivalent=compile compares the two"
RAN_DENSELY = "the kernels of flex_attention themselves: dense attention to the same pairs ran in their place"

_compile = torch.compile
_eager_runs: list[object] = []  # that have begun and not ended


def is_compiled(*models: Any) -> bool:
    """Whether torch.compile is part of any. Under a dispatch mode it would silently run uncompiled."""
    parts = [part for m in models for part in (m.modules() if isinstance(m, nn.Module) else [m])]
    names = ("forward", "_compiled_call_impl", "function")
    calls = [getattr(part, name, part) for part in parts for name in names]
    return any(hasattr(call, "_torchdynamo_orig_callable") for call in calls)


@contextmanager
def running_eagerly(sandbox: Sandbox, *, unless: bool = False) -> Iterator[list[str]]:
    """Yields a list that, by the end, says what this has left unchecked."""
    left_out = [RAN_EAGERLY] * (is_compiled(sandbox.module) and not unless)
    with plain_operators(sandbox.caller.flex, unless=unless):
        yield left_out
    left_out += [RAN_DENSELY] * sandbox.caller.flex.was_called


@contextmanager
def plain_operators(flex: Flex, *, unless: bool = False) -> Iterator[None]:
    """With `unless`, what is compiled runs so, with torch's own operators inside it."""
    with ExitStack() as undo:
        # Where torch's own refuses, as it does gradients on the CPU, the compiler falls back on the stand-in.
        attend = _disable_dynamo(partial(flex.attend)) if unless else flex.attend
        undo.enter_context(_replaced(torch_flex.flex_attention, attend))
        undo.enter_context(_replaced(torch.cond, _cond))
        if not unless:
            undo.enter_context(_replaced(torch_flex.create_block_mask, MadeMask))
            if "torch._dynamo" in sys.modules:  # without it, nothing has been compiled
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(mock.patch.object(torch, "compile", _compile_later))
            _eager_runs.append(flex)
            undo.callback(_eager_runs.pop)
        yield


def _cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


def _compile_later(model: Any = None, **options: Any) -> Any:
    """For a function that is compiled inside a forward. The model may keep it, and is to find it compiled."""
    if not isinstance(model, FunctionType) or not _eager_runs:
        return _compile(model, **options)
    compiled: list[Callable[..., Any]] = []

    @wraps(model)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (_eager_runs or compiled):
            compiled.append(_compile(model, **options))
        return (model if _eager_runs else compiled[0])(*args, **kwargs)

    return call


@contextmanager
def _replaced(function: Any, stand_in: Callable[..., Any]) -> Iterator[None]:
    name, scope, code = f"_compnets_{function.__name__}", function.__globals__, function.__code__
    own = FunctionType(code, scope, function.__name__, function.__defaults__)
    own.__kwdefaults__ = function.__kwdefaults__
    # The new code runs with the globals of torch's module, so that is where it finds the two.
    source = f"lambda *args, **kwargs: {name}[torch.compiler.is_compiling()](*args, **kwargs)"
    outer = scope.get(name)
    scope[name] = {False: stand_in, True: outer[True] if outer else own}
    function.__code__ = eval(compile(source, __file__, "eval")).__code__
    try:
        yield
    finally:
        function.__code__, scope[name] = code, outer
