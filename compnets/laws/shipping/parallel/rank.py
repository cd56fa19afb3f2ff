"""The life of one rank: it joins the others, and then answers orders until its pipe is closed.

While it works, a second thread reports which call it is in, and whether it is only waiting there. From that
the judging process can tell a deadlock from slow work, and name the calls that do not match.
"""

import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from compnets._support.errors import USER_FAULTS, describe
from compnets._support.imports import adopt
from compnets.laws.shipping.parallel.calls import TORCH, Frame, call_in

BEAT = 0.25  # seconds between reports
IDLE = 0.02  # a rank that uses less than this share of a core is waiting
NEVER = timedelta(days=30)  # torch's own time limits must not strike before ours, which can say more
_PR_SET_PDEATHSIG = 1

Job = Callable[[torch.device], Callable[[Any], Any]]  # once the ranks have met, it makes what answers orders


@dataclass(frozen=True)
class Seat:
    rank: int
    ranks: int
    on_cards: bool
    folder: Path  # private to these ranks, which meet through a file in it and so need no port to meet at
    parent: int

    @property
    def log(self) -> Path:
        return self.folder / f"rank{self.rank}.log"


@dataclass(frozen=True)
class Busy:
    call: str
    waited: float  # seconds for which it has sat idle within one call of torch


@dataclass(frozen=True)
class Done:
    answer: Any


@dataclass(frozen=True)
class Raised:
    call: str
    error: str


def serve(seat: Seat, pipe: Connection, load: Callable[[], Job]) -> NoReturn:
    """A forked rank must never return into the code that it was forked from."""
    try:
        _settle(seat)
        reporter = _Reporter(pipe)
        answer = reporter.run(lambda: _joined(seat, load()), reply=lambda _: None)
        while True:
            order = pickle.loads(pipe.recv_bytes())
            reporter.run(lambda: answer(order), reply=lambda found: found)  # noqa: B023 (it is called at once)
    finally:
        os._exit(1)


def main(seat: Seat, descriptor: int) -> NoReturn:
    """For a rank that was started afresh, and finds its job in a file."""

    def load() -> Job:
        with (seat.folder / "job").open("rb") as file:
            adopt(pickle.load(file))
            job: Job = pickle.load(file)
        return job

    serve(seat, Connection(descriptor), load)


def _settle(seat: Seat) -> None:
    os.setpgid(0, 0)  # Ctrl-C goes to the judging process alone, which ends each rank's whole group
    if sys.platform == "linux":  # this works even while the rank holds Python's lock
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != seat.parent:
        os._exit(1)
    sys.stdout = sys.stderr = log = seat.log.open("a", buffering=1)
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    faulthandler.enable(log)
    import resource  # which Windows lacks

    # A plan that makes process groups makes them for every case, and each holds a few sockets.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    torch.set_num_threads(1)


def _joined(seat: Seat, job: Job) -> Callable[[Any], Any]:
    loopback = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(seat.rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(seat.ranks)))
    device = torch.device("cuda", seat.rank) if seat.on_cards else torch.device("cpu")
    if seat.on_cards:
        torch.cuda.set_device(device)
    store = dist.FileStore(str(seat.folder / "store"), seat.ranks)
    backend = "nccl" if seat.on_cards else "gloo"
    dist.init_process_group(backend, store=store, rank=seat.rank, world_size=seat.ranks, timeout=NEVER)
    return job(device)


class _Reporter:
    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock, self._worker = pipe, threading.Lock(), threading.get_ident()
        self._is_busy = False
        threading.Thread(target=self._report, daemon=True).start()

    def run(self, work: Callable[[], Any], reply: Callable[[Any], Any]) -> Any:
        self._is_busy, found = True, None
        message: Done | Raised
        try:
            message = Done(reply(found := work()))
        except USER_FAULTS as error:
            traceback.print_exc()
            message = Raised(call_in(_frames(traceback.walk_tb(error.__traceback__))[::-1]), describe(error))
        content = pickle.dumps(message)  # the pipe's own pickler would share tensors through files
        with self._lock:
            self._is_busy = False
            self._pipe.send_bytes(content)
        return found

    def _report(self) -> None:
        before, waited = list[Frame](), 0.0
        while True:
            used = time.process_time()
            time.sleep(BEAT)
            frames = _frames(traceback.walk_stack(sys._current_frames()[self._worker]))
            is_idle = time.process_time() - used < IDLE * BEAT and frames == before
            waited = waited + BEAT if is_idle and frames[0].file.startswith(TORCH) else 0.0
            before = frames
            with self._lock:
                try:
                    if self._is_busy:
                        self._pipe.send_bytes(pickle.dumps(Busy(call_in(frames), waited)))
                except OSError:  # nobody is listening any more
                    os._exit(1)


def _frames(walk: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    return [Frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walk]
