"""`compnets replay`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from compnets._support.errors import CompnetsError
from compnets._support.files import write_json
from compnets.cli import flags
from compnets.cli.check import finish


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a .safetensors file that `check` saved")
    parser.add_argument(
        "--target",
        metavar="TARGET",
        help="the model to run (default: the one that FILE names, if that is safe)",
    )
    parser.add_argument(
        "--law", metavar="NAME", help="as for check (default: the one that FILE names, if that is safe)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the result here")
    flags.add_write_test(parser)


def run(args: Namespace) -> int:
    from compnets._support.workers import Died, in_worker
    from compnets.engine.results.result import Report
    from compnets.testing.written_tests import require_test_file

    if args.write_test:
        require_test_file(args.write_test)
    work = partial(_replayed, args.file, args.target, args.law)
    # A script is held in the middle of its run, and ends with its process.
    events = list(in_worker(work) if (args.target or "").startswith("script:") else work())
    if isinstance(events[-1], Died):
        raise CompnetsError(events[-1].cause)
    report = next(each for each in events if isinstance(each, Report))
    print(report)
    if args.json:
        write_json(args.json, report.to_dict())
    return finish(report, args.write_test)


def _replayed(file: Path, target: str | None, law: str | None) -> Iterator[object]:
    from compnets.engine.counterexample import storage
    from compnets.laws.choice import as_law
    from compnets.targets.replay import load_as_saved, replay

    subject = load_as_saved(target, storage.read(file)) if target else None
    yield replay(file, subject, law=as_law(law) if law else None)
