"""Recording a script's calls of modules, and finding those that lead to its first loss.

Each call leaves a note on its outputs' nodes in the autograd graph. A walk from the loss then finds
the real training calls among those for evaluation or a summary, and the recorder keeps no graph alive.
"""

import inspect
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.utils._pytree import tree_leaves

from compnets._support.errors import CompnetsError
from compnets.engine.sandbox.eager import is_compiled
from compnets.subjects.axes import RETURN
from compnets.subjects.leaves import read_call, tensors_in

_NOTE = "compnets"
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


@dataclass(eq=False)
class Call:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    method: str = "forward"
    with_gradients: bool = True
    is_compiled: bool = False
    # The methods of larger modules that it was made from, outermost first, each under its frame.
    within: dict[FrameType, "Call"] = field(default_factory=dict)
    # For an output that is scored as logits, each row's target, or -1.
    targets: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class Step:
    """The script at its first backward pass."""

    calls: list[Call]  # that lead to the loss
    others: list[Call]  # the last call of each other module
    weights: list[Tensor]  # that the loss reaches
    frames: list[FrameType]  # that are running, innermost first


class Recorder:
    """It watches every thread but the one that installed it."""

    def __init__(self, hold: Callable[[Step], NoReturn]) -> None:
        self._hold, self._own_thread = hold, threading.get_ident()
        self._inside, self._undo = threading.local(), ExitStack()
        self._last: dict[nn.Module, Call] = {}
        self._methods: dict[FrameType, Call] = {}
        self._is_on = False

    def install(self) -> None:
        call, backward, grad = nn.Module.__call__, torch.autograd.backward, torch.autograd.grad

        def watched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return (
                self._call(call, module, args, kwargs) if self._is_watching else call(module, *args, **kwargs)
            )

        def watched_backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
            self._stop_at(tensors, grad_tensors, grad)
            return backward(tensors, grad_tensors, *args, **kwargs)

        def watched_grad(
            outputs: Any, inputs: Any, grad_outputs: Any = None, *args: Any, **kwargs: Any
        ) -> Any:
            inputs = inputs if isinstance(inputs, Tensor | GradientEdge | dict) else tuple(inputs)
            if any(isinstance(each, nn.Parameter) for each in tree_leaves(inputs)):
                self._stop_at(outputs, grad_outputs, grad)
            return grad(outputs, inputs, grad_outputs, *args, **kwargs)

        self._undo.enter_context(mock.patch.object(nn.Module, "__call__", watched_call))
        self._undo.enter_context(mock.patch.object(torch.autograd, "backward", watched_backward))
        self._undo.enter_context(mock.patch.object(torch.autograd, "grad", watched_grad))
        self._is_on = True

    def remove(self) -> None:
        self._is_on = False
        self._undo.close()

    def why_no_step(self) -> str:
        names = ", ".join(dict.fromkeys(type(each).__name__ for each in self._last))
        return f"ended without a backward pass through {names}" if names else "ended without calling a model"

    @property
    def _is_watching(self) -> bool:
        is_inside = getattr(self._inside, "of_a_call", False)
        return self._is_on and threading.get_ident() != self._own_thread and not is_inside

    def _call(self, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        model = unwrapped(module)
        if not any(
            each.requires_grad for each in model.parameters()
        ):  # a loss, a transform, or a frozen part
            return run(module, *args, **kwargs)
        call = Call(model, *_copied(args, kwargs), with_gradients=torch.is_grad_enabled())
        call.is_compiled = is_compiled(module)
        call.within = dict(self._methods_around(model))
        self._methods = call.within
        self._inside.of_a_call = True
        try:
            returned = run(module, *args, **kwargs)
        finally:
            self._inside.of_a_call = False
        if call.with_gradients or model not in self._last:
            self._last[model] = call
        for name, output in tensors_in(returned, RETURN).items():
            if output.grad_fn is not None:
                node: Any = output.grad_fn
                node.metadata.setdefault(_NOTE, []).append((call, name, output.output_nr, output.shape))
        return returned

    def _methods_around(self, model: nn.Module) -> Iterator[tuple[FrameType, Call]]:
        for frame in reversed(_running()):
            if frame in self._methods:
                yield frame, self._methods[frame]
                continue
            code = frame.f_code
            owner = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
            is_method = isinstance(owner, nn.Module) and hasattr(type(owner), code.co_name)
            if is_method and isinstance(owner, nn.Module) and unwrapped(owner) is owner is not model:
                given = inspect.getargvalues(frame)
                kwargs = {name: given.locals[name] for name in given.args[1:] if name in given.locals}
                kwargs |= given.locals.get(given.keywords or "", {})
                if not given.locals.get(given.varargs or "") and any(
                    each is model for each in owner.modules()
                ):
                    yield frame, Call(owner, *_copied((), kwargs), code.co_name)

    def _stop_at(self, losses: Any, gradients: Any, grad: Callable[..., Any]) -> None:
        if not self._is_watching:
            return
        roots = [each.grad_fn for each in tree_leaves(losses) if isinstance(each, Tensor)]
        nodes = list(_graph(roots))
        notes = [(node, *note) for node in nodes for note in node.metadata.get(_NOTE, ())]
        calls = list(dict.fromkeys(call for _, call, *_ in reversed(notes)))
        if not calls:
            return
        self._inside.of_a_call = True
        for node, call, name, number, shape in notes:
            with suppress(RuntimeError):
                if len(shape) > 1 and shape.numel():
                    (found,) = grad(losses, [GradientEdge(node, number)], gradients, retain_graph=True)
                    call.targets |= _targets(name, found, call)
        others = [
            each for module, each in self._last.items() if all(module is not own.module for own in calls)
        ]
        weights = [node.variable for node in nodes if isinstance(getattr(node, "variable", 0), nn.Parameter)]
        self._hold(Step(calls, others, weights, _running()))


def unwrapped(module: nn.Module) -> nn.Module:
    """Without what compiles it or deals its batch out to devices."""
    while True:
        if isinstance(module, _WRAPPERS):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod")
        else:
            return module


def _running() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]


def _copied(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A forward may write to its inputs, and a loader may fill the same memory again."""
    try:
        form, values = read_call((args, kwargs), ())
    except CompnetsError:  # they hold no tensor
        return args, kwargs
    own_args, own_kwargs = form.arguments({name: x.detach().clone() for name, x in values.items()})[0]
    return own_args, own_kwargs


def _graph(roots: Sequence[Any]) -> Iterator[Any]:
    waiting, seen = [each for each in roots if each is not None], set()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += [each for each, _ in node.next_functions if each is not None]


def _targets(name: str, gradient: Tensor, call: Call) -> dict[str, Tensor]:
    """However a cross-entropy is written, its gradient is lowest at the target, and zero where ignored."""
    tokens = [
        x for x in tensors_in((call.args, call.kwargs), "").values() if x.ndim and not x.is_floating_point()
    ]
    for dim in (-1, 1):  # of the classes
        if (
            any(x.numel() * gradient.shape[dim] == gradient.numel() for x in tokens)
            and not gradient.is_complex()
        ):
            lowest, targets = gradient.min(dim)
            return {name: targets.masked_fill(lowest >= 0, -1).cpu()}
    return {}
