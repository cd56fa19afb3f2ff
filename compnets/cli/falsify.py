"""`compnets falsify`."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from compnets import protocols
from compnets._support.errors import CompnetsError, unknown
from compnets._support.outcome import EXIT_STATUS
from compnets._support.randomness import seeded
from compnets._support.references import resolve
from compnets.algebra import Group
from compnets.models import TRACKERS
from compnets.protocols.supervised import blaming


def run_held_out_pair(args: Namespace) -> int:
    study = protocols.HeldOutPair(
        {name: _tracker(name) for name in args.model or ["projected"]},
        Group(args.group, args.alphabet or ("group" if args.train else "generators")),
        forbid=args.forbid,
        horizons=args.horizons,
        odd_horizons=not args.exact_horizons,
        test_words=args.test_words,
        supervision=args.supervision,
        budget=args.budget,
        train_words=args.train_words,
        train_length=args.train_length,
        steps=args.steps,
        train_file=args.train,
        diagnostics=args.diagnostics,
    )
    return run_and_print(study, args)


def run_study(args: Namespace) -> int:
    with seeded(0):  # data made at import is the same when the run resumes
        study = resolve(args.study)
        if callable(study) and not isinstance(study, type):
            with blaming(args.study):
                study = study()
    if not isinstance(study, getattr(protocols, args.kind)):
        raise CompnetsError(f"{args.study} is {type(study).__name__}, not a compnets.protocols.{args.kind}")
    return run_and_print(study, args)


def _tracker(name: str) -> Any:
    if ":" not in name and name not in TRACKERS:
        raise CompnetsError(f"{unknown('model', name, TRACKERS)} Your own is written file.py:name.")
    with seeded(0):
        return TRACKERS.get(name) or resolve(name)


def run_and_print(study: Any, args: Namespace) -> int:
    seeds = {name: value for name in ("seeds", "first_seed") if (value := getattr(args, name)) is not None}
    slurm = dict(map(_slurm_option, args.slurm_option)) or args.slurm
    findings = protocols.falsify(
        replace(study, **seeds),
        args.out,
        gpu=args.gpu,
        jobs=args.jobs,
        slurm=slurm,
        checkpoint_seconds=args.checkpoint_seconds,
    )
    print(f"{findings}\n\nAll tables are in {args.out}. For a page with plots: compnets report {args.out}")
    return EXIT_STATUS[findings.outcome]


def _slurm_option(text: str) -> tuple[str, str | int]:
    key, equals, value = text.partition("=")
    if not equals:
        raise CompnetsError(f"--slurm-option takes KEY=VALUE, not {text!r}")
    return key, int(value) if value.isdecimal() else value
