"""`python -m falsifiers [NAME ...] [--scale smoke|quick|desk|large|paper] [--gpu]`."""

import argparse
import hashlib
import importlib.util
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import torch

from compnets import CompnetsError
from compnets.protocols import Findings, falsify, judge_claims
from compnets.protocols.runner.local import sharing_workers
from falsifiers import FALSIFIERS, paper_of

ROOT = Path(__file__).parents[1]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m falsifiers", description="Test the papers' claims.", allow_abbrev=False
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(FALSIFIERS)}")
    parser.add_argument(
        "--scale",
        choices=("smoke", "quick", "desk", "large", "paper"),
        default="quick",
        help="desk carries the verdicts; large adds C-Former's runs for one GPU; paper adds those that "
        "take days",
    )
    parser.add_argument(
        "--minutes", type=float, metavar="N", help="stop after so long; the same command resumes"
    )
    parser.add_argument("--seeds", type=int, metavar="N", help="at most so many; a later call can add more")
    parser.add_argument(
        "--only", action="append", metavar="RUN", help="make this run and no others; may be repeated"
    )
    parser.add_argument("--gpu", action="store_true", help="run on CUDA, or fail")
    parser.add_argument("--slurm", action="store_true", help="run the cells as Slurm job arrays")
    parser.add_argument("--jobs", type=int, metavar="N", help="cells at once")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="default: a folder in results/ for this scale and code"
    )
    parser.add_argument("--skip-properties", action="store_true", help="when they have just passed")
    try:
        with sharing_workers():
            return _run(parser.parse_intermixed_args(argv))
    except CompnetsError as error:
        print(f"falsifiers: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("falsifiers: interrupted; the same command resumes", file=sys.stderr)
        return 130


def _run(args: argparse.Namespace) -> int:
    names = [name.replace("_", "-") for name in args.names] or list(FALSIFIERS)
    if strangers := [name for name in names if name not in FALSIFIERS]:
        raise CompnetsError(f"unknown experiment {strangers[0]!r}. Known: {', '.join(FALSIFIERS)}.")
    if args.minutes is not None and not 0 <= args.minutes < float("inf"):
        print(f"falsifiers: --minutes must be at least 0, not {args.minutes}", file=sys.stderr)
        return 2
    if args.minutes:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        timer = threading.Timer(60 * args.minutes, signal.raise_signal, [signal.SIGINT])
        timer.daemon = True
        timer.start()
    if args.gpu and not args.slurm and not torch.cuda.is_available():
        raise CompnetsError(f"--gpu needs a CUDA device, and torch {torch.__version__} sees none")
    if not args.skip_properties and not _properties_pass({FALSIFIERS[name].PROPERTIES for name in names}):
        print("falsifiers: the properties of the models failed, so no experiment ran", file=sys.stderr)
        return 1
    out = args.out or Path("results", f"{args.scale}{'-gpu' if args.gpu else ''}-{_code_digest()}")
    sound = True
    for name in names:
        module = FALSIFIERS[name]
        scale = args.scale
        print(f"\n{name}, at {scale} scale", flush=True)
        runs = _findings(name, scale, out, args)
        verdicts = judge_claims(module.CLAIMS, runs, scale=scale, out=out / name, paper=paper_of(module))
        print(verdicts, flush=True)
        sound = sound and not verdicts.faults
    print(f"\nFor a page with every table and plot: compnets report {out}")
    return 0 if sound else 1


def _findings(name: str, scale: str, out: Path, args: argparse.Namespace) -> dict[str, Findings]:
    studies, found = FALSIFIERS[name].runs(scale), {}
    if args.only and not (wanted := [run for run in args.only if run in studies]):
        raise CompnetsError(f"{name} has no run {args.only[0]!r} at {scale} scale, but {', '.join(studies)}")
    for run in wanted if args.only else studies:
        study = studies[run]
        if args.seeds is not None:
            study = replace(study, seeds=min(study.seeds, args.seeds))
        found[run] = falsify(study, out / name / run, gpu=args.gpu, jobs=args.jobs, slurm=args.slurm)
    return found


def _properties_pass(markers: set[str]) -> bool:
    if importlib.util.find_spec("pytest") is None:
        raise CompnetsError("the properties run first and need pytest; install it, or give --skip-properties")
    workers = ["-n", "auto", "--maxprocesses=4"] if importlib.util.find_spec("xdist") else []
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        *workers,
        "properties",
        "-m",
        " or ".join(sorted(markers)),
    ]
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def _code_digest() -> str:
    """The same code resumes its folder, and changed code never reports an older run as its own."""
    files = sorted(file for folder in ("compnets", "falsifiers") for file in (ROOT / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


if __name__ == "__main__":
    raise SystemExit(main())
