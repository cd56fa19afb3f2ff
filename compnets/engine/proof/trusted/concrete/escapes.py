"""The ways in which a tensor's values leave the dispatcher. Each ends the proof, unless they are constant.

Methods that read a tensor's memory are wrapped, which also catches calls made from C, and the profile
function of `Watch` sees those that were bound earlier. A `TorchFunctionMode` would not do, since torch's
layers leave their fast paths when one is active.
"""

import threading
from collections.abc import Callable, Iterator
from functools import wraps
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from compnets.engine.proof.trusted.concrete.interpreter import Interpreter
from compnets.engine.proof.trusted.state import State
from compnets.engine.proof.trusted.stops import RETURNS, Unsupported
from compnets.engine.proof.trusted.watch import REDIRECTED, THREADS, Watch

_COPIES = frozenset({"tolist", "__repr__", "apply_", "map_", "map2_"})
_SHARES = frozenset({"numpy", "data_ptr", "const_data_ptr", "untyped_storage", "__dlpack__"})
# These use the dispatcher, except within `torch.tensor([x, y])`, which turns it off.
_SCALARS = ("item", "__bool__", "__int__", "__index__", "__float__", "__complex__")
_SEEDING = ("manual_seed", "set_state")


def _dispatch_is_off() -> bool:
    return bool(torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.Python))


class Escapes(Watch):
    def __init__(self, interpreter: Interpreter, state: State) -> None:
        super().__init__(interpreter.end, state)
        self._interpreter = interpreter

    def _replacements(self) -> Iterator[tuple[Any, str, Any]]:
        yield from super()._replacements()
        methods = [name for name in (*_COPIES, *_SHARES, *_SCALARS) if hasattr(Tensor, name)]
        yield from ((Tensor, name, self._guarded(name)) for name in methods)
        yield from ((owner, "tensor_split", self._split(owner.tensor_split)) for owner in (torch, Tensor))
        yield F, "one_hot", self._one_hot(F.one_hot)

    def _require_constant(self, tensor: Tensor, how: str) -> None:
        interpreter = self._interpreter
        mine = threading.get_ident() == self._thread
        if interpreter.busy and mine:
            return
        if not mine:
            # Another thread's own tensors are no concern of this proof.
            if torch._C.TensorBase.untyped_storage(tensor) in interpreter.memory.records:
                interpreter.end(THREADS, how)
            return
        with interpreter.working(), torch._C._DisableTorchDispatch():
            try:
                record = interpreter.record(tensor)
            except (Unsupported, RuntimeError) as error:
                interpreter.end(str(error), how)
        if record.shadow is not None:
            interpreter.end("a value that is not constant reaches Python", how)
        record.exposed = record.exposed or how not in ("tolist", "__repr__", *_SCALARS)

    def _guarded(self, name: str) -> Callable[..., Any]:
        method = getattr(Tensor, name)

        @wraps(method)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if not self._interpreter.busy and (name not in _SCALARS or _dispatch_is_off()):
                for value in args:
                    if isinstance(value, Tensor):
                        self._require_constant(value, name)
            return method(*args, **kwargs)

        return guarded

    def _split(self, split: Callable[..., Any]) -> Callable[..., Any]:
        """It reads a tensor of cuts straight from memory."""

        @wraps(split)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            for value in (*args[1:], kwargs.get("tensor_indices_or_sections")):
                if isinstance(value, Tensor):
                    self._require_constant(value, "tensor_split")
            return split(*args, **kwargs)

        return guarded

    def _one_hot(self, one_hot: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """It reads the largest class only to raise an error, unless it is to count the classes."""

        def by_comparison(tensor: Tensor, num_classes: int = -1) -> Tensor:
            if num_classes < 1 or tensor.dtype != torch.int64 or threading.get_ident() != self._thread:
                return one_hot(tensor, num_classes)
            self._interpreter.assumptions.add(RETURNS)
            return (tensor[..., None] == torch.arange(num_classes, device=tensor.device)).long()

        return by_comparison

    def _built_in(self, frame: FrameType, function: Any) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        if name == "tensor_split":
            self._interpreter.end("it was bound before the call, so its cuts cannot be checked", name)
        if name in _SEEDING and isinstance(owner, torch.Generator) and self._interpreter.branches:
            self._interpreter.end("a generator is seeded after a branch on a value", name)
        if isinstance(owner, Tensor | None) and function.__module__ in (None, "torch") and _dispatch_is_off():
            self._interpreter.end(REDIRECTED, name)
        if isinstance(owner, Tensor) and (name in _COPIES or name in _SHARES):
            self._require_constant(owner, name)
        super()._built_in(frame, function)
