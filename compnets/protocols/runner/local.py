"""A bounded pool of worker processes. A worker that dies takes one cell with it, and is replaced."""

import json
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from compnets._support.devices import visible_cards
from compnets.protocols.runner.folder import Key
from compnets.protocols.runner.job import Job, Record

_MOST_BY_DEFAULT = 8  # on the CPU, or on each card: every worker holds its own torch
# How CUDA says that other processes have the memory, or have the card to themselves.
_NO_ROOM = re.compile(r"out of memory|OutOfMemory|ALLOC_FAILED|busy or unavailable")

Process = subprocess.Popen[bytes]
Spares = dict[int, list[Process]]  # idle workers, by their number of threads
_SPARES: ContextVar[Spares | None] = ContextVar("spares", default=None)


@contextmanager
def sharing_workers() -> Iterator[None]:
    """Runs on the CPU pass their workers on, since importing torch can take longer than a small run.

    It suits only experiments that leave nothing behind in a process, and that share one working folder.
    """
    spares: Spares = {}
    token = _SPARES.set(spares)
    try:
        yield
    finally:
        _SPARES.reset(token)
        for processes in spares.values():
            for process in processes:
                _close(process)


def run_locally(job: Job, keys: Sequence[Key], jobs: int | None) -> Generator[Record | None, None, None]:
    """Yields each record as it comes, and None now and then while it waits."""
    cards = visible_cards() if job.gpu else []
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A small model keeps one core busy launching kernels and leaves the card idle, so cards are shared.
    most = _MOST_BY_DEFAULT * max(len(cards), 1)
    count = jobs or max(min(cores // job.config["threads"], most), len(cards), 1)
    waiting = _Waiting(keys)
    records: queue.SimpleQueue[Record] = queue.SimpleQueue()
    workers = [
        _Worker(job, cards[index % len(cards)] if cards else None) for index in range(min(count, len(keys)))
    ]
    waiting.on_card.update(worker.card for worker in workers)
    threads = [
        threading.Thread(target=worker.serve, args=(waiting, records), daemon=True) for worker in workers
    ]
    for thread in threads:
        thread.start()
    try:
        for _ in keys:
            while True:
                try:
                    yield records.get(timeout=0.25)
                    break
                except queue.Empty:
                    yield None
        for thread in threads:
            thread.join()
    finally:
        for worker, thread in zip(workers, threads, strict=True):
            worker.stop()
            thread.join()


class _Waiting:
    """The cells that have not started, and how many workers each card still has."""

    def __init__(self, keys: Sequence[Key]) -> None:
        self._keys, self._lock = deque(keys), threading.Lock()
        self.on_card: Counter[str | None] = Counter()

    def take(self, card: str | None) -> Key | None:
        """The next cell. Without one, the worker leaves."""
        with self._lock:
            if self._keys:
                return self._keys.popleft()
            self.on_card[card] -= 1
            return None

    def put_back(self, key: Key, card: str | None) -> bool:
        """Return a cell that found no room. Its worker must leave, unless it is the card's last."""
        with self._lock:
            self._keys.appendleft(key)
            leaves = self.on_card[card] > 1
            self.on_card[card] -= leaves
            return leaves


class _Worker:
    def __init__(self, job: Job, card: str | None) -> None:
        self._job, self.card = job, card
        spares = None if job.gpu else _SPARES.get()
        self._spares = None if spares is None else spares.setdefault(job.config["threads"], [])
        self._process = self._spares.pop() if self._spares else None
        self._has_job = False
        self._stopped = False
        self._starting = threading.Lock()
        self._environment = os.environ | job.environment()
        if card is not None:
            self._environment["CUDA_VISIBLE_DEVICES"] = card

    def serve(self, waiting: _Waiting, records: queue.SimpleQueue[Record]) -> None:
        while not self._stopped and (key := waiting.take(self.card)):
            shared = self.card is not None and waiting.on_card[self.card] > 1
            try:
                record = self._run(key)
            except (OSError, ValueError) as error:
                record = self._job.record(key, "crashed", _cause_of_death(self._end(), error))
            if record["status"] == "crashed":  # a crash may leave the process, or its card, unusable
                self._end()
                if shared and _NO_ROOM.search(record["error"]):
                    if waiting.put_back(key, self.card):
                        return
                    continue
            elif "precision" in record.get("environment", {}):
                self._end()  # an import may have set it, which a second cell in this process would not run
            records.put(record)
        with self._starting:
            if self._spares is not None and self._process and not self._stopped:
                self._spares.append(self._process)
                self._process = None
        self._end()

    def stop(self) -> None:
        with self._starting:
            self._stopped = True
            if process := self._process:
                process.kill()

    def _run(self, key: Key) -> Record:
        with self._starting:
            if self._stopped:
                raise OSError("the run was stopped")
            command = [sys.executable, "-P", "-m", "compnets.protocols.runner.worker"]
            process = self._process = self._process or subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self._environment
            )
        assert process.stdin and process.stdout
        pickle.dump((None if self._has_job else pickle.dumps(self._job), key), process.stdin)
        process.stdin.flush()
        self._has_job = True
        record: Record = json.loads(process.stdout.readline())
        return record

    def _end(self) -> int | None:
        process, self._process, self._has_job = self._process, None, False
        return _close(process) if process else None


def _close(process: Process) -> int:
    try:
        process.communicate(timeout=5)
    except (subprocess.TimeoutExpired, OSError):
        process.kill()
    return process.wait()


def _cause_of_death(status: int | None, error: Exception) -> str:
    if status is None:
        return f"no worker could be started: {error}"
    if status >= 0:
        return f"the worker exited with status {status}"
    hint = ", as when memory runs out" if -status == 9 else ""
    return f"the worker was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
