"""A bounded pool of worker processes. A worker that dies takes one cell with it, and is replaced."""

import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Generator, Sequence
from contextlib import suppress

from compnets._support.devices import visible_cards
from compnets.protocols.runner.folder import Key
from compnets.protocols.runner.job import Job, Record

_MOST_BY_DEFAULT = 8  # each worker holds its own torch


def run_locally(job: Job, keys: Sequence[Key], jobs: int | None) -> Generator[Record | None, None, None]:
    """Yields each record as it comes, and None now and then while it waits."""
    cards = visible_cards() if job.gpu else []
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = jobs or len(cards) or max(1, min(cores // job.config["threads"], _MOST_BY_DEFAULT))
    waiting: queue.SimpleQueue[Key] = queue.SimpleQueue()
    records: queue.SimpleQueue[Record] = queue.SimpleQueue()
    for key in keys:
        waiting.put(key)
    workers = [
        _Worker(job, cards[index % len(cards)] if cards else None) for index in range(min(count, len(keys)))
    ]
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
    finally:
        for worker, thread in zip(workers, threads, strict=True):
            worker.stop()
            thread.join()


class _Worker:
    def __init__(self, job: Job, card: str | None) -> None:
        self._job = job
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False
        self._starting = threading.Lock()
        self._environment = os.environ | job.environment()
        if card is not None:
            self._environment["CUDA_VISIBLE_DEVICES"] = card

    def serve(self, waiting: queue.SimpleQueue[Key], records: queue.SimpleQueue[Record]) -> None:
        with suppress(queue.Empty):
            while not self._stopped:
                key = waiting.get_nowait()
                try:
                    record = self._run(key)
                except (OSError, ValueError) as error:
                    record = self._job.record(key, "crashed", _cause_of_death(self._end(), error))
                if record["status"] == "crashed":  # a crash may leave the process, or its card, unusable
                    self._end()
                records.put(record)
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
            fresh = self._process is None
            command = [sys.executable, "-P", "-m", "compnets.protocols.runner.worker"]
            process = self._process = self._process or subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self._environment
            )
        assert process.stdin and process.stdout
        process.stdin.write((pickle.dumps(self._job) if fresh else b"") + json.dumps(key).encode() + b"\n")
        process.stdin.flush()
        record: Record = json.loads(process.stdout.readline())
        return record

    def _end(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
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
