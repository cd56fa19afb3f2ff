"""A local worker: it reads a job and then cells from standard input, and answers each with its record."""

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
    job = pickle.load(orders)
    keys: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(orders, keys), daemon=True).start()
    while True:
        print(json.dumps(job(keys.get())), file=answers, flush=True)


def _listen(orders: BinaryIO, keys: queue.Queue[Any]) -> None:
    for line in orders:
        keys.put(tuple(json.loads(line)))
    os._exit(0)  # the pipe closes when the run ends or is killed, so no worker outlives it


if __name__ == "__main__":
    main()
