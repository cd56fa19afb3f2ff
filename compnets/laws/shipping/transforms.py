"""The transforms that `Equivalent` knows by name."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from compnets._support.errors import CompnetsError, unknown
from compnets._support.references import is_reference, method, resolve
from compnets.engine.law import (
    Inapplicable,
    Profile,
)
from compnets.laws.shipping.exporting import exported, in_onnx, traced
from compnets.laws.shipping.parallel.plan import Parallel
from compnets.subjects.modules import Function

MOST_COMPILATIONS = 12  # of one function; each takes seconds, and inputs that would need more are left out


@dataclass(frozen=True)
class Transform:
    name: str
    function: Callable[..., Any]
    needs_example: bool = False  # it takes the profile too
    is_for_inference: bool = False
    is_dear: bool = False
    is_lossy: bool = False

    def apply(self, model: nn.Module, profile: Profile) -> Any:
        if self.needs_example:
            return self.function(model, profile)
        return self.function(model.function if isinstance(model, Function) else model)


def transform_of(given: object) -> Transform | Parallel:
    if given is torch.compile:
        return READY["compile"]
    if isinstance(given, str) and not is_reference(given):
        if given not in READY:
            raise unknown("transform", given, READY)
        return READY[given]
    function = resolve(given) if isinstance(given, str) else given
    if isinstance(function, Parallel):
        return function
    if not callable(function) or isinstance(function, nn.Module):
        raise CompnetsError(
            f"a transform is a function from a model to a model, not {type(function).__name__}. "
            "To compare with another implementation, use Equivalent(Port(factory, names))"
        )
    named = function.func if isinstance(function, partial) else function
    return Transform(getattr(named, "__name__", type(named).__name__).strip("<>"), function)


# torch.compile


def forget_compilations(transform: Transform) -> None:
    """What was compiled earlier counts towards the limit, and must not change a verdict."""
    if transform.name == "compile" or "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@contextmanager
def within_compiler_limit(profile: Profile) -> Iterator[None]:
    """With eager's random numbers, and without the fall back on eager that would make any case pass."""
    dynamo, inductor = import_module("torch._dynamo"), import_module("torch._inductor.config")
    shapes = import_module("torch.fx.experimental._config")
    with ExitStack() as undo:
        limit = {"recompile_limit": MOST_COMPILATIONS, "fail_on_recompile_limit_hit": True}
        undo.enter_context(dynamo.config.patch(limit))
        undo.enter_context(inductor.patch(fallback_random=True))
        undo.enter_context(shapes.patch(use_duck_shape=False))  # or two equal sizes are compiled as one
        try:
            yield
        except dynamo.exc.FailOnRecompileLimitHit as error:
            profile.leave_out(f"inputs that would need more than {MOST_COMPILATIONS} compilations")
            raise Inapplicable("it would have to be compiled again") from error


# The others


def _checkpointed(model: Any) -> Any:
    """Each block is run again in the backward pass."""
    if getattr(model, "supports_gradient_checkpointing", False):  # transformers knows its blocks
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model
    if not isinstance(model, nn.Module):
        return partial(checkpoint, model, use_reentrant=False)
    for block in _blocks(model) or [model]:
        vars(block)["forward"] = partial(checkpoint, block.forward, use_reentrant=False)
    return model


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of layers, but for activations, which may work in place."""
    if isinstance(model, nn.ModuleList | nn.Sequential):
        return [part for part in model if next(part.parameters(), None) is not None]
    return [block for part in model.children() for block in _blocks(part)]


def _merged(model: nn.Module) -> Any:
    if merge := method(model, "merge_and_unload"):
        return merge()
    adapters = [part for part in model.modules() if method(part, "merge")]
    if not adapters:
        raise CompnetsError("the model has no merge_and_unload(), and no submodule has a merge()")
    for adapter in adapters:
        method(adapter, "merge")()
    return model


def _other_attention(model: Any) -> Any:
    """Eager attention for SDPA, and SDPA for any other."""
    if not method(model, "set_attn_implementation"):
        raise CompnetsError("it is for models of transformers, which have set_attn_implementation()")
    wanted = "eager" if model.config._attn_implementation == "sdpa" else "sdpa"
    model.set_attn_implementation(wanted)
    if model.config._attn_implementation != wanted:
        raise CompnetsError(f"{type(model).__name__} cannot be switched to {wanted} attention")
    return model


def _quantised(model: nn.Module) -> Any:
    # A bare layer would be left as it is.
    holder = torch.ao.quantization.quantize_dynamic(nn.Sequential(model), dtype=torch.qint8, inplace=True)
    if not any("quantized" in type(part).__module__ for part in holder.modules()):
        raise CompnetsError("the model has no linear or recurrent layer to quantise")
    return holder[0]


def _cast(dtype: torch.dtype, model: nn.Module) -> nn.Module:
    return model.to(dtype)


_exporting = partial(Transform, needs_example=True, is_for_inference=True, is_dear=True)
_rounding = partial(Transform, is_for_inference=True, is_lossy=True)
READY = {
    each.name: each
    for each in (
        Transform("compile", lambda model: torch.compile(model, dynamic=True)),
        _exporting("export", exported),
        _exporting("trace", traced),
        _exporting("onnx", in_onnx),
        Transform("checkpoint", _checkpointed),
        Transform("merge", _merged),
        Transform("attention", _other_attention),
        _rounding("half", partial(_cast, torch.float16)),
        _rounding("bfloat16", partial(_cast, torch.bfloat16)),
        _rounding("int8", _quantised),
    )
}
