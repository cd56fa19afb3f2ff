"""Running one cell. This is the same code in a local worker and on a Slurm node."""

import json
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from filelock import FileLock

from compnets import __version__
from compnets._support import imports
from compnets._support.devices import require_cuda, uses_tf32, without_tf32
from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets._support.files import write_json
from compnets._support.randomness import derive, seed_everything
from compnets.protocols.runner.determinism import repeatably
from compnets.protocols.runner.experiment import Cell, Diverged, Experiment
from compnets.protocols.runner.folder import CELL_FORMAT, STARTED, Key, cell_folder, is_settled, read_cell
from compnets.protocols.runner.pickling import dumps
from compnets.protocols.runner.sources import Code, code_of, loaded_besides

Record = dict[str, Any]


@dataclass
class Job:
    """What a worker needs to run any cell of one experiment."""

    folder: Path
    config: Mapping[str, Any]
    gpu: bool
    checkpoint_seconds: float
    search_path: list[str]
    projects: list[imports.Project]
    pickled_arms: bytes  # made by this run for its own workers, and never read from a results folder
    code: Code

    def __call__(self, key: Key) -> Record:
        try:
            home = cell_folder(self.folder, key)
            home.mkdir(parents=True, exist_ok=True)
            # A Slurm job can outlive the run that submitted it, and meet the job of the run that resumes.
            with FileLock(home / ".lock"):
                if (record := read_cell(self.folder, key)) and is_settled(record):
                    return record
                with _output_to(home / "log.txt"):
                    record = self._run(key, home)
                write_json(home / "cell.json", record)
                _tidy(home, keep_checkpoints=not is_settled(record))
                return record
        except (CompnetsError, OSError) as error:  # such as a full disk
            return self.record(key, "crashed", describe(error))

    def environment(self) -> dict[str, str]:
        """The variables under which a cell gives the same result wherever it runs."""
        threads = str(self.config["threads"])
        variables = {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads, "PYTHONHASHSEED": "0"}
        root = Path(__file__).parents[3]
        if root.name not in ("site-packages", "dist-packages"):  # a checkout, which may not be installed
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, (str(root), os.environ.get("PYTHONPATH"))))
        return variables

    def record(self, key: Key, status: str, error: str | None, **fields: Any) -> Record:
        blank: Record = {"result": None, "environment": {}, "seconds": 0.0}
        head = {"format": CELL_FORMAT, "arm": key[0], "seed": key[1], "status": status, "error": error}
        return head | blank | fields | {"config": self.config}

    @cached_property
    def _arms(self) -> Mapping[str, Callable[[Cell], Mapping[str, Any]]]:
        sys.path[:0] = [entry for entry in self.search_path if entry not in sys.path]
        imports.adopt(self.projects)
        seed_everything(0)  # for modules that draw numbers as they are imported
        arms: Mapping[str, Callable[[Cell], Mapping[str, Any]]] = cloudpickle.loads(self.pickled_arms)
        return arms

    def _run(self, key: Key, home: Path) -> Record:
        started, status, message, result, environment = time.monotonic(), "finished", None, None, {}
        try:
            device = self._device()
            environment = _environment(device)
            arm = self._arms[key[0]]
            torch.set_num_threads(self.config["threads"])

            def attempt() -> Any:
                seed_everything(derive(key[1], "cell"))
                return _plain(arm(Cell(*key, device, home, self.checkpoint_seconds)))

            with without_tf32():  # after the arms' imports, which may turn it on
                try:
                    result = repeatably(attempt, environment) if self.gpu else attempt()
                finally:
                    environment |= {"precision": "tf32"} if uses_tf32() else {}
        except Diverged as error:
            status, message = "diverged", str(error)
        except USER_FAULTS as error:
            status, message = "crashed", describe(error)
            with suppress(OSError):
                traceback.print_exc()
        seconds = round(time.monotonic() - started, 3)
        fields = {"result": result, "environment": environment, "seconds": seconds}
        return self.record(key, status, message, **fields, imported=loaded_besides(self.code.files))

    def _device(self) -> torch.device:
        if not self.gpu:
            return torch.device("cpu")
        # A resumed cell repeats an uninterrupted one only with deterministic kernels.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        require_cuda()
        torch.cuda.init()
        return torch.device("cuda", 0)


def make_job(
    experiment: Experiment, folder: Path, config: Mapping[str, Any], gpu: bool, checkpoint_seconds: float
) -> Job:
    pickled, sent = dumps(dict(experiment.arms))
    search_path = [str(Path(entry).resolve()) for entry in sys.path]
    return Job(
        folder.resolve(),
        config,
        gpu,
        checkpoint_seconds,
        search_path,
        imports.projects(),
        pickled,
        code_of(sent),
    )


def _plain(result: object) -> Any:
    if not isinstance(result, Mapping):
        raise CompnetsError(f"an arm must return a dictionary, not {type(result).__name__}")

    def refuse(constant: str) -> float:
        raise Diverged(f"the result holds {constant}")

    def as_list(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise CompnetsError(f"an arm's result must be JSON values, and holds a {type(value).__name__}")
        return value.tolist()

    return json.loads(json.dumps(dict(result), default=as_list), parse_constant=refuse)


def _environment(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"cpu ({platform.machine()})"
    # torch's own version names its CUDA build too.
    libraries = {"torch": str(torch.__version__)} | {each: version(each) for each in ("numpy", "scipy")}
    return {"device": name, "python": platform.python_version(), "compnets": __version__, **libraries}


def _tidy(home: Path, *, keep_checkpoints: bool) -> None:
    for pattern in (
        "progress",
        ".*.tmp",
        ".tmp*",
        *(() if keep_checkpoints else ("checkpoint-*.safetensors", STARTED)),
    ):
        for path in home.glob(pattern):
            path.unlink()


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    originals = [os.dup(stream) for stream in (1, 2)]
    try:
        with path.open("ab") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        yield
    finally:
        for stream, original, buffered in zip((1, 2), originals, (sys.stdout, sys.stderr), strict=True):
            with suppress(OSError):
                buffered.flush()
            os.dup2(original, stream)
            os.close(original)
