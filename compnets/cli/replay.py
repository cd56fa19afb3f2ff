"""`compnets replay`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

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
    from compnets.engine.counterexample import storage
    from compnets.laws.choice import as_law
    from compnets.targets.replay import load_as_saved, replay
    from compnets.testing.written_tests import require_test_file

    if args.write_test:
        require_test_file(args.write_test)
    subject = load_as_saved(args.target, storage.read(args.file)) if args.target else None
    report = replay(args.file, subject, law=as_law(args.law) if args.law else None)
    print(report)
    if args.json:
        write_json(args.json, report.to_dict())
    return finish(report, args.write_test)
