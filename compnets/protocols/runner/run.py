"""Running an experiment to its findings."""

import gc
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from compnets._support.devices import require_cuda
from compnets._support.errors import USER_FAULTS, CompnetsError, describe, require_count, require_number
from compnets._support.outcome import worst
from compnets._support.randomness import seeded
from compnets.protocols.runner.experiment import CPU, MOST_CELLS, REHEARSAL_DEVICE, Experiment
from compnets.protocols.runner.folder import claim, is_settled, read_cell, require_same_imports
from compnets.protocols.runner.job import Job, Record, make_job
from compnets.protocols.runner.local import run_locally
from compnets.protocols.runner.progress import with_progress
from compnets.protocols.runner.slurm import require_slurm, run_on_slurm
from compnets.protocols.runner.sources import source_digests
from compnets.protocols.verdicts.findings import Findings
from compnets.protocols.verdicts.statistics import ALPHA, allowing_for_looks, look_counts, share_of_look


class Study(Protocol):
    """An experiment, or a protocol that makes one."""

    def _experiment(self) -> Experiment: ...


def falsify(
    study: Study,
    out: str | os.PathLike[str],
    *,
    gpu: bool = False,
    jobs: int | None = None,
    slurm: bool | Mapping[str, Any] = False,
    checkpoint_seconds: float = 60.0,
    max_seeds: int | None = None,
) -> Findings:
    """Run every cell of a study that `out` does not hold yet, then write and return the findings.

    `jobs` bounds how many cells run at once. `slurm` is True, or submitit's options such as
    `{"partition": "gpu", "time": 600}`. With `max_seeds`, the seeds are doubled until there is a verdict or
    there are that many, and the intervals are widened to allow for every look.

    >>> import tempfile
    >>> def summarise(results):
    ...     return Findings("passed", rows=list(results["square"].values()))
    >>> study = Experiment("squares", {"square": lambda cell: {"y": cell.seed**2}}, summarise, seeds=3)
    >>> with tempfile.TemporaryDirectory() as out:
    ...     falsify(study, out, jobs=1).rows
    [{'y': 0}, {'y': 1}, {'y': 4}]
    """
    if not hasattr(study, "_experiment"):
        raise CompnetsError(f"{type(study).__name__} is not a protocol or an Experiment")
    if jobs is not None:
        require_count("jobs", jobs, 1, 10_000)
    require_number("checkpoint_seconds", checkpoint_seconds, 0, finite=False)
    options = dict(slurm) if isinstance(slurm, Mapping) else {} if slurm else None
    if options is not None:
        require_slurm()
    elif gpu:
        require_cuda()
    experiment = _rehearsed(study, gpu)
    folder, config = Path(out), _config(experiment, gpu)
    if max_seeds is not None:
        require_count("max_seeds", max_seeds, experiment.seeds, MOST_CELLS // len(experiment.arms))
        config["max_seeds"] = max_seeds
    job = make_job(experiment, folder, config, gpu, checkpoint_seconds)
    with claim(folder, config, job.code) as earlier:
        look = len(earlier) + 1
        findings = until_settled(experiment, max_seeds, partial(_run_cells, job, jobs, options), look)
        if earlier:
            note = (
                f"The run was extended from {earlier[0]} to {experiment.seeds} seeds. This is look {look}, "
                f"so the intervals are widened to {100 - 100 * ALPHA * share_of_look(look):.5g}%."
            )
            findings = _with_note(findings, note, extended_from=earlier)
        findings = replace(findings, config=config)
        findings._write(folder)
    return findings


def until_settled(
    experiment: Experiment, max_seeds: int | None, run: Callable[[Experiment], list[Record]], look: int = 1
) -> Findings:
    """The findings at the first look that gives a verdict, or after which more seeds would not help.

    Without `max_seeds` there is one look, and `look` is its number among those that the folder has had.
    """
    if max_seeds is None:
        records = run(experiment)
        with allowing_for_looks(share_of_look(look), share_of_look(look + 1)):
            return _summary(experiment, records)
    looks = look_counts(experiment.seeds, max_seeds)
    for seeds in looks:
        records = run(replace(experiment, seeds=seeds))
        with allowing_for_looks(1 / len(looks), 1 / len(looks)):
            findings = _summary(experiment, records)
        failed = any(record["status"] != "finished" for record in records)
        if findings.outcome != "inconclusive" or failed or not findings.extra.get("seeds_needed", True):
            break
    note = f"It took {seeds} of at most {max_seeds} seeds, and the intervals allow for {len(looks)} looks."
    return _with_note(findings, note, looks=looks[: looks.index(seeds) + 1])


def _rehearsed(study: Study, gpu: bool) -> Experiment:
    on_card = gpu and torch.cuda.is_available()  # a cluster's login node may have none
    if on_card:
        torch.cuda.init()  # so that `seeded` covers it
    token = REHEARSAL_DEVICE.set(torch.device("cuda", 0) if on_card else CPU)
    try:
        with seeded(0):
            return study._experiment()
    except CompnetsError as error:
        if gpu and not on_card:
            hint = "This was tried on the CPU; if the model needs CUDA, submit from a node that has a card"
            raise CompnetsError(f"{error}. {hint}") from error
        raise
    finally:
        REHEARSAL_DEVICE.reset(token)
        if on_card:
            gc.collect()
            torch.cuda.empty_cache()  # the workers need the room


def _run_cells(
    job: Job, jobs: int | None, slurm: Mapping[str, Any] | None, experiment: Experiment
) -> list[Record]:
    """Every cell's record, after running those that the folder does not hold."""
    held = {key: read_cell(job.folder, key) for key in experiment._cells()}
    records = {key: record for key, record in held.items() if record and is_settled(record)}
    require_same_imports(job.folder, records.values())
    if todo := [key for key in held if key not in records]:
        (job.folder / "result.json").unlink(missing_ok=True)  # it would not describe the cells that now run
        source = run_locally(job, todo, jobs) if slurm is None else run_on_slurm(job, todo, jobs, slurm)
        with closing(source):
            for record in with_progress(experiment.name, job.folder, todo, len(held), source):
                records[record["arm"], record["seed"]] = record
    return [records[key] for key in held]


def _with_note(findings: Findings, note: str, **extra: Any) -> Findings:
    return replace(findings, message=f"{findings.message} {note}".strip(), extra={**findings.extra, **extra})


def _config(experiment: Experiment, gpu: bool) -> dict[str, Any]:
    ours = {
        "experiment": experiment.name,
        "arms": list(experiment.arms),
        "seeds": experiment.seeds,
        "first_seed": experiment.first_seed,
        "threads": experiment.threads,
        "gpu": bool(gpu),
        "source": source_digests(experiment.arms.values()) | experiment.config.get("source", {}),
    }
    if clash := sorted((ours.keys() - {"source"}) & experiment.config.keys()):
        raise CompnetsError(f"config may not use the key {clash[0]!r}, which the runner records itself")
    try:
        config: dict[str, Any] = json.loads(
            json.dumps({"experiment": None, **experiment.config, **ours}, allow_nan=False)
        )
    except (TypeError, ValueError) as error:
        raise CompnetsError(f"an experiment's config must be JSON values: {error}") from error
    return config


def _summary(experiment: Experiment, records: Sequence[Record]) -> Findings:
    results: dict[str, dict[int, Any]] = {arm: {} for arm in experiment.arms}
    for record in records:
        if record["status"] == "finished":
            results[record["arm"]][record["seed"]] = record["result"]
    failed = [record for record in records if record["status"] != "finished"]
    try:
        findings = experiment.summarise(results) if any(results.values()) else Findings("inconclusive")
    except USER_FAULTS as error:
        # With cells missing, their failure is the cause to report.
        findings = (
            Findings("inconclusive")
            if failed
            else Findings("error", f"summarising failed with {describe(error)}")
        )
    if not isinstance(findings, Findings):
        raise CompnetsError(f"summarise must return Findings, not {type(findings).__name__}")
    if failed:
        first = next((record for record in failed if record["status"] == "crashed"), failed[0])
        cause = (
            f"{len(failed)} of {len(records)} cells failed. {first['arm']} with seed {first['seed']} "
            f"{first['status']}: {first['error']}."
        )
        rest = f" From the others: {findings.message}" if findings.message else ""
        outcome = worst((findings.outcome, "error" if first["status"] == "crashed" else "inconclusive"))
        findings = replace(findings, outcome=outcome, message=cause + rest)
    if loose := next(filter(None, (r["environment"].get("nondeterministic") for r in records)), None):
        findings = _with_note(
            findings, f"{loose} has no deterministic kernel, so a rerun may give other rows."
        )
    if fast := [record["arm"] for record in records if "precision" in record["environment"]]:
        findings = _with_note(
            findings, f"The arm {fast[0]} turned TF32 on, which rounds float32 to ten bits."
        )
    cells = [
        {key: record[key] for key in ("arm", "seed", "status", "error", "seconds")}
        | {"device": record["environment"].get("device")}
        for record in records
    ]
    return replace(findings, experiment=experiment.name, cells=cells)
