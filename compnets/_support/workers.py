"""Running work in another process, so that nothing it does can harm or end this one.

The work is a generator, whose items come back through a pipe. Beside the pipe lies a little shared memory,
the pulse, in which the worker notes what it is doing and by when that must end. So a death, or a hang inside
a kernel where no signal handler runs, can still be given its cause.
"""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets._support.files import guarding_inputs, protect

GRACE = 2.0  # seconds in which a worker may end by itself, after its deadline or after Ctrl-C
LOOK = 0.05  # seconds between looks at the pulse
_OMP_PAUSE_HARD = 2
# What one worker had to import, this process imports before it forks the next, which then has it at once.
SLOW_TO_IMPORT = ("z3", "sympy", "torch._dynamo", "torch.export", "torch._inductor.compile_fx")
_wanted: set[str] = set()


class Pulse(ctypes.Structure):
    _fields_ = (
        ("deadline", ctypes.c_double),  # on the monotonic clock, which all processes share; 0 for none
        ("allowed", ctypes.c_double),  # seconds, from which that deadline was set
        ("calls", ctypes.c_long),  # of the model so far
        ("case", ctypes.c_char * 400),
    )


@dataclass(frozen=True)
class Waiting:
    """Nothing has come yet. A caller with several workers may turn to another."""

    calls: int


@dataclass(frozen=True)
class Died:
    cause: str


@dataclass(frozen=True)
class _Read:
    file: Path  # which the command must not write its results over


@dataclass(frozen=True)
class _Ended:
    raised: BaseException | None = None
    imported: tuple[str, ...] = ()  # of `SLOW_TO_IMPORT`


_pulses = [Pulse()]  # the last is this process's; outside a worker nobody reads it


def pulse() -> Pulse:
    return _pulses[-1]


def is_worker() -> bool:
    return len(_pulses) > 1


def can_fork() -> bool:
    """A card's driver, autograd's threads for it and a process group do not survive a fork."""
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_daemon = multiprocessing.current_process().daemon  # which may have no children
    return sys.platform == "linux" and not (torch.accelerator.is_available() or in_group or is_daemon)


def in_worker(work: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """The items of `work()`, with `Waiting` between them, and `Died` last if the worker did not finish.

    Where this process cannot be forked, `work` must be picklable.
    """
    for name in _wanted if can_fork() else ():
        import_module(name)
    context: Any = multiprocessing.get_context("fork" if can_fork() else "spawn")
    (receiver, sender), beat = context.Pipe(duplex=False), context.RawValue(Pulse)
    threads = torch.get_num_threads() if _release_threads() else 1
    process = context.Process(target=_serve, args=(work, sender, beat, threads))
    process.start()
    sender.close()
    try:
        while True:
            if receiver.poll(LOOK):
                item = receiver.recv()
                if isinstance(item, _Ended):
                    break
                if isinstance(item, _Read):
                    protect(item.file)
                else:
                    yield item
            elif not process.is_alive() and not receiver.poll():  # its own children may hold the pipe open
                raise EOFError
            elif 0 < beat.deadline < time.monotonic() - GRACE:  # read once, since the worker may clear it
                process.kill()
                yield Died(overdue(beat.allowed, beat.case.decode(errors="replace")))
                return
            else:
                yield Waiting(beat.calls)
        process.join(GRACE)
        _wanted.update(item.imported)
        if item.raised:
            raise item.raised
    except EOFError:
        process.join(GRACE)
        yield Died(_cause_of_death(process.exitcode, beat))
    except KeyboardInterrupt as interruption:
        if beat.deadline and not hasattr(interruption, "__notes__"):
            interruption.add_note(beat.case.decode(errors="replace"))
        raise
    finally:
        _stop(process)
        receiver.close()


def overdue(seconds: float, case: str) -> str:
    return f"the model did not return within {seconds:g} s {case}; --timeout allows more"


def _release_threads() -> bool:
    """A forked process waits for ever on OpenMP's threads, unless they were ended first."""
    with suppress(OSError, AttributeError):
        return bool(ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(_OMP_PAUSE_HARD) == 0)
    return not can_fork()


def _serve(work: Callable[[], Iterator[Any]], sender: Connection, beat: Pulse, threads: int) -> None:
    _pulses.append(beat)
    gc.freeze()  # or each collection would touch, and so copy, every page that it shares with the parent
    torch.set_num_threads(threads)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    try:
        with guarding_inputs(lambda file: sender.send(_Read(file))):
            for item in work():
                sender.send(item)
        sender.send(_Ended(imported=tuple(name for name in SLOW_TO_IMPORT if name in sys.modules)))
    except KeyboardInterrupt as interruption:
        sender.send(_Ended(interruption))
    except USER_FAULTS as error:
        sender.send(_Ended(CompnetsError(describe(error))))
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(0)  # a thread that the model started must not keep the worker


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _stop(process: Any) -> None:
    """First as Ctrl-C would, so that the worker can end the processes that it has started."""
    if process.is_alive():
        os.kill(process.pid, signal.SIGINT)
        process.join(GRACE)
        process.kill()
    process.join()


def _cause_of_death(status: int | None, beat: Pulse) -> str:
    how = f"ended its process with status {status}"
    if status == -getattr(signal, "SIGKILL", 0):
        how = "was killed (SIGKILL), most likely for want of memory"
    elif status and status < 0:
        how = f"crashed its process ({signal.Signals(-status).name}, {signal.strsignal(-status)})"
    when = beat.case.decode(errors="replace") if beat.deadline else "outside a forward pass"
    return f"the model {how} {when}"
