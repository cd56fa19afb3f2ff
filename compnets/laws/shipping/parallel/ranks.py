"""Starting the ranks, giving them orders, and ending them.

They are forked where that is possible, which takes no time and needs nothing pickled. Elsewhere, as beside a
card, each is a new interpreter. They are not `multiprocessing`'s children, since those would run the user's
script again, and cannot be had in a daemon.

No rank outlives the check. `close` kills them, and a rank also ends when its parent or its pipe does.
"""

import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets._support.imports import PRIVATE_PREFIX, projects
from compnets._support.workers import can_fork
from compnets.laws.shipping.parallel import rank
from compnets.laws.shipping.parallel.calls import call_in_dump
from compnets.laws.shipping.parallel.rank import BEAT, Busy, Done, Job, Raised, Seat

DEADLOCK = 3.0  # seconds for which every rank that is not done has only waited
AFTERMATH = 4 * BEAT  # once one rank has failed, the others get so long to say where they are
LEAST_START = 120.0  # seconds; a new interpreter has to import torch and the model's library
_ECHOES = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")  # of another's failure
_MISFIT = "op.preamble.length <= op.nbytes"  # gloo's last words, when it is sent more than it expects
_START = (
    f"import pickle, sys; sys.path[:] = sys.argv[3:]; import {rank.__name__} as rank; "
    "rank.main(pickle.loads(bytes.fromhex(sys.argv[1])), int(sys.argv[2]))"
)

State = Busy | Done | Raised | None  # None: its pipe has closed


class RanksFailed(CompnetsError):
    """A rank raised or died, or the ranks wait for one another. They have all been ended."""


class Ranks:
    """They start at the first order, and again after a failure."""

    def __init__(self, job: Job, count: int, *, on_cards: bool, timeout: float) -> None:
        if os.name != "posix":
            raise CompnetsError("Parallel needs Linux or macOS; on Windows, run it under WSL")
        self._job, self._count, self._on_cards, self._timeout = job, count, on_cards, timeout
        self._running = ExitStack()
        self._seats: list[Seat] = []
        self._pipes: list[Connection] = []
        self._pids: list[int] = []
        self._statuses: dict[int, int] = {}  # of those that are gone, whose numbers may be another's by now

    def ask(self, orders: Sequence[object], case: str) -> list[Any]:
        """One order for each rank, and their answers. `case` tells of it in a message."""
        try:
            if not self._pids:
                self._start()
                self._answers(max(self._timeout, LEAST_START), "as the ranks started")
            for pipe, order in zip(self._pipes, orders, strict=True):
                with suppress(OSError):  # it has died, which its answer will show
                    pipe.send_bytes(pickle.dumps(order))
            return self._answers(self._timeout, case)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for pid in self._pids:  # all at once, so that none sees another go
            self._kill(pid)
        for pid in self._pids:
            self._status(pid)
        if os.environ.get("COMPNETS_TRACEBACK"):
            for seat in self._seats:
                for line in _log_of(seat).splitlines():
                    print(f"[rank {seat.rank}] {line}")
        self._seats, self._pipes, self._pids, self._statuses = [], [], [], {}
        self._running.close()

    def _kill(self, pid: int) -> None:
        for kill in (os.killpg, os.kill) if pid not in self._statuses else ():
            with suppress(ProcessLookupError, PermissionError):
                kill(pid, signal.SIGKILL)

    def _status(self, pid: int) -> int:
        """It ends the rank first, unless that has ended itself."""
        if pid not in self._statuses:
            self._kill(pid)
            self._statuses[pid] = 0
            with suppress(ChildProcessError):  # a program that ignores SIGCHLD gets no statuses
                self._statuses[pid] = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return self._statuses[pid]

    def _start(self) -> None:
        folder = Path(self._running.enter_context(tempfile.TemporaryDirectory(prefix="compnets-ranks-")))
        is_forked = can_fork()
        if not is_forked:
            _write_job(self._job, folder / "job")
        for number in range(self._count):
            seat = Seat(number, self._count, self._on_cards, folder, os.getpid())
            ours, theirs = Pipe()
            self._seats.append(seat)
            self._pipes.append(self._running.enter_context(ours))
            with theirs:
                self._pids.append(self._forked(seat, theirs) if is_forked else _spawned(seat, theirs))

    def _forked(self, seat: Seat, pipe: Connection) -> int:
        def job() -> Job:
            for each in self._pipes:  # or no rank would see its pipe close
                each.close()
            return self._job

        # Ctrl-C in a rank that has only just been forked would send it back into the check's own code.
        usual = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            return os.fork() or rank.serve(seat, pipe, job)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)

    def _answers(self, seconds: float, case: str) -> list[Any]:
        states: list[State] = [Busy("", 0.0)] * self._count
        deadline, has_failed = time.monotonic() + seconds, False
        while busy := {self._pipes[n]: n for n, state in enumerate(states) if isinstance(state, Busy)}:
            for pipe in wait(list(busy), BEAT):
                assert isinstance(pipe, Connection)
                try:
                    states[busy[pipe]] = pickle.loads(pipe.recv_bytes())
                except (EOFError, OSError):
                    states[busy[pipe]] = None
            if not has_failed and not all(isinstance(state, Busy | Done) for state in states):
                deadline, has_failed = time.monotonic() + AFTERMATH, True
            waits = [state.waited for state in states if isinstance(state, Busy)]
            if waits and not has_failed and min(waits) >= DEADLOCK:
                raise RanksFailed(f"the ranks' collectives do not match {case}: {self._told(states)}")
            if waits and not has_failed and time.monotonic() > deadline:
                late = f"the ranks did not finish within {seconds:g} s {case}"
                raise RanksFailed(f"{late}: {self._told(states)}; --timeout allows more")
            if has_failed and time.monotonic() > deadline:
                break
        if has_failed:
            raise RanksFailed(f"the parallel model failed {case}: {self._told(states)}")
        return [state.answer for state in states if isinstance(state, Done)]

    def _told(self, states: list[State]) -> str:
        """What each rank is doing, or how it ended. Ranks that are alike are named together."""
        ranks: dict[str, list[int]] = {}
        for number in sorted(range(self._count), key=lambda number: not _is_a_cause(states[number])):
            ranks.setdefault(self._story(number, states[number]), []).append(number)
        named = {story: " and ".join(f"rank {each}" for each in numbers) for story, numbers in ranks.items()}
        return "; ".join(f"{who} {story}" for story, who in named.items())

    def _story(self, number: int, state: State) -> str:
        match state:
            case Done():
                return "had finished"
            case Busy():
                return f"waited{state.call}" if state.waited else f"had not returned{state.call}"
            case Raised() if not _is_a_cause(state):
                return f"lost its peer{state.call}"
            case Raised():
                return f"raised{state.call if state.call.startswith(' in ') else ''}: {state.error}"
        status, log = self._status(self._pids[number]), _log_of(self._seats[number])
        if _MISFIT in log:
            return f"was sent a tensor of another size than its own{call_in_dump(log)}"
        if status >= 0:
            return f"ended its process with status {status}"
        if status == -signal.SIGKILL:
            return "was killed (SIGKILL), most likely for want of memory"
        return f"crashed ({signal.Signals(-status).name}){call_in_dump(log)}"


def _is_a_cause(state: State) -> bool:
    return state is None or (isinstance(state, Raised) and not any(echo in state.error for echo in _ECHOES))


def _log_of(seat: Seat) -> str:
    return seat.log.read_text(errors="replace") if seat.log.exists() else ""


def _spawned(seat: Seat, pipe: Connection) -> int:
    os.set_inheritable(pipe.fileno(), True)
    command = [
        sys.executable,
        "-c",
        _START,
        pickle.dumps(seat).hex(),
        str(pipe.fileno()),
        *map(str, sys.path),
    ]
    # Ranks that share the CPU have no use for a card, and each would take memory on it.
    hidden = {} if seat.on_cards else {"CUDA_VISIBLE_DEVICES": ""}
    return os.posix_spawn(sys.executable, command, os.environ | hidden, setpgroup=0)


def _write_job(job: Job, path: Path) -> None:
    import cloudpickle

    try:
        with ExitStack() as undo, path.open("wb") as file:
            for name, module in list(sys.modules.items()):
                if name.startswith(PRIVATE_PREFIX):  # which no other process can import by that name
                    cloudpickle.register_pickle_by_value(module)
                    undo.callback(cloudpickle.unregister_pickle_by_value, module)
            pickle.dump(projects(), file)
            cloudpickle.dump(job, file)
    except USER_FAULTS as error:
        raise CompnetsError(
            f"the model, plan and step cannot be sent to the ranks: {describe(error)}"
        ) from error
