"""The ways round the dispatcher. Each ends the proof, unless all that passes through it is constant.

Methods that read a tensor's memory are wrapped, which also catches calls made from C. A profile function
sees the rest: methods bound earlier, other people's extensions, threads, the clock and Python's own random
numbers. A `TorchFunctionMode` would not do, since torch's layers leave their fast paths when one is active.
"""

import cProfile
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F

from compnets._support.errors import is_users_code
from compnets.engine.proof.trusted.concrete.interpreter import Interpreter
from compnets.engine.proof.trusted.concrete.refusals import catches_errors
from compnets.engine.proof.trusted.concrete.state import State
from compnets.engine.proof.trusted.concrete.stops import RETURNS, Unsupported

_COPIES = frozenset({"tolist", "__repr__", "apply_", "map_", "map2_"})
_SHARES = frozenset({"numpy", "data_ptr", "const_data_ptr", "untyped_storage", "__dlpack__"})
# These use the dispatcher, except within `torch.tensor([x, y])`, which turns it off.
_SCALARS = ("item", "__bool__", "__int__", "__index__", "__float__", "__complex__")

_THREADS = "the model computes in another thread"
_COMPILED = "compiled code cannot be followed"
_WORLD = "the model uses the clock, a file or Python's random numbers"
_WORLDLY_MODULES = frozenset(
    {"time", "datetime", "_datetime", "posix", "nt", "io", "_io", "_socket", "select", "_random", "random"}
)
_REDIRECTED = "the model turns torch's dispatch off"
_SEEDING, _SEED_READING = ("manual_seed", "set_state"), ("seed", "initial_seed")
_MESSAGING = frozenset({"_queue", "_multiprocessing", "_posixsubprocess", "_asyncio", "mmap"})
_HARMLESS = frozenset({"fspath", "getpid", "write", "flush"})
_BUILT_INS = {
    **dict.fromkeys(["breakpoint", "input", "settrace", "setprofile"], "the model starts a debugger"),
    **dict.fromkeys(["start_new_thread", "start_joinable_thread"], _THREADS),
    **dict.fromkeys(["_to_dlpack", "_to_dlpack_versioned"], "a tensor's memory is shared through DLPack"),
    "_pop_torch_dispatch_stack": _REDIRECTED,
}
# Python functions, by the end of their file's name and their own.
_FUNCTIONS = {
    **{("threading.py", name): _THREADS for name in ("start", "wait", "join", "notify")},
    ("thread.py", "submit"): _THREADS,
    ("eval_frame.py", "compile_wrapper"): _COMPILED,
    ("_python_dispatch.py", "_disable_current_modes"): _REDIRECTED,
    ("pdb.py", "set_trace"): "the model starts a debugger",
}


def _dispatch_is_off() -> bool:
    return bool(torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.Python))


class Watch:
    def __init__(self, interpreter: Interpreter, snapshot: State) -> None:
        self._interpreter, self._snapshot = interpreter, snapshot
        self._thread = threading.get_ident()
        self._seen: set[CodeType] = set()
        self._importing: FrameType | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        methods = [name for name in (*_COPIES, *_SHARES, *_SCALARS) if hasattr(Tensor, name)]
        scripts = (torch._C.ScriptFunction, torch._C.ScriptMethod)
        replacements = [
            *((Tensor, name, self._guarded(name)) for name in methods),
            *((owner, "tensor_split", self._split(owner.tensor_split)) for owner in (torch, Tensor)),
            *((script, "__call__", self._scripted(script.__call__)) for script in scripts),
            (F, "one_hot", self._one_hot(F.one_hot)),
        ]
        with ExitStack() as patches:
            for owner, name, replacement in replacements:
                patches.enter_context(mock.patch.object(owner, name, replacement))
            if gc.isenabled():  # a collection would run other people's callbacks as if the model had
                gc.disable()
                patches.callback(gc.enable)
            earlier = sys.getprofile()
            sys.setprofile(self._event)
            try:
                yield
            finally:
                if isinstance(earlier, cProfile.Profile):  # it is no function, and installs itself
                    earlier.enable()
                else:
                    sys.setprofile(earlier)

    def _require_constant(self, tensor: Tensor, how: str) -> None:
        interpreter = self._interpreter
        mine = threading.get_ident() == self._thread
        if interpreter.busy and mine:
            return
        if not mine:
            # Another thread's own tensors are no concern of this proof.
            if torch._C.TensorBase.untyped_storage(tensor) in interpreter.memory.records:
                interpreter.end(_THREADS, how)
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

        def guarded(*args: Any, **kwargs: Any) -> Any:
            if not self._interpreter.busy and (name not in _SCALARS or _dispatch_is_off()):
                for value in args:
                    if isinstance(value, Tensor):
                        self._require_constant(value, name)
            return method(*args, **kwargs)

        return guarded

    def _split(self, split: Callable[..., Any]) -> Callable[..., Any]:
        """It reads a tensor of cuts straight from memory."""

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

    def _scripted(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == self._thread:
                self._interpreter.end(_COMPILED, "TorchScript")
            return call(*args, **kwargs)

        return guarded

    def _event(self, frame: FrameType, event: str, function: Any) -> None:
        if self._importing is not None:  # an import reads files, and happens once
            if event == "return" and frame is self._importing:
                self._importing = None
        elif event == "call" and frame.f_code not in self._seen:
            self._first_call(frame)
        elif event == "c_call" and frame.f_globals.get("__package__") != __package__:
            self._built_in(frame, function)

    def _first_call(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_name == "_find_and_load":
            self._importing = frame
            return
        self._seen.add(code)
        for (file, name), reason in _FUNCTIONS.items():
            if code.co_name == name and code.co_filename.endswith(file):
                self._interpreter.end(reason, name)
        self._snapshot.enter(frame)
        if is_users_code(code.co_filename) and catches_errors(code):
            self._interpreter.catchers.add(code)

    def _built_in(self, frame: FrameType, function: Any) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        if name == "tensor_split":
            self._interpreter.end("it was bound before the call, so its cuts cannot be checked", name)
        if name in _SEEDING and isinstance(owner, torch.Generator) and self._interpreter.branches:
            self._interpreter.end("a generator is seeded after a branch on a value", name)
        if name in _SEED_READING and isinstance(owner, torch.Generator):
            self._interpreter.end("a generator's seed reaches Python", name)
        if isinstance(owner, Tensor | None) and function.__module__ in (None, "torch") and _dispatch_is_off():
            self._interpreter.end(_REDIRECTED, name)
        if isinstance(owner, Tensor):
            if name in _COPIES or name in _SHARES:
                self._require_constant(owner, name)
            return
        if name in _BUILT_INS and not frame.f_code.co_filename.endswith("_python_dispatch.py"):
            self._interpreter.end(_BUILT_INS[name], name)
        kind = owner if isinstance(owner, type) else type(owner)
        inherited = [base.__module__ for base in reversed(kind.__mro__) if name in vars(base)]
        package = (function.__module__ or next(iter(inherited), "builtins")).split(".")[0]
        if package in _WORLDLY_MODULES and name not in _HARMLESS:
            self._interpreter.end(_WORLD, f"{package}.{name}")
        if package in _MESSAGING:
            self._interpreter.end(_THREADS, f"{package}.{name}")
        if package not in sys.stdlib_module_names and package not in ("torch", "numpy"):
            self._interpreter.end(
                "a function of a compiled extension cannot be followed", f"{package}.{name}"
            )
