"""What a model may do besides calling torch. Each such thing ends a proof.

A profile function sees it all: threads, compiled code, other people's extensions, the clock, files and
Python's own random numbers. It also tells `State` of each function that runs, so that its globals are
watched.
"""

import cProfile
import dis
import gc
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, NoReturn
from unittest import mock

import numpy as np
import torch

from compnets._support.errors import is_users_code
from compnets.engine.proof.trusted.state import State

THREADS = "the model computes in another thread"
REDIRECTED = "the model turns torch's dispatch off"
_COMPILED = "compiled code cannot be followed"
_WORLD = "the model uses the clock, a file or Python's random numbers"
_WORLDLY_MODULES = frozenset(
    {"time", "datetime", "_datetime", "posix", "nt", "io", "_io", "_socket", "select", "_random", "random"}
)
_SURE_OF_SIZES = frozenset({"torch", "compnets", *sys.stdlib_module_names})  # they treat both kinds alike
_MESSAGING = frozenset({"_queue", "_multiprocessing", "_posixsubprocess", "_asyncio", "mmap"})
_HARMLESS = frozenset({"fspath", "getpid", "write", "flush"})
_BUILT_INS = {
    **dict.fromkeys(["breakpoint", "input", "settrace", "setprofile"], "the model starts a debugger"),
    **dict.fromkeys(["start_new_thread", "start_joinable_thread"], THREADS),
    **dict.fromkeys(["_to_dlpack", "_to_dlpack_versioned"], "a tensor's memory is shared through DLPack"),
    "_pop_torch_dispatch_stack": REDIRECTED,
    "cache_info": "the model reads how often a cache was used",
}
# Python functions, by the end of their file's name and their own.
_FUNCTIONS = {
    **{("threading.py", name): THREADS for name in ("start", "wait", "join", "notify")},
    ("thread.py", "submit"): THREADS,
    ("_python_dispatch.py", "_disable_current_modes"): REDIRECTED,
    ("pdb.py", "set_trace"): "the model starts a debugger",
}


class Watch:
    def __init__(self, end: Callable[[str, str], NoReturn], state: State) -> None:
        self._end, self._state = end, state
        self._thread = threading.get_ident()
        self._seen: set[CodeType] = set()
        self._catchers: set[CodeType] = set()  # the user's functions that go on after an error
        self._importing: FrameType | None = None
        self.unseen_branch = ""  # why a trace at unknown sizes may not go as a real call does
        self.asks_for_gradients = False  # so it may go another way with them than without

    @contextmanager
    def active(self) -> Iterator[None]:
        stream = _numpy_stream()
        with ExitStack() as undo:
            for owner, name, replacement in self._replacements():
                undo.enter_context(mock.patch.object(owner, name, replacement))
            if gc.isenabled():  # a collection would run other people's callbacks as if the model had
                gc.disable()
                undo.callback(gc.enable)
            undo.enter_context(self._state.watching())
            earlier = sys.getprofile()
            sys.setprofile(self._event)
            try:
                yield
            finally:
                if isinstance(earlier, cProfile.Profile):  # it is no function, and installs itself
                    earlier.enable()
                else:
                    sys.setprofile(earlier)
        if stream != _numpy_stream():
            self._end("the model draws NumPy's random numbers", "numpy.random")

    def is_inside_a_try(self) -> bool:
        """An error there would be a branch that the trace does not take."""
        return bool(self._catchers) and any(
            entry.start <= frame.f_lasti < entry.end
            for frame, _ in traceback.walk_stack(sys._getframe())
            if frame.f_code in self._catchers
            for entry in vars(dis.Bytecode(frame.f_code))["exception_entries"]
        )

    def _replacements(self) -> Iterator[tuple[Any, str, Any]]:
        """Methods that are wrapped while the model runs."""
        for script in (torch._C.ScriptFunction, torch._C.ScriptMethod):
            yield script, "__call__", self._scripted(script.__call__)

    def _scripted(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == self._thread:
                self._end(_COMPILED, "TorchScript")
            return call(*args, **kwargs)

        return guarded

    def _event(self, frame: FrameType, event: str, function: Any) -> None:
        if self._importing is not None:  # an import reads files, and happens once
            if event == "return" and frame is self._importing:
                self._importing = None
        elif event == "call" and frame.f_code not in self._seen:
            self._first_call(frame)
        elif event == "c_call" and not str(frame.f_globals.get("__package__")).startswith(__package__):
            self._built_in(frame, function)

    def _first_call(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_name == "_find_and_load":
            self._importing = frame
            return
        self._seen.add(code)
        for (file, name), reason in _FUNCTIONS.items():
            if code.co_name == name and code.co_filename.endswith(file):
                self._end(reason, name)
        self._state.enter(frame)
        if is_users_code(code.co_filename) and _catches_errors(code):
            self._catchers.add(code)
        if is_users_code(code.co_filename) and _swallows_errors_of_a_block(code):
            self.unseen_branch = "a context manager of the model's catches errors"
        package = str(frame.f_globals.get("__name__")).split(".")[0]
        if package not in _SURE_OF_SIZES and _asks_what_a_size_is(code, is_users_code(code.co_filename)):
            self.unseen_branch = f"{code.co_name} may ask whether a size is a plain int"

    def _built_in(self, frame: FrameType, function: Any) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        if name in ("seed", "initial_seed") and isinstance(owner, torch.Generator):
            self._end("a generator's seed reaches Python", name)
        if (
            name in ("is_grad_enabled", "is_inference_mode_enabled")
            and "grad_mode" not in frame.f_code.co_filename
        ):
            self.asks_for_gradients = True
        if isinstance(owner, torch.Tensor):
            return
        if name == "set_eval_frame" and not _disables_compiling(frame):
            self._require_eager(name)
        if name in _BUILT_INS and not frame.f_code.co_filename.endswith("_python_dispatch.py"):
            self._end(_BUILT_INS[name], name)
        kind = owner if isinstance(owner, type) else type(owner)
        inherited = [base.__module__ for base in reversed(kind.__mro__) if name in vars(base)]
        package = (function.__module__ or next(iter(inherited), "builtins")).split(".")[0]
        if package in _WORLDLY_MODULES and name not in _HARMLESS:
            self._end(_WORLD, f"{package}.{name}")
        if package in _MESSAGING:
            self._end(THREADS, f"{package}.{name}")
        if package not in sys.stdlib_module_names and package not in ("torch", "numpy"):
            self._end("a function of a compiled extension cannot be followed", f"{package}.{name}")

    def _require_eager(self, name: str) -> None:
        """A check runs compiled models eagerly. One that is compiled in its first call escapes that."""
        stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
        if getattr(stance, "stance", "") != "force_eager":
            self._end(_COMPILED, name)


def _disables_compiling(frame: FrameType) -> bool:
    """As activation checkpointing does. In torch 2.6 the call goes through a helper."""
    caller = frame.f_back if frame.f_code.co_name == "_maybe_set_eval_frame" and frame.f_back else frame
    return type(caller.f_locals.get("self")).__name__ == "DisableContext"


@contextmanager
def unwatched() -> Iterator[None]:
    """While a prover's own code runs."""
    watcher = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(watcher)


def _catches_errors(code: CodeType) -> bool:
    """Whether it has an `except`, named or bare, or suppresses. A `with` or a `finally` raises again."""
    names = (
        [instruction.opname for instruction in dis.get_instructions(code)] if code.co_exceptiontable else []
    )
    is_bare = ("PUSH_EXC_INFO", "POP_TOP") in pairwise(names)
    return is_bare or "CHECK_EXC_MATCH" in names or "suppress" in code.co_names


def _swallows_errors_of_a_block(code: CodeType) -> bool:
    """Its `try` is on no stack while the block runs."""
    if code.co_name == "__exit__":
        steps = pairwise(dis.get_instructions(code))
        returned = [
            a if b.opname == "RETURN_VALUE" else b for a, b in steps if b.opname.startswith("RETURN_")
        ]
        return any("CONST" not in each.opname or each.argval for each in returned)
    return bool(code.co_flags & inspect.CO_GENERATOR) and _catches_errors(code)


def _asks_what_a_size_is(code: CodeType, is_users: bool) -> bool:
    """An unknown size passes `isinstance(size, int)`, and no stricter test."""
    if "SymInt" in code.co_names:
        return True
    steps = pairwise(dis.get_instructions(code)) if is_users and {"type", "int"} <= set(code.co_names) else ()
    return any(a.argval == "int" and b.opname in ("IS_OP", "COMPARE_OP") for a, b in steps)


def _numpy_stream() -> Any:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2:]
