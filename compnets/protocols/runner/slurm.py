"""Cells as a Slurm job array, through submitit.

Results are read from the cells' own files, and jobs are watched with `squeue`. That needs no accounting,
and unpickles nothing.
"""

import math
import re
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from compnets._support.errors import CompnetsError
from compnets.protocols.runner.folder import Key, cell_folder, read_cell
from compnets.protocols.runner.job import Job, Record

_DEFAULT_ARRAY = 1001  # Slurm's own MaxArraySize
_GRACE = 10.0  # seconds for a finished job's file to show on a shared file system
_TIME = re.compile(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})")  # days, and the clock


def require_slurm() -> None:
    try:
        import submitit  # noqa: F401
    except ImportError as error:
        raise CompnetsError(
            "Slurm needs the slurm extra: run pip install '.[slurm]' in the checkout"
        ) from error
    if not shutil.which("sbatch"):
        raise CompnetsError("Slurm was asked for, but sbatch is not on PATH")


def run_on_slurm(
    job: Job, keys: Sequence[Key], jobs: int | None, options: Mapping[str, Any]
) -> Generator[Record | None, None, None]:
    """Yields each record as it comes, and None now and then while it waits.

    More cells than one array may hold go as several, one after another, so that `jobs` still bounds them.
    """
    most = _largest_array()
    for start in range(0, len(keys), most):
        yield from _run_array(job, keys[start : start + most], jobs, options)


class _Requeued(BaseException):
    """Slurm will start the job again. It is no Exception, so that nothing takes it for the cell's crash."""


@dataclass
class _Task:
    """A cell under submitit, which answers preemption or the time limit by requeueing and `sys.exit`."""

    job: Job

    def __call__(self, key: Key) -> Record:
        from submitit import JobEnvironment

        notice = JobEnvironment._usr_sig()
        requeue = signal.getsignal(notice)

        def on_notice(number: int, frame: FrameType | None) -> None:
            try:
                if callable(requeue):
                    requeue(number, frame)
            except SystemExit:
                raise _Requeued from None

        signal.signal(notice, on_notice)
        try:
            return self.job(key)
        except _Requeued:
            raise SystemExit(1) from None

    def checkpoint(self, key: Key) -> Any:
        """Having this makes submitit requeue at the time limit too. The cell keeps its own checkpoints."""
        from submitit.core.utils import DelayedSubmission

        return DelayedSubmission(self, key)


def _largest_array() -> int:
    try:
        settings = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True, check=False)
    except OSError:
        return _DEFAULT_ARRAY
    limits = re.findall(r"(?:MaxArraySize\s*= *|max_array_tasks=)([1-9][0-9]*)", settings.stdout)
    # Never more than the default: a site that allows huge arrays still limits the jobs in its queue.
    return min([_DEFAULT_ARRAY, *map(int, limits)])


def _run_array(
    job: Job, keys: Sequence[Key], jobs: int | None, options: Mapping[str, Any]
) -> Generator[Record | None, None, None]:
    for key in keys:  # or the record of an earlier crash would be taken for this run's
        (cell_folder(job.folder, key) / "cell.json").unlink(missing_ok=True)
    pending = dict(zip(keys, _submit(job, keys, jobs, options), strict=True))
    array = next(iter(pending.values())).partition("_")[0]
    gone_since: dict[Key, float] = {}
    started = asked = time.monotonic()
    try:
        while pending:
            now = time.monotonic()
            if now - asked >= min(
                30.0, 1 + (now - started) / 20
            ):  # ever more rarely, to spare the controller
                asked, queued = now, _queued(array)
                gone = [] if queued is None else [key for key, name in pending.items() if name not in queued]
                gone_since = {key: gone_since.get(key, now) for key in gone}
            for key, name in list(pending.items()):
                record = read_cell(job.folder, key)
                if record is None and now - gone_since.get(key, now) > _GRACE:
                    record = job.record(
                        key,
                        "crashed",
                        f"Slurm job {name} ended without a result; its log is in {job.folder / 'slurm'}",
                    )
                if record:
                    del pending[key]
                    yield record
            yield None
            time.sleep(0.5 if pending else 0)
    finally:
        if pending:
            subprocess.run(["scancel", array], check=False, capture_output=True)


def _submit(job: Job, keys: Sequence[Key], jobs: int | None, options: Mapping[str, Any]) -> list[str]:
    import submitit

    threads = job.config["threads"]
    settings: dict[str, Any] = {
        "job_name": "compnets",
        "time": 240,
        "cpus_per_task": threads,
        "array_parallelism": jobs or 256,
    }
    settings |= {"gres": "gpu:1"} if job.gpu and not any("gpus" in name for name in options) else {}
    settings |= {name.replace("-", "_"): value for name, value in options.items()}
    settings["time"] = _minutes(settings["time"])
    exports = [f"export {name}={shlex.quote(value)}" for name, value in job.environment().items()]
    setup = settings.get("setup", [])
    settings["setup"] = [*([setup] if isinstance(setup, str) else setup), *exports]
    try:
        executor = submitit.SlurmExecutor(Path(job.folder, "slurm"))
        executor.update_parameters(**settings)
        return [submitted.job_id for submitted in executor.map_array(_Task(job), keys)]
    except Exception as error:
        raise CompnetsError(f"Slurm refused the job: {' '.join(str(error).split())[:400]}") from error


def _minutes(limit: object) -> int:
    """submitit does sums with the limit when a job is preempted, so it cannot take Slurm's other forms."""
    if isinstance(limit, float) and 0 < limit < math.inf:
        return math.ceil(limit)
    if not (match := _TIME.fullmatch(str(limit))):
        raise CompnetsError(f"Slurm's time must be minutes, HH:MM:SS or DAYS-HH:MM:SS, not {limit!r}")
    days, clock = match[1], [int(part) for part in match[2].split(":")]
    if days is None and len(clock) < 3:  # to Slurm, a clock without days or hours starts at the minutes
        clock.insert(0, 0)
    hours, minutes, seconds = [*clock, 0, 0][:3]
    return (24 * int(days or 0) + hours) * 60 + minutes + math.ceil(seconds / 60)


def _queued(array: str) -> set[str] | None:
    """The array's jobs that are waiting or running, or None if the controller did not answer."""
    answer = subprocess.run(
        ["squeue", "--noheader", "--array", "--format=%i", f"--jobs={array}"],
        capture_output=True,
        text=True,
        check=False,
    )
    if answer.returncode and "Invalid job id" not in answer.stderr:
        return None
    return set(answer.stdout.split())
