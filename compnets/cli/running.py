"""What the commands that train share: the runner's flags, and a study's verdict on the terminal."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from compnets._support.errors import CompnetsError
from compnets._support.outcome import EXIT_STATUS


def add_arguments(parser: ArgumentParser, seeds: str = "5, or the study's own") -> None:
    add = parser.add_argument
    add("--seeds", type=int, metavar="COUNT", help=f"how many seeds (default: {seeds})")
    add(
        "--max-seeds",
        type=int,
        metavar="COUNT",
        help="double the seeds, up to COUNT, until there is a verdict; the intervals allow for it",
    )
    add("--first-seed", type=int, metavar="N", help="default: 0")
    add(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the results folder; an unfinished run in it resumes",
    )
    add("--gpu", action="store_true", help="run on CUDA, or fail")
    add("--jobs", type=int, metavar="N", help="cells at once (default: one a core, up to 8 or 8 a card)")
    add("--slurm", action="store_true", help="run the cells as a Slurm job array")
    add(
        "--slurm-option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="such as partition=gpu or time=10:00:00; implies --slurm",
    )
    add(
        "--checkpoint-seconds",
        type=float,
        default=60.0,
        metavar="S",
        help="time between checkpoints (default: 60)",
    )


def run_and_print(study: Any, args: Namespace) -> int:
    from compnets import protocols

    seeds = {name: value for name in ("seeds", "first_seed") if (value := getattr(args, name)) is not None}
    slurm = dict(map(_slurm_option, args.slurm_option)) or args.slurm
    findings = protocols.falsify(
        replace(study, **seeds),
        args.out,
        gpu=args.gpu,
        jobs=args.jobs,
        slurm=slurm,
        checkpoint_seconds=args.checkpoint_seconds,
        max_seeds=args.max_seeds,
    )
    print(f"{findings}\n\nAll tables are in {args.out}. For a page with plots: compnets report {args.out}")
    return EXIT_STATUS[findings.outcome]


def _slurm_option(text: str) -> tuple[str, str | int]:
    key, equals, value = text.partition("=")
    if not equals:
        raise CompnetsError(f"--slurm-option takes KEY=VALUE, not {text!r}")
    if value.lower() in ("true", "false"):  # any text would count as true
        return key, value.lower() == "true"
    return key, int(value) if value.isdecimal() else value
