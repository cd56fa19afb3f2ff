"""Running a script as far as its first backward pass.

It runs in a thread, which is then left waiting for ever. An exception would not do to stop it: a `finally` or
a handler of the script's might save the untrained model over a checkpoint. For the same reason, the handlers
that it sets for signals and for the end of the process are not installed.
"""

import atexit
import importlib
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from queue import Empty, SimpleQueue
from types import ModuleType
from typing import IO, Any, NoReturn
from unittest import mock

import torch

from compnets._support.errors import CompnetsError, describe, is_users_file
from compnets._support.imports import importing_from
from compnets.engine.sandbox.eager import plain_operators
from compnets.engine.sandbox.flex.attention import Flex
from compnets.targets.script.calls import Recorder, Step

LAST_LINES, LAST_BYTES = 12, 4000  # of its output, that an error shows
ONE_PROCESS = (
    "it trains in other processes, where it cannot be stopped. Give it the arguments for one process"
)


def first_step(script: Path, arguments: Sequence[str], timeout: float) -> Step:
    ends: SimpleQueue[Step | str] = SimpleQueue()
    process = os.getpid()

    def hold(step: Step) -> NoReturn:
        if os.getpid() != process:
            print(ONE_PROCESS, flush=True)
            os._exit(1)
        ends.put(step)
        while True:
            threading.Event().wait()

    def run() -> None:
        try:
            exec(compile(script.read_bytes(), str(script.resolve()), "exec", dont_inherit=True), vars(main))
            ends.put(recorder.why_no_step())
        except SystemExit as stop:
            ends.put(f"exited with {stop.code!r} before it trained" if stop.code else recorder.why_no_step())
        except BaseException as error:
            ends.put(f"failed with {describe(error)}")

    recorder, main = Recorder(hold), ModuleType("__main__")
    main.__file__ = str(script.resolve())
    with _as_the_program(main, [str(script), *arguments]), _captured() as output:
        recorder.install()
        threading.Thread(target=run, daemon=True).start()
        try:
            end = ends.get(timeout=timeout)
        except Empty:  # it still runs, so the recorder stays in place to hold it
            end = f"reached no backward pass within {timeout:g} s; --timeout allows more"
        else:
            recorder.remove()
    if isinstance(end, str):
        raise CompnetsError(f"{script} {end}{_last_lines(output)}")
    return end


@contextmanager
def _as_the_program(main: ModuleType, argv: list[str]) -> Iterator[None]:
    importlib.import_module("torch._dynamo")  # so that what the script compiles runs eagerly
    set_handler, register = signal.signal, atexit.register

    def in_the_main_thread(number: int, handler: Any) -> Any:
        is_main = threading.current_thread() is threading.main_thread()
        return set_handler(number, handler) if is_main else signal.getsignal(number)

    def for_libraries(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_users = is_users_file(sys._getframe(1).f_code.co_filename)
        return function if is_users else register(function, *args, **kwargs)

    def no_processes(*args: Any, **kwargs: Any) -> NoReturn:
        raise CompnetsError(f"an error, since {ONE_PROCESS}")

    with ExitStack() as undo:
        undo.enter_context(chdir(Path.cwd()))
        undo.enter_context(importing_from([Path(str(main.__file__)).parent], ""))
        undo.enter_context(plain_operators(Flex()))
        undo.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = main
        for owner, name, value in (
            (sys, "argv", argv),
            (signal, "signal", in_the_main_thread),
            (atexit, "register", for_libraries),
            (torch.multiprocessing, "start_processes", no_processes),
            (sys.modules["torch.multiprocessing.spawn"], "start_processes", no_processes),
        ):
            undo.enter_context(mock.patch.object(owner, name, value))
        yield


@contextmanager
def _captured() -> Iterator[IO[str]]:
    """The file stays open, since the script's loggers keep it."""
    output = tempfile.TemporaryFile("w+", buffering=1, encoding="utf-8", errors="replace")  # noqa: SIM115
    with ExitStack() as undo:
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            undo.callback(os.close, kept := os.dup(descriptor))
            undo.callback(os.dup2, kept, descriptor)
            os.dup2(output.fileno(), descriptor)
        undo.enter_context(redirect_stdout(output))
        undo.enter_context(redirect_stderr(output))
        yield output


def _last_lines(output: IO[str]) -> str:
    output.seek(max(output.seek(0, os.SEEK_END) - LAST_BYTES, 0))
    lines = [line for line in output.read().splitlines() if line.strip()][-LAST_LINES:]
    return (
        ". Its last output:" + "".join(f"\n    {line}" for line in lines) if lines else ". It printed nothing"
    )
