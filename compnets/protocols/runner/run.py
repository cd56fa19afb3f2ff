"""Running an experiment to its findings."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from compnets._support.devices import require_cuda
from compnets._support.errors import USER_FAULTS, CompnetsError, describe, require_count, require_number
from compnets._support.outcome import worst
from compnets._support.randomness import seeded
from compnets.protocols.experiment import Experiment
from compnets.protocols.findings import Findings
from compnets.protocols.runner.folder import claim, is_settled, read_cell
from compnets.protocols.runner.job import Record, make_job
from compnets.protocols.runner.local import run_locally
from compnets.protocols.runner.progress import with_progress
from compnets.protocols.runner.slurm import require_slurm, run_on_slurm
from compnets.protocols.sources import source_digests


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
) -> Findings:
    """Run every cell of a study that `out` does not hold yet, then write and return the findings.

    `jobs` bounds how many cells run at once. `slurm` is True, or submitit's options such as
    `{"partition": "gpu", "time": 600}`.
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
    with seeded(0):
        experiment = study._experiment()
    folder, config = Path(out), _config(experiment, gpu)
    job = make_job(experiment, folder, config, gpu, checkpoint_seconds)
    with claim(folder, config):
        held = {key: read_cell(folder, key) for key in experiment._cells()}
        records = {key: record for key, record in held.items() if record and is_settled(record)}
        if todo := [key for key in held if key not in records]:
            (folder / "result.json").unlink(missing_ok=True)  # it would describe cells that are running again
            source = (
                run_locally(job, todo, jobs) if options is None else run_on_slurm(job, todo, jobs, options)
            )
            with closing(source):
                for record in with_progress(experiment.name, folder, todo, len(held), source):
                    records[record["arm"], record["seed"]] = record
        findings = replace(_summary(experiment, [records[key] for key in held]), config=config)
        findings._write(folder)
    return findings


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
    cells = [
        {key: record[key] for key in ("arm", "seed", "status", "error", "seconds")}
        | {"device": record["environment"].get("device")}
        for record in records
    ]
    return replace(findings, experiment=experiment.name, cells=cells)
