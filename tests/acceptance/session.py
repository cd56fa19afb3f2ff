"""Running checks in a process each, so that a crash, a hang or a poisoned CUDA context costs one check."""

import json
import multiprocessing
import os
import platform
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from compnets import __version__
from compnets._support.files import write_json

ACCEPTANCE_FORMAT = 1
LONGEST_SHARE = 0.5  # of the session's time, for one check: one that hangs must leave time for the others
LOG_TAIL = 2000  # characters


class Check(NamedTuple):
    part: str
    name: str
    run: Callable  # from the device's name to figures; it fails by raising
    alone: bool = False  # it measures time


class Session:
    def __init__(self, checks, device, file, seconds):
        self._checks, self._device, self._file, self._seconds = checks, device, file, seconds
        self._started, self._lock = time.monotonic(), threading.Lock()
        blank = {"outcome": "not run", "message": "", "seconds": 0.0, "figures": {}}
        self._rows = [{"part": check.part, "name": check.name, **blank} for check in checks]
        self._environment = {
            "device": torch.cuda.get_device_name() if device == "cuda" else f"cpu ({platform.machine()})",
            "cores": os.cpu_count(),
            "python": platform.python_version(),
            "torch": torch.__version__,
            "compnets": __version__,
        }
        # A process that has touched CUDA cannot be forked. The server has only imported, once for all.
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(["tests.acceptance.catalogue", "torch._dynamo"])

    def run(self, jobs):
        """Whether none failed. The file is whole after each check, in case the machine is taken away."""
        self._write()
        for alone, at_once in ((True, 1), (False, jobs)):
            places = [place for place, check in enumerate(self._checks) if check.alone == alone]
            with ThreadPoolExecutor(at_once) as pool:
                list(pool.map(self._settle, places))
        counts = Counter(row["outcome"] for row in self._rows)
        print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()), f"in {self._file}")
        return self._write()

    def _settle(self, place):
        check, started = self._checks[place], time.monotonic()
        left = self._started + self._seconds - started
        if left <= 0:
            return
        found = self._apart(check, min(left, LONGEST_SHARE * self._seconds))
        with self._lock:
            self._rows[place] |= found | {"seconds": round(time.monotonic() - started, 1)}
            print(f"{found['outcome']:7} {check.part}: {check.name}", flush=True)
            self._write()

    def _apart(self, check, seconds):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / "log.txt").touch()
            process = self._processes.Process(target=_run_here, args=(check.run, self._device, folder))
            process.start()
            process.join(seconds)
            cause = f"its process ended with status {process.exitcode}"
            if process.is_alive():
                cause = f"it was stopped after {seconds:.0f} s"
                process.kill()  # a run's workers end with it
                process.join()
            elif (folder / "found.json").exists():
                return json.loads((folder / "found.json").read_text())
            log = (folder / "log.txt").read_text(errors="replace")[-LOG_TAIL:]
            return {"outcome": "error", "message": f"{cause}\n{log}".strip()}

    def _write(self):
        passed = all(row["outcome"] in ("passed", "skipped") for row in self._rows)
        head = {"format": ACCEPTANCE_FORMAT, "outcome": "passed" if passed else "failed"}
        seconds = round(time.monotonic() - self._started, 1)
        write_json(
            self._file, head | {"environment": self._environment, "seconds": seconds, "checks": self._rows}
        )
        return passed


def _run_here(run, device, folder):
    os.chdir(folder)
    with (folder / "log.txt").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    for name in ("COMPNETS_DATA", "COMPNETS_HOME", "COMPNETS_SEED"):
        os.environ.pop(name, None)
    torch.set_num_threads(1)
    try:
        found = {"outcome": "passed", "figures": run(device) or {}}
    except AssertionError as error:
        found = {"outcome": "failed", "message": str(error)[-LOG_TAIL:]}
    except ModuleNotFoundError as error:
        found = {"outcome": "skipped", "message": f"it needs {error.name}, which is not installed"}
    except Exception:
        found = {"outcome": "error", "message": traceback.format_exc()[-LOG_TAIL:]}
    write_json(folder / "found.json", found)
