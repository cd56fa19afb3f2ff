"""`compnets falsify held-out-pair`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from compnets._support.errors import CompnetsError, unknown
from compnets.cli import flags, running


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_group(parser, "generators, or group with --train", default="S3xS3")
    flags.add_forbid(parser, "default: 0,2 and 2,0 where the group allows")
    add = parser.add_argument
    add(
        "--model",
        action="append",
        default=[],
        metavar="M",
        help="projected (the default), projected-soft, bag, gru, ssm, transformer or householder, "
        "the last five also with -prototype; or file.py:name, called as name(vocab, "
        "classes); may be repeated",
    )
    add(
        "--horizons",
        type=flags.counts,
        default=(),
        metavar="N,N",
        help="test lengths (default: 4096 to 1048576 for an automaton, else 64 and 1024)",
    )
    add("--exact-horizons", action="store_true", help="do not add an odd neighbour to each even horizon")
    add("--test-words", type=int, default=50, metavar="N", help="for each seed and horizon (default: 50)")
    add("--supervision", choices=("prefix", "final", "local", "combined"), default="prefix")
    add(
        "--budget",
        choices=("paper", "small", "standard", "fair"),
        help="default: small for projected, else standard",
    )
    add("--train-words", type=int, metavar="N", help="overrides the budget")
    add("--train-length", type=int, metavar="N", help="overrides the budget")
    add("--steps", type=int, metavar="N", help="overrides the budget")
    add(
        "--train",
        type=Path,
        metavar="FILE",
        help="train on the rows of a word-problem file that avoid the patterns",
    )
    add(
        "--diagnostics",
        type=flags.counts,
        nargs="?",
        const=(2048,),
        default=(),
        metavar="N,N",
        help="also run the diagnostics at these lengths (2048)",
    )
    running.add_arguments(parser)


def run(args: Namespace) -> int:
    from compnets import protocols
    from compnets.algebra import Group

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
    return running.run_and_print(study, args)


def _tracker(name: str) -> Any:
    from compnets._support.randomness import seeded
    from compnets._support.references import resolve
    from compnets.models import TRACKERS

    if ":" not in name and name not in TRACKERS:
        raise CompnetsError(f"{unknown('model', name, TRACKERS)} Your own is written file.py:name.")
    with seeded(0):
        return TRACKERS.get(name) or resolve(name)
