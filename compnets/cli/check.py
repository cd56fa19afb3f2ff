"""`compnets check`."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compnets._support.errors import USER_FAULTS, CompnetsError, describe, require_count
from compnets._support.files import require_writable, write_json
from compnets._support.outcome import EXIT_STATUS
from compnets.cli import flags

if TYPE_CHECKING:
    from compnets.algebra import Group
    from compnets.engine.law import Law
    from compnets.engine.options import Options
    from compnets.engine.result import Report, Result
    from compnets.subjects.inputs import Inputs
    from compnets.subjects.subject import Subject


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "targets",
        nargs="+",
        metavar="TARGET",
        help="file.py:name, package.module:name, hf:ID_OR_FOLDER, timm:NAME or a built-in such as cct-tiny",
    )
    parser.add_argument(
        "--law",
        action="append",
        default=[],
        metavar="NAME",
        help="causal, prefix-stable, local=RADIUS, batch-independent, segment-independent, "
        "padding-invariant, permutation-equivariant, rotation-equivariant, translation-invariant=INPUT, "
        "equivariant, deterministic, streaming, functorial, passthrough, live, device-agnostic, "
        "equivalent=TRANSFORM (compile, export, trace, onnx, checkpoint, merge, attention, half, bfloat16, "
        "int8 or file.py:name), round-trip, gradients, accumulation=file.py:step, "
        "channels-alive, channels-orthogonal, channels-separate; with --group, homomorphism, relations or "
        "commutators; or your own as file.py:name. NAME=VALUE,OPTION=VALUE gives a law its arguments. "
        "May be repeated (default: the laws that the subject declares, or else those that apply to it)",
    )
    parser.add_argument(
        "--channel",
        action="append",
        default=[],
        metavar="PATH",
        help="such as 'layers.*.cycle'; may be repeated",
    )
    add = parser.add_argument
    add(
        "--branch",
        action="append",
        default=[],
        metavar="PATH[=identity]",
        help="check passthrough for this added branch, whose output is added to a stream or, "
        "with =identity, is the stream; may be repeated",
    )
    add("--pad", type=int, metavar="TOKEN", help="the token that pads")
    add("--weights", type=Path, metavar="FILE", help="a safetensors checkpoint to load first")
    add(
        "--expect-failure",
        action="append",
        default=[],
        metavar="LAW=REASON",
        help="succeed if this law is falsified, and fail once it passes; may be repeated",
    )
    flags.add_write_test(parser)
    flags.add_group(parser, "generators")
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--tokens", type=int, metavar="VOCAB", help="the model takes [B, T] ids below VOCAB")
    inputs.add_argument("--features", type=int, metavar="DIM", help="the model takes [B, T, DIM] features")
    parser.add_argument(
        "--max-len", type=int, metavar="N", help="longest input (default: 520, or the model's limit)"
    )
    parser.add_argument(
        "--seed", type=int, metavar="N", help="seed of the search (default: COMPNETS_SEED, or 0)"
    )
    parser.add_argument("--effort", type=float, default=1.0, metavar="X", help="scales the number of cases")
    add("--timeout", type=float, metavar="SECONDS", help="for one forward pass (default: 300)")
    add("--require-proof", action="store_true", help="a law that was only searched is inconclusive")
    add("--no-weights", action="store_true", help="prove an hf: architecture from its config.json alone")
    add("--gpu", action="store_true", help="run on CUDA, or fail")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def run(args: Namespace) -> int:
    from compnets.algebra import Group
    from compnets.engine.options import DEFAULT_TIMEOUT, checked_options
    from compnets.engine.result import Report
    from compnets.laws import Passthrough
    from compnets.subjects.inputs import LENGTH_LIMIT, features, tokens
    from compnets.testing.written_tests import require_test_file

    group = Group(args.group, args.alphabet or "generators") if args.group else None
    laws = [_law(name, group) for name in dict.fromkeys(args.law or (["homomorphism"] if group else []))]
    if args.branch:
        branches = dict(_pair(text, "zero") for text in args.branch)
        laws = [*(law for law in laws if law != "passthrough"), Passthrough(branches)]
    if args.channel and laws and not any(str(law).startswith("channels-") for law in laws):
        laws.append("channels-alive")
    if args.no_weights and (args.weights or args.gpu):
        raise CompnetsError("--no-weights runs no kernels, so it goes with neither --weights nor --gpu")
    if args.write_test:
        require_test_file(args.write_test)
    timeout = DEFAULT_TIMEOUT if args.timeout is None else args.timeout
    options = checked_options(
        args.seed, args.effort, timeout, "cuda" if args.gpu else None, args.require_proof
    )
    if args.max_len is not None:
        require_count("--max-len", args.max_len, 1, LENGTH_LIMIT)
    inputs = tokens(max(len(group.letters), 2)) if group else None
    inputs = tokens(args.tokens) if args.tokens is not None else inputs
    inputs = features(args.features) if args.features is not None else inputs
    if args.json:
        require_writable(args.json)
    results: list[Result] = []
    for target in args.targets:
        for result in _check_target(target, inputs, args, laws, options):
            repeated = results and (results[-1].subject, results[-1].message) == (target, result.message)
            if result.outcome == "error":
                print(
                    replace(result, message="as above") if repeated else result, file=sys.stderr, flush=True
                )
            else:
                print(result, flush=True)
            results.append(result)
    if len(results) > 1:
        print(
            ", ".join(f"{count} {outcome}" for outcome, count in Counter(r.outcome for r in results).items())
        )
    return finish(Report(tuple(results)), args)


def _pair(text: str, default: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    return key, value or default


def _law(name: str, group: Group | None) -> Law | str:
    """A name stays a name, so that each subject can supply the law or the options that it declares."""
    from compnets.laws.catalogue import LAWS
    from compnets.laws.choice import as_law
    from compnets.laws.tracking import TrackingLaw

    made = ":" in name or "=" in name or (group and name in LAWS and issubclass(LAWS[name], TrackingLaw))
    return as_law(name, group) if made else name


def _check_target(
    target: str, inputs: Inputs | None, args: Namespace, laws: list[Law | str], options: Options
) -> Iterator[Result]:
    from compnets.engine.result import Result
    from compnets.laws.check import check_one
    from compnets.laws.choice import laws_for
    from compnets.laws.defaults import BASIC_LAWS, default_laws

    def errors(error: BaseException, failed: Sequence[Law | str]) -> Iterator[Result]:
        return (Result(target, _name(law), "error", describe(error), seed=options.seed) for law in failed)

    try:
        subject = _subject(target, inputs, args)
        chosen: Sequence[Law | str] = laws or (subject.laws and laws_for(subject, None))
        if not chosen:
            defaults = default_laws(subject, options)
            chosen = defaults.names
            if skipped := [f"{name} ({why})" for name, why in defaults.skipped.items()]:
                print(f"not run on {target}: {', '.join(skipped)}")
        for name, _ in (_pair(text, "") for text in args.expect_failure):
            if name not in map(_name, chosen):
                raise CompnetsError(f"{name} is expected to fail, but is not checked; add --law {name}")
    except USER_FAULTS as error:
        yield from errors(error, laws or BASIC_LAWS)
        return
    for law in chosen:
        try:
            yield from (check_one(subject, each, options) for each in laws_for(subject, [law]))
        except CompnetsError as error:
            yield from errors(error, [law])


def _subject(target: str, inputs: Inputs | None, args: Namespace) -> Subject:
    from compnets.targets.resolver import load, with_longest, with_weights
    from compnets.targets.weightless import without_weights

    subject = without_weights(target, args.max_len) if args.no_weights else load(target, inputs)
    if args.weights:
        subject = with_weights(subject, args.weights)
    if args.max_len:
        subject = with_longest(subject, args.max_len)
    return replace(
        subject,
        channels=args.channel or subject.channels,
        pad=subject.pad if args.pad is None else args.pad,
        expected_failures={
            **subject.expected_failures,
            **dict(_pair(text, "") for text in args.expect_failure),
        },
    )


def _name(law: Law | str) -> str:
    return law if isinstance(law, str) else law.name


def finish(report: Report, args: Namespace) -> int:
    if args.json:
        write_json(args.json, report.to_dict())
    if args.write_test:
        _write_test(report, args.write_test)
    return EXIT_STATUS[report.outcome]


def _write_test(report: Report, path: Path) -> None:
    from compnets.engine import storage
    from compnets.testing.written_tests import write_test

    failures = [result.counterexample for result in report.results if result.counterexample]
    saved = [(found, Path(found.file)) for found in failures if found.file]
    try:
        if not saved:
            raise CompnetsError("no counterexample could be saved" if failures else "no law was falsified")
        found, file = saved[0]
        write_test(path, file, storage.read(file), found)
    except CompnetsError as error:  # the verdicts stand, and so does their status
        print(f"compnets: {path} was not written: {error}", file=sys.stderr)
    else:
        print(f"wrote the first failure as a test to {path}")
