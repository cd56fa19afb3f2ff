"""Ending a forward pass that never returns.

A thread watches the clock and interrupts the pass as Ctrl-C would, which works on every platform and wakes a
sleep. A hang inside a native kernel is beyond its reach, and the worker's parent ends that.
"""

import _thread
import ctypes
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from compnets._support.workers import Pulse, pulse

LOOKS = 4  # at the clock within one time limit
LONGEST_WAIT = 1.0  # seconds between looks, and so between tries if the model swallows the interruption


class Overdue(BaseException):
    """Not an Exception, so that a model's own `except Exception` lets it through."""


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.deadline: float | None = None  # of the pass that is running
        self._owner = threading.current_thread()
        self._closed = threading.Event()
        self._sent = False

    def start(self, case: str) -> None:
        beat = pulse()
        beat.case, beat.allowed, beat.calls = (
            case.encode()[: Pulse.case.size - 1],
            self.seconds,
            beat.calls + 1,
        )
        self.deadline = beat.deadline = time.monotonic() + self.seconds

    def stop(self) -> None:
        self.deadline, pulse().deadline = None, 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            if self._owner is threading.main_thread():
                self._usual = signal.signal(signal.SIGINT, self._on_interrupt)
                undo.callback(signal.signal, signal.SIGINT, self._usual or signal.SIG_DFL)
            thread = threading.Thread(target=self._watch, daemon=True)
            thread.start()
            undo.callback(thread.join)
            undo.callback(self._closed.set)
            yield

    def _watch(self) -> None:
        while not self._closed.wait(min(self.seconds / LOOKS, LONGEST_WAIT)):
            deadline = self.deadline
            if deadline is not None and time.monotonic() > deadline:
                self._interrupt()

    def _interrupt(self) -> None:
        identity = self._owner.ident or 0
        self._sent = True
        if self._owner is not threading.main_thread():  # signals reach the main thread alone
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(identity), ctypes.py_object(Overdue))
        elif hasattr(signal, "pthread_kill"):
            signal.pthread_kill(identity, signal.SIGINT)
        else:
            _thread.interrupt_main()

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        ours, self._sent = self._sent, False
        if ours and self.deadline is not None:
            raise Overdue
        if not ours and callable(self._usual):
            self._usual(number, frame)
        elif not ours and self._usual != signal.SIG_IGN:
            raise KeyboardInterrupt
