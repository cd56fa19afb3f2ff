"""`compnets check`."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import chdir, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from compnets._support.errors import CompnetsError, require_count
from compnets._support.outcome import EXIT_STATUS
from compnets.cli import flags

if TYPE_CHECKING:
    from compnets.engine.results.result import Report, Result
    from compnets.testing.gate import Gate
    from compnets.testing.settings import Settings

MOST_JOBS = 256


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "targets",
        nargs="*",
        metavar="TARGET",
        help="'script:train.py --its --arguments', file.py:name, package.module:name, hf:ID_OR_FOLDER, "
        "timm:NAME or a built-in such as cct-tiny "
        "(default: the targets under [tool.compnets] in pyproject.toml)",
    )
    add(
        "--law",
        action="append",
        dest="laws",
        metavar="NAME",
        help="causal, prefix-stable, local=RADIUS, batch-independent, segment-independent, "
        "target-hidden, block-masks, "
        "padding-invariant, permutation-equivariant, rotation-equivariant, translation-invariant=INPUT, "
        "equivariant, deterministic, streaming, functorial, passthrough, live, device-agnostic, "
        "equivalent=TRANSFORM (compile, export, trace, onnx, checkpoint, merge, attention, half, bfloat16, "
        "int8 or file.py:name), parallel=file.py:plan,ranks=2,split=batch[,step=file.py:step], "
        "round-trip, gradients, accumulation=file.py:step, "
        "channels-alive, channels-orthogonal, channels-separate; with --group, homomorphism, relations or "
        "commutators; or your own as file.py:name. NAME=VALUE,OPTION=VALUE gives a law its arguments. "
        "May be repeated (default: the laws that the subject declares, or else those that apply to it)",
    )
    add("--model", metavar="NAME", help="which model to check, of a script that trains several")
    add(
        "--channel",
        action="append",
        dest="channels",
        metavar="PATH",
        help="such as 'layers.*.cycle'; may be repeated",
    )
    add(
        "--branch",
        action="append",
        dest="branches",
        metavar="PATH[=identity]",
        help="check passthrough for this added branch, whose output is added to a stream or, "
        "with =identity, is the stream; may be repeated",
    )
    add(
        "--axes",
        action="append",
        metavar="INPUT=AXES",
        help="name an input's dimensions, as in 'x=batch time _'; may be repeated",
    )
    add(
        "--role",
        action="append",
        metavar="INPUT=ROLE",
        help="data, keep (a mask that is true at real positions), pad (true at padding), lengths, positions, "
        "segments or fixed; may be repeated",
    )
    add("--range", action="append", metavar="INPUT=LOW,HIGH", help="the values that an input may take")
    add(
        "--slot",
        action="append",
        metavar="INPUT=TOKENS,ID",
        help="the entries of INPUT fill, in order, the places where the input TOKENS is ID",
    )
    add("--pad", type=int, metavar="TOKEN", help="the token that pads")
    add("--weights", type=Path, metavar="FILE", help="a safetensors checkpoint to load first")
    add(
        "--expect-failure",
        action="append",
        metavar="LAW=REASON",
        help="succeed if this law is falsified, and fail once it passes; may be repeated",
    )
    flags.add_group(parser, "generators")
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--tokens", type=int, metavar="VOCAB", help="the model takes [B, T] ids below VOCAB")
    inputs.add_argument("--features", type=int, metavar="DIM", help="the model takes [B, T, DIM] features")
    add("--max-len", type=int, metavar="N", help="longest input (default: 520, or the model's limit)")
    add("--seed", type=int, metavar="N", help="seed of the search (default: COMPNETS_SEED, or 0)")
    add("--effort", type=float, metavar="X", help="scales the number of cases (default: 1)")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="for one forward pass, and for a script to reach its first (default: 300)",
    )
    add(
        "--jobs",
        type=int,
        default=1,
        metavar="N",
        help="targets to check at once, a process each (default: 1)",
    )
    add(
        "--require-proof",
        action="store_true",
        help="a pass that is not proved for every size is inconclusive",
    )
    add(
        "--require-proof=bounded",
        action="store_const",
        const="bounded",
        dest="require_proof",
        help="accept a bounded proof too",
    )
    add("--no-weights", action="store_true", help="prove an hf: architecture from its config.json alone")
    add("--gpu", action="store_true", help="run on CUDA, or fail")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--junit", type=Path, metavar="FILE", help="also write them as JUnit XML")
    add("--markdown", type=Path, metavar="FILE", help="also write a summary in Markdown")
    add(
        "--github",
        action="store_true",
        help="on GitHub Actions, annotate the faulty lines and add that summary to the job's page",
    )
    flags.add_write_test(parser)


def run(args: Namespace) -> int:
    require_count("--jobs", args.jobs, 1, MOST_JOBS)
    project, targets = _targets(args)  # before torch is imported, so that a typing error shows at once

    from compnets.engine.results.result import Report
    from compnets.report.github import commands_paused
    from compnets.report.outputs import Outputs
    from compnets.testing.gate import Gate
    from compnets.testing.written_tests import require_test_file

    def placed(file: Path | None) -> Path | None:
        return file and (file if project == Path.cwd() else file.absolute())

    outputs = Outputs(placed(args.json), placed(args.junit), placed(args.markdown), args.github)
    if test := placed(args.write_test):
        require_test_file(test)
    with chdir(project):
        gates = [Gate(settings) for settings in targets]
        with commands_paused() if args.github else nullcontext():
            report = Report(_check(gates, args.jobs))
        outputs.write(report, project)
        return finish(report, test)


def _targets(args: Namespace) -> tuple[Path, list[Settings]]:
    """The folder to run in, and what to check there. Named targets leave pyproject.toml unread."""
    from compnets._support.references import anchored
    from compnets.testing.settings import Settings, find_project, pair, read_project

    typed = {each.name: getattr(args, each.name, None) for each in fields(Settings)}
    given = {key: value for key, value in typed.items() if value is not None and value is not False}
    given["expected_failures"] = dict(pair(text, "") for text in args.expect_failure or ())
    if args.axes:
        given["axes"] = dict(pair(text, "") for text in args.axes)
    if args.role:
        given["roles"] = dict(pair(text, "") for text in args.role)
    if args.range:
        given["ranges"] = {name: _ends(ends) for name, ends in (pair(text, "") for text in args.range)}
    if args.slot:
        given["slots"] = {name: _place(place) for name, place in (pair(text, "") for text in args.slot)}
    if args.targets:
        return Path.cwd(), [Settings(target, **given) for target in args.targets]
    file = find_project(Path.cwd())
    listed = read_project(file) if file else []
    if not (file and listed):
        raise CompnetsError(
            f"name a TARGET, or list targets under [tool.compnets] in {file or 'pyproject.toml'}"
        )
    if file.parent != Path.cwd():
        print(f"checking in {file.parent}, which has the {file.name}")
        if args.weights:
            given["weights"] = args.weights.absolute()
        if args.laws:
            given["laws"] = [anchored(law) if _is_file(law) else law for law in args.laws]
    return file.parent, [settings.overridden(given) for settings in listed]


def _ends(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise CompnetsError(f"--range takes INPUT=LOW,HIGH, and {text!r} is not two numbers") from None


def _place(text: str) -> tuple[str, int]:
    host, _, token = text.rpartition(",")
    if not (host and token.removeprefix("-").isdecimal()):
        raise CompnetsError(f"--slot takes INPUT=TOKENS,ID, such as features=input_ids,999, and not {text!r}")
    return host, int(token)


def _is_file(law: str) -> bool:
    return ".py:" in law and "=" not in law


def _check(gates: Sequence[Gate], jobs: int) -> tuple[Result, ...]:
    """Each result is printed as it comes, and they are returned in the order of the targets."""
    from compnets.cli.target_run import TargetRun

    runs = [TargetRun(gate) for gate in gates]
    waiting, running = deque(runs), deque[TargetRun]()
    try:
        while waiting or running:
            if waiting and len(running) < jobs:
                running.append(waiting.popleft())
            elif running[0].step():
                running.rotate()
            else:
                running.popleft()
    finally:
        for each in running:
            each.close()
    results = [result for each in runs for result in each.results]
    if len(results) > 1:
        counts = Counter(result.outcome for result in results)
        print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return tuple(results)


def finish(report: Report, test: Path | None) -> int:
    """The exit status, once the first failure is written as a test if one is wanted."""
    if test:
        _write_test(report, test)
    return EXIT_STATUS[report.outcome]


def _write_test(report: Report, path: Path) -> None:
    from compnets.engine.counterexample import storage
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
