"""A local worker: it reads cells from standard input, the first of a job with that job, and answers each."""

import json
import os
import pickle
import queue
import signal
import threading
from typing import Any, BinaryIO


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the run decides when its workers stop
    orders, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    waiting: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(orders, waiting), daemon=True).start()
    while True:
        pickled, key = waiting.get()
        if pickled:
            job = pickle.loads(pickled)
        print(json.dumps(job(key)), file=answers, flush=True)


def _listen(orders: BinaryIO, waiting: queue.Queue[Any]) -> None:
    try:
        while True:
            waiting.put(pickle.load(orders))
    finally:
        os._exit(0)  # the pipe closes when the run ends or is killed, so no worker outlives it


if __name__ == "__main__":
    main()
