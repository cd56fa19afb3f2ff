"""One target of `compnets check` in its worker, and what the terminal shows of it."""

import os
import sys
import time
from dataclasses import replace
from functools import partial

from compnets._support.workers import Waiting
from compnets.engine.results.result import Result
from compnets.laws.check import Planned, supervised
from compnets.testing.gate import Gate, results_of

QUIET_SECONDS = 10.0  # after which a law that is still running says how far it has come


class TargetRun:
    def __init__(self, gate: Gate) -> None:
        self._target, self._names = gate.settings.target, list[str]()
        self.results: list[Result] = []
        self._events = supervised(
            partial(results_of, gate.settings), self._target, gate.names, gate.options.seed
        )
        if os.environ.get("COMPNETS_TRACEBACK"):  # a debugger needs the model in this process
            self._events = gate.results()
        self._started = self._spoke = time.monotonic()
        self._calls = self._calls_before = 0

    def step(self) -> bool:
        """Take what the worker has sent. False once it has finished."""
        match next(self._events, None):
            case None:
                return False
            case Planned(names, skipped):
                self._names = names
                if skipped:
                    reasons = ", ".join(f"{name} ({why})" for name, why in skipped.items())
                    print(f"not run on {self._target}: {reasons}", flush=True)
            case Result() as result:
                self._show(result)
            case Waiting(calls):
                self._calls = calls
                self._show_progress()
        return True

    def close(self) -> None:
        getattr(self._events, "close", lambda: None)()

    def _show(self, result: Result) -> None:
        if result.outcome != "error":
            print(result, flush=True)
        elif self.results and self.results[-1].message == result.message:
            print(replace(result, message="as above"), file=sys.stderr, flush=True)
        else:
            print(result, file=sys.stderr, flush=True)
        self.results.append(result)
        self._started = self._spoke = time.monotonic()
        self._calls_before = self._calls

    def _show_progress(self) -> None:
        now, done = time.monotonic(), len(self.results)
        if now - self._spoke < QUIET_SECONDS:
            return
        self._spoke, doing = now, "loading"
        if done < len(self._names):
            calls = max(self._calls - self._calls_before, 0)
            doing = f"{self._names[done]}, law {done + 1} of {len(self._names)}, {calls:,} calls of the model"
        print(f"... {self._target}: {doing}, {now - self._started:.0f} s", file=sys.stderr, flush=True)
